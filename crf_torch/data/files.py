"""Turns a path, a .gz file or standard input into text."""

import gzip
import os
import re
import sys
import zlib
from pathlib import Path

FilePath = str | os.PathLike[str]

ENCODING_MEND = "pass its --encoding, or decompress it if it is compressed"


def display_name(path: FilePath) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def read_text(path: FilePath, encoding: str = "utf-8", mend: str = ENCODING_MEND) -> str:
    """The file's text, with "\\n" between lines and no byte-order mark.

    `mend` is the advice for a file that is in another encoding.
    """
    name = display_name(path)
    data = _read_bytes(path)
    try:
        text = clean_text(data.decode(encoding))
    except LookupError:
        raise ValueError(
            f"{encoding!r} is not a text encoding; examples are utf-8, cp1252 and utf-16"
        ) from None
    except UnicodeDecodeError as error:
        line = clean_text(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise ValueError(
            f"{name}, line {line}: byte 0x{data[error.start]:02x} is not {encoding} text; {mend}"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{name}, line {line}: a NUL character, so this is binary data or UTF-16; {mend}"
        )
    return text


def _read_bytes(path: FilePath) -> bytes:
    if path == "-":
        if sys.stdin is None:
            raise ValueError("standard input is closed; pipe the data in, or name a file")
        return sys.stdin.buffer.read()
    data = Path(path).read_bytes()
    if Path(path).suffix.lower() != ".gz":
        return data
    try:
        return gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path}: not a whole gzip file ({error}); copy it again, or drop .gz from its name"
        ) from None


def clean_text(text: str) -> str:
    """Drops byte-order marks, and ends each line with "\\n"."""
    # CR CR LF is one line end: it is what CRLF becomes when written in text mode on Windows.
    text = text.removeprefix("\ufeff")
    text = re.sub(r"\r\r\n|\r\n|\r", "\n", text) if "\r" in text else text
    # Joining files leaves marks at the starts of lines. One that is a whole cell is a token.
    return re.sub(r"\n\ufeff+(?![ \t])", "\n", text) if "\ufeff" in text else text
