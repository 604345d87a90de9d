"""The options that several commands share."""

import click

POSITIVE = click.IntRange(min=1)
INPUT = click.Path(readable=False, allow_dash=True)  # the readers report what is wrong with it

encoding_option = click.option(
    "--encoding", default="utf-8", show_default=True, metavar="NAME", help="Of the data files."
)
device_option = click.option(
    "--device", default="cpu", show_default=True, metavar="NAME", help="cpu, cuda or cuda:N."
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="CPU threads; PyTorch's choice by default.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as a JSON object."
)
