"""y as numbers, checked against X."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crf_torch.data.corpus import Column
from crf_torch.data.strings import offsets_of
from crf_torch.sklearn.features import each_list, each_row, text_of


def read_labels(y: Any, sequence_offsets: NDArray[np.int64], suffix: str = "") -> Column:
    """Numbered in the order of first appearance. `suffix` follows X and y in messages."""
    x_name, y_name = f"X{suffix}", f"y{suffix}"
    # A string has a label in each character, as segmenters write them.
    spelled = (list(row) if isinstance(row, str) else row for row in each_row(y, y_name, "labels"))
    rows = list(each_list(spelled, y_name, "labels"))
    lengths, label_counts = np.diff(sequence_offsets), np.diff(offsets_of(rows))
    if len(rows) != len(lengths):
        raise ValueError(
            f"{x_name} has {len(lengths):,} sequences, but {y_name} has {len(rows):,}, so sequence "
            f"{min(len(rows), len(lengths))} is in only one of them; give each sequence its labels"
        )
    if len(unequal := np.flatnonzero(lengths != label_counts)):
        at = unequal[0]
        raise ValueError(
            f"sequence {at} has {lengths[at]:,} tokens in {x_name}, but {label_counts[at]:,} "
            f"labels in {y_name}; give each token one label"
        )
    try:
        return Column.from_cells(list(chain.from_iterable(rows))).map(text_of)
    except TypeError:
        sequence, token, label = next(
            (sequence, token, label)
            for sequence, row in enumerate(rows)
            for token, label in enumerate(row)
            if not isinstance(label, str | bytes)
        )
        raise TypeError(
            f"{y_name}, sequence {sequence}, token {token}: the label is {label!r:.60}, of type "
            f"{type(label).__name__}; labels must be strings"
        ) from None


def numbered_as(column: Column, labels: list[str]) -> NDArray[np.int64]:
    """Each token's place among `labels`. Any other label gets a number after theirs."""
    numbers = {label: n for n, label in enumerate(dict.fromkeys([*labels, *column.values]))}
    return np.array([numbers[label] for label in column.values], np.int64)[column.numbers]
