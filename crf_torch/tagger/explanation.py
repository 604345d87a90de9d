"""Why a token got its label, as the JSON object of `crf-torch inspect MODEL FILE --line N`.

Each candidate label stands for the best labelling of the sequence that gives the token that label.
Changing the one label alone would mislead: B-NP I-NP loses to O B-NP, and not to O I-NP.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from crf_torch.data.attributes import UNKNOWN_LABEL, collect_bags
from crf_torch.data.batch import SparseBatch
from crf_torch.data.corpus import Corpus
from crf_torch.data.expansion import collect_attributes
from crf_torch.models import SparseCRF
from crf_torch.tagger.inspection import Report, string_at
from crf_torch.tagger.matching import check_for_tagging
from crf_torch.tagger.path_scores import PathScores
from crf_torch.tagger.pipeline import Pipeline

_CONTEXT = 5  # tokens on each side
_ATTRIBUTES_OF_A_NAME = 3


@torch.no_grad()
def explain_line(pipeline: Pipeline, corpus: Corpus, line: int) -> Report:
    token = _token_on(corpus, line)
    check_for_tagging(pipeline, corpus)
    number = int(np.searchsorted(corpus.sequence_offsets, token, side="right")) - 1
    sequence, at = corpus.select([number]), token - int(corpus.sequence_offsets[number])
    batch, labels = pipeline.index(sequence), pipeline.labels
    file_labels = _file_labels(pipeline, sequence)
    own = next((n for n, label in enumerate(labels) if label == file_labels[at]), None)
    best = _best_path(pipeline.crf, batch, at, range(len(labels)))
    if best is None:
        raise ValueError(
            f"{corpus.locate(token)}: no labelling of its sequence keeps to "
            f"{pipeline.options.constraints} with the model's labels; train on data that has "
            "short sequences too"
        )
    others = [label for label in range(len(labels)) if label != best[at]]
    runner_up = _best_path(pipeline.crf, batch, at, others)
    found = [best] if runner_up is None else [best, runner_up]
    if own is not None and all(path[at] != own for path in found):
        forced = _best_path(pipeline.crf, batch, at, [own])
        found += [] if forced is None else [forced]

    paths = np.stack(found)  # [candidates, tokens]
    terms = _terms(pipeline, batch, paths, at)
    totals = np.sum([term["scores"] for term in terms] or [np.zeros(len(paths))], axis=0).tolist()
    probabilities = pipeline.crf.marginals(batch)[at].tolist()
    context = range(max(at - _CONTEXT, 0), min(at + _CONTEXT + 1, sequence.tokens))
    return {
        "line": line,
        "token": _name(sequence, at),
        "predicted": labels[best[at]],
        "probability": probabilities[best[at]],
        "runner_up": None if runner_up is None else labels[runner_up[at]],
        "file_label": file_labels[at],
        "candidates": [
            {
                "label": labels[label],
                "probability": probabilities[label],
                "total": total,
                "behind": totals[0] - total,
            }
            for label, total in zip(paths[:, at], totals, strict=True)
        ],
        "context": [
            {
                "line": int(_lines(sequence)[t]),
                "token": _name(sequence, t),
                "file_label": file_labels[t],
                "labels": [labels[label] for label in paths[:, t]],
            }
            for t in context
        ],
        "terms": terms,
        "unknown_attributes": _unknown_attributes(pipeline, sequence, at),
    }


def _token_on(corpus: Corpus, line: int) -> int:
    if corpus.tokens == 0:
        raise ValueError(f"{corpus.name} has no tokens to explain")
    lines = _lines(corpus)
    token = int(np.searchsorted(lines, min(line, int(lines[-1]) + 1)))
    if token < len(lines) and lines[token] == line:
        return token
    if 0 < token < len(lines):
        nearest = f"the nearest are on lines {lines[token - 1]} and {lines[token]}"
    else:
        nearest = (
            f"the last is on line {lines[-1]}" if token else f"the first is on line {lines[0]}"
        )
    raise ValueError(f"{corpus.name}, line {line}: no token is there; {nearest}")


def _lines(corpus: Corpus) -> NDArray[np.int64]:
    if corpus.lines is None:
        raise ValueError(f"{corpus.name} didn't come from a file, so it has no lines")
    return corpus.lines


def _file_labels(pipeline: Pipeline, sequence: Corpus) -> list[str | None]:
    if len(sequence.columns) <= pipeline.columns:
        return [None] * sequence.tokens
    cells, known = sequence.columns[-1].cells(), set(pipeline.labels)
    # An unknown first cell is an attribute, and an unknown last one may be a further column.
    may_be_new = pipeline.template is not None and not pipeline.more_columns
    return [c if c in known or (may_be_new and c != UNKNOWN_LABEL) else None for c in cells]


def _name(sequence: Corpus, token: int) -> str:
    """Its first column, or its first attributes."""
    if sequence.bags is None:
        values, numbers = sequence.columns[0]
        return values[numbers[token]]
    bags = sequence.bags
    numbers = bags.numbers[bags.offsets[token] : bags.offsets[token + 1]]
    return " ".join(string_at(bags.names, n) for n in numbers[:_ATTRIBUTES_OF_A_NAME].tolist())


def _best_path(
    crf: SparseCRF, batch: SparseBatch, at: int, labels: range | list[int]
) -> NDArray[np.int64] | None:
    """Among those with one of these labels at that token."""
    allowed = torch.ones(batch.num_tokens, crf.num_labels, dtype=torch.bool)
    allowed[at] = False
    allowed[at, list(labels)] = True
    tags, scores = crf.viterbi(batch, allowed=allowed)
    return tags.numpy() if scores.isfinite().all() else None


def _terms(
    pipeline: Pipeline, batch: SparseBatch, paths: NDArray[np.int64], at: int
) -> list[Report]:
    """Every score in which the paths can differ, once."""
    scores, terms = PathScores(pipeline.crf, batch, paths), []

    def add(kind: str, amounts: NDArray[Any], name: str | None = None, value: Any = None) -> None:
        terms.append({"kind": kind, "attribute": name, "value": value, "scores": amounts.tolist()})

    def add_attributes(kind: str, token: int, on_edges: bool) -> None:
        attributes, values, amounts = scores.of_attributes(np.array([token]), on_edges)
        for attribute, value, row in zip(attributes.tolist(), values, amounts, strict=True):
            add(kind, row, string_at(pipeline.dictionary, attribute), float(value))

    add_attributes("state", at, on_edges=False)
    for side, token in (("in", at), ("out", at + 1)):
        if 0 < token < batch.num_tokens:
            if pipeline.crf._transition_mask.any():
                add(f"transition {side}", scores.of_transitions(np.array([token]))[0])
            add_attributes(f"edge {side}", token, on_edges=True)

    differs = (paths != paths[0]).any(axis=0)
    differs[at] = False
    if differs.any():
        tokens = np.flatnonzero(differs)
        entered = np.setdiff1d([tokens, tokens + 1], [0, at, at + 1, batch.num_tokens])
        states = scores.of_attributes(tokens, on_edges=False).scores
        edges = scores.of_attributes(entered, on_edges=True).scores
        add("other tokens", np.concatenate([states, edges, scores.of_transitions(entered)]).sum(0))
    return terms


def _unknown_attributes(pipeline: Pipeline, sequence: Corpus, at: int) -> list[str]:
    if pipeline.template is None:
        batch, names = collect_bags(sequence)
    else:
        batch, names = collect_attributes(pipeline.template, sequence)
    own = batch.attributes[batch.token_offsets[at] : batch.token_offsets[at + 1]]
    is_unknown = pipeline.dictionary.look_up(names)[own] < 0
    return [string_at(names, number) for number in own[is_unknown].tolist()]
