"""Turns a path, a .gz file or standard input into text."""

import gzip
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from crf_torch.data.decoding import ENCODING_MEND, LineDecoder

FilePath = str | os.PathLike[str]

BLOCK_BYTES = 2**21


def display_name(path: FilePath) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def read_text(path: FilePath, encoding: str = "utf-8", mend: str = ENCODING_MEND) -> str:
    """The file's text, with "\\n" between lines and no byte-order mark.

    `mend` is the advice for a file that is in another encoding.
    """
    return "".join(decoded(read_blocks(path), LineDecoder(display_name(path), encoding, mend)))


def decoded(blocks: Iterable[bytes], decoder: LineDecoder) -> Iterator[str]:
    return chain.from_iterable(map(decoder.feed, chain(blocks, [b""])))


def read_blocks(path: FilePath) -> Iterator[bytes]:
    if path == "-":
        yield from iter(partial(standard_input().read, BLOCK_BYTES), b"")
        return
    try:
        with gzip.open(path) if Path(path).suffix.lower() == ".gz" else open(path, "rb") as file:
            yield from iter(partial(file.read, BLOCK_BYTES), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path}: not a whole gzip file ({error}); copy it again, or drop .gz from its name"
        ) from None


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise ValueError("standard input is closed; pipe the data in, or name a file")
    return sys.stdin.buffer
