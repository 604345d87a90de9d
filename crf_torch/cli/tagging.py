"""The tag and eval commands."""

import json

import click

from crf_torch.cli.options import (
    INPUT,
    device_option,
    encoding_option,
    json_option,
    threads_option,
)
from crf_torch.cli.program import start_torch, write_result


@click.command(short_help="Label the tokens of a column file.")
@click.argument("model", type=INPUT)
@click.argument("file", type=INPUT)
@encoding_option
@device_option
@threads_option
def tag(model: str, file: str, encoding: str, device: str, threads: int | None) -> None:
    """Print FILE's columns and the label that MODEL predicts, between tabs.

    FILE has the columns of the training file, with or without the label.
    """
    start_torch(threads)
    from crf_torch.data.columns import format_columns, read_columns
    from crf_torch.tagger.checks import usable_device
    from crf_torch.tagger.model_file import load_model

    pipeline = load_model(model, usable_device(device))
    corpus = read_columns(file, encoding)
    for text in format_columns(corpus.with_column(pipeline.tag(corpus))):
        write_result(text)


@click.command("eval", short_help="Score a tagger on a labelled file.")
@click.argument("model", type=INPUT)
@click.argument("file", type=INPUT)
@encoding_option
@device_option
@threads_option
@json_option
def evaluate(
    model: str, file: str, encoding: str, device: str, threads: int | None, as_json: bool
) -> None:
    """Tag FILE with MODEL, and score the result against FILE's last column.

    Labels such as B-NP and I-NP are scored by whole chunks, as in the CoNLL tasks; other labels
    are scored by token.
    """
    start_torch(threads)
    from crf_torch.data.columns import read_columns
    from crf_torch.tagger.checks import usable_device
    from crf_torch.tagger.model_file import load_model

    scores = load_model(model, usable_device(device)).evaluate(read_columns(file, encoding))
    write_result((json.dumps(scores.to_dict()) if as_json else str(scores)) + "\n")
