"""What the file formats share: a token a line, cells between blanks, sequences between lines."""

import re
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crf_torch import _native
from crf_torch.data.corpus import Bags, Column
from crf_torch.data.dictionary import Dictionary
from crf_torch.data.strings import Strings, byte_tensor

_DOCUMENT_START = "-DOCSTART-"


class Rows(NamedTuple):
    """Token t's cells are the `values` that `numbers[starts[t] : starts[t] + widths[t]]` pick."""

    values: Strings  # distinct
    numbers: NDArray[np.int32]  # every cell in reading order, those of skipped lines too
    starts: NDArray[np.int64]  # [tokens]
    widths: NDArray[np.int64]  # [tokens]
    lines: NDArray[np.int64]  # [tokens]

    @property
    def sequence_offsets(self) -> NDArray[np.int64]:
        firsts = np.flatnonzero(np.diff(self.lines, prepend=-2) > 1)
        return np.append(firsts, len(self.lines))

    def first_cells(self) -> Column:
        firsts = Bags(self.values, self.numbers[self.starts], np.arange(len(self.starts) + 1))
        names, numbers, _ = firsts.compact()
        return Column(names.tolist(), numbers)


def split_rows(text: str, first_line: int = 1) -> Rows:
    values, numbers, widths = _split_cells(text)
    starts = np.cumsum(widths) - widths
    lines = np.flatnonzero(widths)
    if _DOCUMENT_START in text:
        lines = lines[numbers[starts[lines]] != _number_of(_DOCUMENT_START, values)]
    return Rows(values, numbers, starts[lines], widths[lines], lines + first_line)


def _number_of(cell: str, values: Strings) -> int:
    return int(Dictionary(values.data, values.offsets).look_up(Strings.pack([cell])))


def _split_cells(text: str) -> tuple[Strings, NDArray[np.int32], NDArray[np.int64]]:
    """The distinct cells, every cell's number in reading order, and how many each line has."""
    operators = _native.operators("text", torch.device("cpu"))
    if operators is None:
        rows = list(map(re.compile(r"[^ \t]+").findall, text.split("\n")))
        values, numbers = Column.from_cells([cell for row in rows for cell in row])
        return Strings.pack(values), numbers, np.array(list(map(len, rows)), dtype=np.int64)
    cells, widths, data, offsets = operators.split_cells(byte_tensor(text))
    return Strings(data, offsets), cells.numpy(), widths.numpy()
