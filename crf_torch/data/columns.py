"""Column files: a token a line, cells between spaces or tabs, a blank line between sequences."""

import re
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from crf_torch import _native
from crf_torch.data.corpus import Column, Corpus
from crf_torch.data.files import FilePath, display_name, read_text
from crf_torch.data.strings import Strings, byte_tensor

MAX_COLUMNS = 256  # the default preset's lines for this many fit in a template
ONE_TOKEN_A_LINE = "a line holds one token, so split running text into a word a line"

_CONLLU_TO_COLUMNS = r"""awk -F'\t' '/^[0-9]+\t/ {gsub(/ /, "_"); print $2, $4} /^\r?$/'"""
_DOCUMENT_START = "-DOCSTART-"
_TOKENS_PER_WRITE = 100_000


def read_columns(path: FilePath, encoding: str = "utf-8") -> Corpus:
    name = display_name(path)
    if name.lower().endswith((".conllu", ".conllu.gz")):
        raise ValueError(
            f"{name}: CoNLL-U is not supported; make a column file of it, for words and UPOS tags "
            f"with: gzip -dcf FILE | {_CONLLU_TO_COLUMNS} > columns.txt"
        )
    return parse_columns(read_text(path, encoding), name)


def parse_columns(text: str, name: str) -> Corpus:
    cells, widths = split_cells(text)
    starts = np.cumsum(widths) - widths  # each line's first cell
    lines = np.flatnonzero(widths)  # those that hold a token, from 0
    if _DOCUMENT_START in cells.values:
        lines = lines[cells.numbers[starts[lines]] != cells.values.index(_DOCUMENT_START)]

    width = _common_width(widths[lines], lines, name)
    starts = starts[lines]
    columns = [Column(cells.values, cells.numbers[starts + c]).compact() for c in range(width)]
    sequence_starts = np.flatnonzero(np.diff(lines, prepend=-2) > 1)
    return Corpus(name, columns, np.append(sequence_starts, len(lines)), lines + 1)


def format_columns(corpus: Corpus) -> Iterator[str]:
    """The corpus as a tab-separated column file, a part at a time."""
    for part in corpus.parts(_TOKENS_PER_WRITE):
        lines = ["\t".join(row) for row in zip(*map(Column.cells, part.columns), strict=True)]
        yield "".join("\n".join(sequence) + "\n\n" for sequence in part.split(lines))


def split_cells(text: str) -> tuple[Column, NDArray[np.int64]]:
    """Every cell in reading order, and how many each line has."""
    operators = _native.operators("text", torch.device("cpu"))
    if operators is None:
        rows = list(map(re.compile(r"[^ \t]+").findall, text.split("\n")))
        cells = Column.from_cells([cell for row in rows for cell in row])
        return cells, np.array([len(row) for row in rows], dtype=np.int64)
    numbers, widths, data, offsets = operators.split_cells(byte_tensor(text))
    return Column(Strings(data, offsets).tolist(), numbers.numpy()), widths.numpy()


def _common_width(widths: NDArray[np.int64], lines: NDArray[np.int64], name: str) -> int:
    if len(widths) == 0:
        return 0
    if widths.max() > MAX_COLUMNS:
        first = np.argmax(widths > MAX_COLUMNS)
        raise ValueError(
            f"{name}, line {lines[first] + 1}: {widths[first]:,} columns, over the limit of "
            f"{MAX_COLUMNS}; {ONE_TOKEN_A_LINE}"
        )
    # The majority decides, so that an odd first line is blamed and not the good one after it.
    counts = np.bincount(widths)
    width = int(widths[0] if counts[widths[0]] == counts.max() else counts.argmax())
    odd = np.flatnonzero(widths != width)
    if len(odd):
        found, usual = int(widths[odd[0]]), lines[np.argmax(widths == width)]
        mend = (
            "add the missing cells (_ for an empty one)"
            if found < width
            else "write each cell without spaces"
        )
        raise ValueError(
            f"{name}, line {lines[odd[0]] + 1}: {count_columns(found)}, but line {usual + 1} has "
            f"{width}; {mend}, or delete the line if it is not a token; {ONE_TOKEN_A_LINE}"
        )
    return width


def count_columns(number: int) -> str:
    return "1 column" if number == 1 else f"{number:,} columns"
