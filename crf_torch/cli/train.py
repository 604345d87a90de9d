"""The train command."""

import json
import time
from typing import Any

import click

from crf_torch.cli.options import (
    INPUT,
    POSITIVE,
    device_option,
    encoding_option,
    json_option,
    threads_option,
)
from crf_torch.cli.program import say, start_torch, write_result


@click.command(short_help="Train a tagger on a column file.")
@click.argument("file", type=INPUT)
@click.option(
    "-o", "--output", required=True, type=INPUT, metavar="MODEL", help="Where to save the model."
)
@click.option(
    "--dev", type=INPUT, metavar="FILE", help="Score each epoch on this file; keep the best."
)
@click.option(
    "--template",
    default="default",
    show_default=True,
    type=INPUT,
    metavar="FILE|PRESET",
    help="A CRF++ template, or a preset: default or conll2000.",
)
@encoding_option
@click.option("--epochs", type=POSITIVE, metavar="N", help="Passes over the data.")
@click.option("--batch-size", type=POSITIVE, metavar="N", help="Sequences in each step.")
@click.option("--lr", type=float, metavar="X", help="The first learning rate; it falls to 0.")
@click.option("--l2", type=float, metavar="X", help="Weight of the squared norm in the objective.")
@click.option("--seed", type=int, metavar="N", help="For the order of the sequences.")
@device_option
@threads_option
@json_option
def train(
    file: str,
    output: str,
    dev: str | None,
    template: str,
    encoding: str,
    device: str,
    threads: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a tagger on FILE, and save it as MODEL.

    FILE has a token on each line: its columns, then its label, between spaces or tabs. A blank
    line ends a sequence. It may be a .gz file, or - for standard input.
    """
    if [file, dev, template].count("-") > 1:
        raise click.UsageError("Only one input can be standard input.")
    start_torch(threads)
    from crf_torch.data.columns import read_columns
    from crf_torch.data.presets import template_file
    from crf_torch.tagger.checks import usable_device
    from crf_torch.tagger.fitting import Fitting, training_options
    from crf_torch.tagger.model_file import save_model
    from crf_torch.tagger.output import check_output

    options, place = training_options(**options), usable_device(device)
    check_output(output, filter(None, (file, dev, template_file(template))))
    started = time.perf_counter()
    corpus = read_columns(file, encoding)
    held_out = None if dev is None else read_columns(dev, encoding)
    fitting = Fitting(corpus, held_out, template, options, place)
    pipeline = fitting.pipeline
    say(
        f"{corpus.name}: {corpus.sequences:,} sequences, {corpus.tokens:,} tokens, "
        f"{len(pipeline.labels):,} labels, {len(pipeline.dictionary):,} attributes"
    )
    fitting.run(progress=True)
    seconds = time.perf_counter() - started
    save_model(pipeline, output)

    best = fitting.best
    kept = f", keeping epoch {best.number}" if best else ""
    say(f"trained in {seconds:.1f} s{kept}; saved {output}")
    if as_json:
        result: dict[str, Any] = {
            "epochs": len(fitting.history),
            "objective": fitting.objective(),
            "seconds": seconds,
        }
        if best and best.dev:
            result |= {"best_epoch": best.number, "dev": best.dev.to_dict()}
        write_result(json.dumps(result) + "\n")
