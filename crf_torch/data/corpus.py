"""Sequences of tokens, stored by column with each distinct cell held once."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")


def offsets_of(groups: Sequence[Sized]) -> NDArray[np.int64]:
    """Where each group starts when they are laid end to end, and where the last one stops."""
    return np.fromiter(accumulate(map(len, groups), initial=0), np.int64, len(groups) + 1)


class Column(NamedTuple):
    """Token t's cell is `values[numbers[t]]`."""

    values: list[str]  # distinct
    numbers: NDArray[np.int32]  # [tokens]

    @classmethod
    def from_cells(cls, cells: Sequence[str]) -> "Column":
        seen: dict[str, int] = defaultdict(count().__next__)
        numbers = np.fromiter(map(seen.__getitem__, cells), dtype=np.int32, count=len(cells))
        return cls(list(seen), numbers)

    def cells(self) -> list[str]:
        return np.array(self.values, dtype=object)[self.numbers].tolist()

    def map(self, function: Callable[[str], str]) -> "Column":
        """Applies `function` to every cell, calling it once for each distinct one."""
        mapped = Column.from_cells(list(map(function, self.values)))
        return Column(mapped.values, mapped.numbers[self.numbers])

    def compact(self) -> "Column":
        """The same cells, without the values that no token has."""
        used = np.zeros(len(self.values), dtype=np.bool_)
        used[self.numbers] = True
        renumbered = np.cumsum(used, dtype=np.int32) - np.int32(1)
        values = [self.values[i] for i in np.flatnonzero(used).tolist()]
        return Column(values, renumbered[self.numbers])

    def sorted(self) -> "Column":
        """The same cells, with the values in order."""
        values = sorted(self.values)
        rank = {value: i for i, value in enumerate(values)}
        renumbered = np.array([rank[value] for value in self.values], dtype=np.int32)
        return Column(values, renumbered[self.numbers])


@dataclass(frozen=True, eq=False)
class Corpus:
    """Where there are labels, they are the last column. With no tokens there are no columns."""

    name: str  # for messages
    columns: list[Column]
    sequence_offsets: NDArray[np.int64]  # [sequences + 1]
    lines: NDArray[np.int64] | None = None  # [tokens], for a corpus that came from a file

    @property
    def tokens(self) -> int:
        return int(self.sequence_offsets[-1])

    @property
    def sequences(self) -> int:
        return len(self.sequence_offsets) - 1

    def locate(self, token: int) -> str:
        """Where a token is, in words that can start a message."""
        if self.lines is not None:
            return f"{self.name}, line {self.lines[token]}"
        sequence = int(np.searchsorted(self.sequence_offsets, token, side="right")) - 1
        return f"{self.name}[{sequence}][{token - self.sequence_offsets[sequence]}]"

    def with_column(self, column: Column) -> "Corpus":
        return replace(self, columns=[*self.columns, column])

    def split(self, items: list[Item]) -> list[list[Item]]:
        """Divides one item per token into sequences."""
        return [items[begin:end] for begin, end in pairwise(self.sequence_offsets.tolist())]

    def parts(self, tokens: int) -> list["Corpus"]:
        """Runs of whole sequences, of about this many tokens each."""
        if self.tokens <= tokens:
            return [self]
        cuts = np.searchsorted(self.sequence_offsets, np.arange(0, self.tokens, tokens))
        return [self._part(*run) for run in pairwise(np.unique([*cuts, self.sequences]))]

    def _part(self, first: int, stop: int) -> "Corpus":
        offsets = self.sequence_offsets[first : stop + 1]
        span = slice(offsets[0], offsets[-1])
        return replace(
            self,
            columns=[Column(values, numbers[span]).compact() for values, numbers in self.columns],
            sequence_offsets=offsets - offsets[0],
            lines=None if self.lines is None else self.lines[span],
        )
