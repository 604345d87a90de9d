"""Attribute files, in which a line holds a token's label and then any number of attributes."""

from collections.abc import Iterator

import numpy as np
import torch

from crf_torch.data.batch import SparseBatch
from crf_torch.data.corpus import Bags, Column, Corpus
from crf_torch.data.dictionary import Dictionary
from crf_torch.data.rows import split_rows

_TOKENS_PER_WRITE = 20_000


def parse_attributes(text: str, name: str, first_line: int = 1) -> Corpus:
    rows = split_rows(text, first_line)
    is_attribute = np.ones(len(rows.numbers), np.bool_)
    if rows.widths.sum() < len(rows.numbers):  # the cells of skipped lines lie between the tokens
        bounds = np.column_stack([rows.starts, rows.starts + rows.widths]).ravel()
        runs = np.diff(bounds, prepend=0, append=len(rows.numbers))
        is_attribute = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    is_attribute[rows.starts] = False
    offsets = np.append(0, np.cumsum(rows.widths - 1))
    bags = Bags(rows.values, rows.numbers[is_attribute], offsets).compact()
    columns = [rows.first_cells()] if len(rows.lines) else []
    return Corpus(name, columns, rows.sequence_offsets, rows.lines, bags)


def format_attributes(corpus: Corpus) -> Iterator[str]:
    """Each token's first column, attributes and other columns between tabs, a part at a time."""
    for part in corpus.parts(_TOKENS_PER_WRITE):
        rows = zip(_bags(part).lists(), *map(Column.cells, part.columns), strict=True)
        lines = ["\t".join([label, *bag, *others]) for bag, label, *others in rows]
        yield "".join("\n".join(sequence) + "\n\n" for sequence in part.split(lines))


def collect_bags(corpus: Corpus) -> tuple[SparseBatch, Dictionary]:
    names, numbers, offsets = _bags(corpus)
    batch = SparseBatch(*map(torch.from_numpy, (numbers, offsets, corpus.sequence_offsets)))
    return batch, Dictionary(names.data, names.offsets)


def find_bags(corpus: Corpus, dictionary: Dictionary) -> SparseBatch:
    """The attributes that the dictionary has."""
    batch, names = collect_bags(corpus)
    return renumber(batch, dictionary.look_up(names))


def renumber(batch: SparseBatch, numbers: torch.Tensor) -> SparseBatch:
    """The batch with attribute a as `numbers[a]` (int32), and without it where that is -1."""
    attributes = numbers.index_select(0, batch.attributes).numpy()
    kept, offsets = attributes >= 0, batch.token_offsets.numpy()
    return SparseBatch(
        torch.from_numpy(attributes[kept]),
        torch.from_numpy(offsets - np.searchsorted(np.flatnonzero(~kept), offsets)),
        batch.sequence_offsets,
        None if batch.values is None else batch.values[torch.from_numpy(kept)],
    )


def _bags(corpus: Corpus) -> Bags:
    if corpus.bags is None:
        raise ValueError(f"{corpus.name} was read as columns, but the model takes attributes")
    return corpus.bags
