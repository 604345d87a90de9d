"""The tag and eval commands."""

import json
from typing import TYPE_CHECKING, Any

import click

from crf_torch.cli.options import (
    INPUT,
    device_option,
    encoding_option,
    json_option,
    threads_option,
)
from crf_torch.cli.program import start_torch, write_result

if TYPE_CHECKING:
    from crf_torch.data.corpus import Corpus
    from crf_torch.tagger.pipeline import Pipeline

MAX_NBEST = 65536  # the chain's limit, which can't be imported without torch

_format_option = click.option(
    "--format", metavar="NAME", help="Of FILE. It must be the model's, which is the default."
)


@click.command(short_help="Label the tokens of a file.")
@click.argument("model", type=INPUT)
@click.argument("file", type=INPUT)
@click.option(
    "--marginals", is_flag=True, help="Add each label's probability, as crf_test -v2 does."
)
@click.option(
    "--nbest",
    type=click.IntRange(1, MAX_NBEST),
    metavar="N",
    help="Print each sequence's N likeliest labellings, as crf_test -n does.",
)
@_format_option
@encoding_option
@device_option
@threads_option
def tag(marginals: bool, nbest: int | None, **arguments: Any) -> None:
    """Print FILE's cells and the label that MODEL predicts, between tabs.

    A column file has the columns of the training file, with or without the label. In an attribute
    file each line starts with a label, or with _ where that is unknown.

    With --marginals or --nbest, a line that starts with # and has no tab comes before each
    labelling. It gives the rank, from 0 and only with --nbest, and the probability.
    """
    pipeline, corpus = _load(**arguments)
    from crf_torch.tagger.listing import listing

    for text in listing(pipeline, corpus, nbest, marginals):
        write_result(text)


@click.command("eval", short_help="Score a tagger on a labelled file.")
@click.argument("model", type=INPUT)
@click.argument("file", type=INPUT)
@_format_option
@encoding_option
@device_option
@threads_option
@json_option
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Tag FILE with MODEL, and score the result against FILE's labels.

    Labels such as B-NP and I-NP are scored by whole chunks, as in the CoNLL tasks; other labels
    are scored by token.
    """
    pipeline, corpus = _load(**arguments)
    scores = pipeline.evaluate(corpus)
    write_result((json.dumps(scores.to_dict()) if as_json else str(scores)) + "\n")


def _load(
    model: str, file: str, format: str | None, encoding: str, device: str, threads: int | None
) -> tuple["Pipeline", "Corpus"]:
    start_torch(threads)
    from crf_torch.data.formats import read_corpus
    from crf_torch.tagger.checks import usable_device
    from crf_torch.tagger.model_file import load_model

    pipeline = load_model(model, usable_device(device))
    known = pipeline.options.format
    if format not in (None, known):
        raise ValueError(
            f"{model} was trained on the {known} format, so it can't read {format!r}; "
            f"give it a file in the {known} format, or train another model"
        )
    return pipeline, read_corpus(file, known, encoding)
