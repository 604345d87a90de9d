"""The train, tag and eval commands."""

import json
import time
from typing import Any

import click

from crf_torch.cli.program import say, start_torch, write_result

_POSITIVE = click.IntRange(min=1)
_INPUT = click.Path(readable=False, allow_dash=True)  # the readers report what is wrong with it

_encoding = click.option(
    "--encoding", default="utf-8", show_default=True, metavar="NAME", help="Of the data files."
)
_device = click.option(
    "--device", default="cpu", show_default=True, metavar="NAME", help="cpu, cuda or cuda:N."
)
_threads = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="CPU threads; PyTorch's choice by default.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print the result as a JSON object.")


@click.command(short_help="Train a tagger on a column file.")
@click.argument("file", type=_INPUT)
@click.option(
    "-o", "--output", required=True, type=_INPUT, metavar="MODEL", help="Where to save the model."
)
@click.option(
    "--dev", type=_INPUT, metavar="FILE", help="Score each epoch on this file; keep the best."
)
@click.option(
    "--template",
    default="default",
    show_default=True,
    type=_INPUT,
    metavar="FILE|PRESET",
    help="A CRF++ template, or a preset: default or conll2000.",
)
@_encoding
@click.option("--epochs", type=_POSITIVE, metavar="N", help="Passes over the data.")
@click.option("--batch-size", type=_POSITIVE, metavar="N", help="Sequences in each step.")
@click.option("--lr", type=float, metavar="X", help="The first learning rate; it falls to 0.")
@click.option("--l2", type=float, metavar="X", help="Weight of the squared norm in the objective.")
@click.option("--seed", type=int, metavar="N", help="For the order of the sequences.")
@_device
@_threads
@_json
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


@click.command(short_help="Label the tokens of a column file.")
@click.argument("model", type=_INPUT)
@click.argument("file", type=_INPUT)
@_encoding
@_device
@_threads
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
@click.argument("model", type=_INPUT)
@click.argument("file", type=_INPUT)
@_encoding
@_device
@_threads
@_json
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
