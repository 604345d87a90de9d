"""Column files: a token a line, cells between spaces or tabs, a blank line between sequences."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from crf_torch.data.corpus import Column, Corpus
from crf_torch.data.rows import split_rows

MAX_COLUMNS = 256  # the default preset's lines for this many fit in a template
ONE_TOKEN_A_LINE = "a line holds one token, so split running text into a word a line"

_TOKENS_PER_WRITE = 100_000


def parse_columns(text: str, name: str, first_line: int = 1) -> Corpus:
    rows = split_rows(text, first_line)
    values = rows.values.tolist()
    width = _common_width(rows.widths, rows.lines, name)
    columns = [Column(values, rows.numbers[rows.starts + c]).compact() for c in range(width)]
    return Corpus(name, columns, rows.sequence_offsets, rows.lines)


def format_columns(corpus: Corpus) -> Iterator[str]:
    """The corpus as a tab-separated column file, a part at a time."""
    for part in corpus.parts(_TOKENS_PER_WRITE):
        lines = ["\t".join(row) for row in zip(*map(Column.cells, part.columns), strict=True)]
        yield "".join("\n".join(sequence) + "\n\n" for sequence in part.split(lines))


def _common_width(widths: NDArray[np.int64], lines: NDArray[np.int64], name: str) -> int:
    if len(widths) == 0:
        return 0
    if widths.max() > MAX_COLUMNS:
        first = np.argmax(widths > MAX_COLUMNS)
        raise ValueError(
            f"{name}, line {lines[first]}: {widths[first]:,} columns, over the limit of "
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
        ragged = len(np.flatnonzero(counts)) > 2
        raise ValueError(
            f"{name}, line {lines[odd[0]]}: {count_columns(found)}, but line {usual} has "
            f"{width}; {mend}, or delete the line if it is not a token; {ONE_TOKEN_A_LINE}"
            + "; a label followed by any number of attributes is --format attributes"
            * ragged
        )
    return width


def count_columns(number: int) -> str:
    return "1 column" if number == 1 else f"{number:,} columns"
