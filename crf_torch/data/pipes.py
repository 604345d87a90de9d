"""Takes whatever has arrived on a pipe, without waiting for more."""

import io
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_READ_BYTES, _READS_AHEAD = 2**18, 16  # a read, and its copies, stay in the cache


class Reader:
    """Reads on a thread of its own, so that waiting for a silent producer can have a time limit."""

    def __init__(self, file: Any) -> None:
        # Python can't exit while a thread is inside a buffered file's read.
        has_descriptor = isinstance(getattr(file, "raw", None), io.FileIO)
        read = partial(os.read, file.fileno()) if has_descriptor else file.read1
        self._pieces: queue.Queue[bytes | Exception] = queue.Queue(_READS_AHEAD)
        self._end: bytes | Exception | None = None
        threading.Thread(target=self._read_all, args=(read,), daemon=True).start()

    def read(self, seconds: float | None, enough: int = _READ_BYTES) -> bytes | None:
        """What has arrived: None if nothing did in time, and b"" at the end."""
        data = b""
        with suppress(queue.Empty):
            while self._end is None and len(data) < enough:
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
