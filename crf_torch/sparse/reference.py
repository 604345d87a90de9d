"""The sparse operators in plain PyTorch: their specification, and the path without a compiler."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding

from crf_torch.data.batch import SparseBatch

# A row for each entry is built this many numbers at a time.
_SLICE_ELEMENTS = 2**24


def bag_sum(weight: Tensor, batch: SparseBatch, *, sparse: bool = False) -> Tensor:
    """scores[t] = sum of value * weight[attribute] over the entries of token t."""
    check_entries(batch, len(weight))
    scores = weight.new_zeros(batch.num_tokens, weight.shape[1])
    for tokens, attributes, values in _slices(batch, weight):
        rows = embedding(attributes, weight, sparse=sparse)
        scores = scores.index_add(0, tokens, rows if values is None else rows * values)
    return scores


def bag_spread(per_token: Tensor, batch: SparseBatch, rows: int) -> Tensor:
    """The transpose of bag_sum: sums[attribute] = sum of value * per_token[t] over its entries."""
    check_entries(batch, rows)
    sums = per_token.new_zeros(rows, per_token.shape[1])
    for tokens, attributes, values in _slices(batch, per_token):
        terms = per_token[tokens]
        sums = sums.index_add(0, attributes, terms if values is None else terms * values)
    return sums


def update_rows(
    weight: Tensor,
    rows: Tensor,
    gradients: Tensor,
    scales: Tensor | None,
    rate: float,
    decay: float,
) -> None:
    """weight[row] = (weight[row] * scale - rate * gradient) / (1 + decay), for distinct rows."""
    scaled = weight[rows] if scales is None else weight[rows] * scales[:, None]
    weight[rows] = (scaled - rate * gradients) / (1 + decay)


def check_offsets(offsets: Tensor, total: int, name: str) -> None:
    if offsets[0] != 0 or offsets[-1] != total or (offsets.diff() < 0).any():
        raise ValueError(f"{name} must rise from 0 to {total}")


def check_entries(batch: SparseBatch, rows: int) -> None:
    attributes = batch.attributes
    check_offsets(batch.token_offsets, len(attributes), "token_offsets")
    if len(attributes) and (attributes.min() < 0 or attributes.max() >= rows):
        entry = ((attributes < 0) | (attributes >= rows)).nonzero()[0, 0]
        raise ValueError(
            f"attribute {int(attributes[entry])} of token {token_of(batch, entry)} "
            f"is outside 0 to {rows - 1}"
        )


def token_of(batch: SparseBatch, entry: Tensor) -> int:
    return int((batch.token_offsets <= entry).sum()) - 1


def _slices(batch: SparseBatch, scores: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """The entries' tokens [n], attributes [n] and values [n, 1], a slice at a time."""
    tokens = torch.repeat_interleave(batch.token_offsets.diff())
    size = max(1, _SLICE_ELEMENTS // scores.shape[1])
    for begin in range(0, max(len(tokens), 1), size):
        part = slice(begin, begin + size)
        values = None if batch.values is None else batch.values[part, None].to(scores.dtype)
        yield tokens[part], batch.attributes[part].long(), values
