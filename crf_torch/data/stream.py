"""Cuts a stream of bytes into chunks of whole sequences, as they arrive.

Where a chunk ends depends only on the cells and sequences before that point. So neither the way a
pipe delivers the bytes, nor line ends or spacing, can change what is learnt from them.
"""

import codecs
import io
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crf_torch import _native
from crf_torch.data.files import ENCODING_MEND, clean_text

MAX_SEQUENCE_TOKENS = 100_000
MAX_SEQUENCE_BYTES = 2**24  # in UTF-8, with the blank lines before it
CHUNK_CELLS = 2**18

_READ_BYTES, _READS_AHEAD = 2**18, 16  # a read, and its copies, stay in the cache
_BYTES, _LINES, _TOKENS, _CELLS = range(4)  # the columns of marks
_CODEC = ("utf-8", "surrogatepass")


class Chunk(NamedTuple):
    text: str  # as `clean_text` gives it
    first_line: int


class Reader:
    """Reads on a thread of its own, so that waiting for a silent producer can have a time limit."""

    def __init__(self, file: Any) -> None:
        # Python can't exit while a thread is inside a buffered file's read.
        has_descriptor = isinstance(getattr(file, "raw", None), io.FileIO)
        read = partial(os.read, file.fileno()) if has_descriptor else file.read1
        self._pieces: queue.Queue[bytes | Exception] = queue.Queue(_READS_AHEAD)
        self._end: bytes | Exception | None = None
        threading.Thread(target=self._read_all, args=(read,), daemon=True).start()

    def read(self, seconds: float) -> bytes | None:
        """What has arrived: None if nothing did in time, and b"" at the end."""
        data = b""
        with suppress(queue.Empty):
            while self._end is None and len(data) < _READ_BYTES:
                piece = self._pieces.get(block=not data, timeout=seconds)
                if isinstance(piece, Exception) or not piece:
                    self._end = piece
                else:
                    data += piece
        if not data and isinstance(self._end, Exception):
            raise self._end
        return data or (b"" if self._end == b"" else None)

    def _read_all(self, read: Callable[[int], bytes]) -> None:
        try:
            while piece := read(_READ_BYTES):
                self._pieces.put(piece)
            self._pieces.put(b"")
        except Exception as error:
            self._pieces.put(error)


class Chunker:
    """Takes bytes, and gives chunks of whole batches.

    The first chunk is the fewest batches that hold `first_tokens`. Each later one has as many cells
    as all before it, up to CHUNK_CELLS.
    """

    def __init__(self, name: str, encoding: str, batch_size: int, first_tokens: int = 1) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(
                f"{encoding!r} is not a text encoding; examples are utf-8, cp1252 and utf-16"
            ) from None
        self._name, self._encoding = name, encoding
        self._batch_size, self._first_tokens = batch_size, first_tokens
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._unfinished: list[str] = []  # the line that hasn't ended
        self._unfinished_size = 0
        self._text = bytearray()  # whole lines, from the first mark on
        # From the start of the stream: where `_text` starts, then where each sequence in it ends.
        self._marks = np.zeros((1, 4), np.int64)
        self._lines = 0

    def feed(self, data: bytes) -> None:
        """b"" ends the stream. After an error, the sequences before it can still be taken."""
        state = self._decoder.getstate()
        try:
            text = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            self._decoder.setstate(state)
            good = max(0, len(data) - len(error.object) + error.start)
            self._add(self._decoder.decode(data[:good]) + "?")  # "?" settles a last CR
            problem = f"byte 0x{error.object[error.start]:02x} is not {self._encoding} text"
            raise self._error(self._lines + 1, f"{problem}; {ENCODING_MEND}") from None
        except UnicodeError as error:
            raise self._error(self._lines + 1, f"{error}; {ENCODING_MEND}") from None
        self._add(text if data else text + "\n\n")

    def take(self) -> Chunk | None:
        """The next chunk, if all of it has arrived."""
        start, ends = self._marks[0], self._marks[self._batch_size :: self._batch_size]
        cells = start[_CELLS] + min(start[_CELLS], CHUNK_CELLS)
        if self._marks[-1, _CELLS] < cells:
            return None
        suffices = (ends[:, _CELLS] >= cells) & (ends[:, _TOKENS] >= self._first_tokens)
        if not suffices.any():
            return None
        sequences = (1 + int(suffices.argmax())) * self._batch_size
        chunk = self._chunk(sequences)
        del self._text[: self._marks[sequences, _BYTES] - start[_BYTES]]
        self._marks = self._marks[sequences:]
        return chunk

    def rest(self) -> Chunk | None:
        """The whole sequences that wait for their chunk to fill. They stay here."""
        return self._chunk(len(self._marks) - 1) if len(self._marks) > 1 else None

    def _chunk(self, sequences: int) -> Chunk:
        start, end = self._marks[0], self._marks[sequences]
        text = self._text[: end[_BYTES] - start[_BYTES]].decode(*_CODEC)
        return Chunk(text, int(start[_LINES]) + 1)

    def _add(self, text: str) -> None:
        if (nul := text.find("\0")) >= 0:
            self._add(text[:nul] + "?")
            raise self._error(
                self._lines + 1,
                f"a NUL character, so this is binary data or UTF-16; {ENCODING_MEND}",
            )
        if self._unfinished and self._unfinished[-1].endswith("\r"):
            self._unfinished_size -= len(self._unfinished[-1])
            text = self._unfinished.pop() + text
        # What a CR means depends on what follows it.
        end = text.rfind("\n") + 1
        end += text[end:].rstrip("\r").rfind("\r") + 1
        if end:
            lines = "".join([*self._unfinished, text[:end]])
            self._unfinished, self._unfinished_size = [], 0
            self._add_lines(clean_text("\n" + lines)[1:] if self._lines else clean_text(lines))
        self._unfinished.append(text[end:])
        self._unfinished_size += len(text) - end
        if self._unfinished_size > MAX_SEQUENCE_BYTES:
            raise self._too_long(int(self._marks[-1, _LINES]))

    def _add_lines(self, lines: str) -> None:
        self._text += lines.encode(*_CODEC)
        last = self._marks[-1]
        marks = sequence_marks(self._text[last[_BYTES] - self._marks[0, _BYTES] :])
        self._lines = int(last[_LINES] + marks[-1, _LINES])
        too_long = np.ediff1d(marks[:, _BYTES], to_begin=marks[0, _BYTES]) > MAX_SEQUENCE_BYTES
        too_long |= np.ediff1d(marks[:, _TOKENS], to_begin=marks[0, _TOKENS]) > MAX_SEQUENCE_TOKENS
        closed = int(too_long.argmax()) if too_long.any() else len(marks) - 1
        self._marks = np.concatenate([self._marks, last + marks[:closed]])
        if too_long.any():
            raise self._too_long(int(self._marks[-1, _LINES]))

    def _too_long(self, lines_before: int) -> ValueError:
        return self._error(
            lines_before + 1,
            f"no sequence ends within a stream's limit of {MAX_SEQUENCE_TOKENS:,} tokens or "
            f"{MAX_SEQUENCE_BYTES >> 20} MiB from here; write a token a line, and a blank line "
            "after each sequence",
        )

    def _error(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self._name}, line {line}: {problem}")


def sequence_marks(text: bytearray) -> NDArray[np.int64]:
    """The bytes, lines, tokens and cells up to each line that closes a sequence.

    A last row counts up to the end of `text`, which must be whole lines.
    """
    operators = _native.operators("text", torch.device("cpu"))
    if operators is None:
        return np.array(list(_reference_marks(bytes(text))), np.int64)
    return operators.sequence_marks(torch.from_numpy(np.frombuffer(text, np.uint8))).numpy()


def _reference_marks(text: bytes) -> Iterator[tuple[int, int, int, int]]:
    size = lines = tokens = cells = 0
    in_sequence = False
    for line in text.split(b"\n")[:-1]:
        size, lines, row = size + len(line) + 1, lines + 1, re.findall(rb"[^ \t]+", line)
        is_token = bool(row) and row[0] != b"-DOCSTART-"
        if is_token:
            tokens, cells = tokens + 1, cells + len(row)
        elif in_sequence:
            yield size, lines, tokens, cells
        in_sequence = is_token
    yield size, lines, tokens, cells
