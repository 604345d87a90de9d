"""Turns bytes, as they come, into whole lines of text."""

import codecs
import io
import re
from collections.abc import Iterator

ENCODING_MEND = "pass its --encoding, or decompress it if it is compressed"
MAX_LINE = 2**24  # characters


class LineDecoder:
    """`mend` is the advice for bytes that are in another encoding."""

    def __init__(self, name: str, encoding: str, mend: str = ENCODING_MEND) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(
                f"{encoding!r} is not a text encoding; examples are utf-8, cp1252 and utf-16"
            ) from None
        self._name, self._encoding, self._mend = name, encoding, mend
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._unfinished: list[str] = []  # the line that hasn't ended
        self._unfinished_size = 0
        self._lines = 0

    def feed(self, data: bytes) -> Iterator[str]:
        """The lines that `data` completes, as `clean_text` gives them. b"" ends the last one.

        Those before a fault come first, and then the error.
        """
        state = self._decoder.getstate()
        try:
            text = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            self._decoder.setstate(state)
            good = max(0, len(data) - len(error.object) + error.start)
            yield from self._add(self._decoder.decode(data[:good]) + "?")  # "?" settles a last CR
            problem = f"byte 0x{error.object[error.start]:02x} is not {self._encoding} text"
            raise self._error(f"{problem}; {self._mend}") from None
        except UnicodeError as error:
            raise self._error(f"{error}; {self._mend}") from None
        for begin in range(0, len(text), MAX_LINE):  # so that no overlong line fits inside a piece
            yield from self._add(text[begin : begin + MAX_LINE])
        if not data:
            yield self._finish("")

    def _add(self, text: str) -> Iterator[str]:
        if (nul := text.find("\0")) >= 0:
            yield from self._add(text[:nul] + "?")
            raise self._error(f"a NUL character, so this is binary data or UTF-16; {self._mend}")
        if self._unfinished and self._unfinished[-1].endswith("\r"):
            self._unfinished_size -= len(self._unfinished[-1])
            text = self._unfinished.pop() + text
        first_end = re.search("[\r\n]", text)
        if self._unfinished_size + (first_end.start() if first_end else len(text)) > MAX_LINE:
            raise self._error(
                f"over the limit of {MAX_LINE:,} characters in a line; write a token a line"
            )
        # What a CR means depends on what follows it, but a third one settles the first.
        end = text.rfind("\n") + 1
        end += text[end:].rstrip("\r").rfind("\r") + 1
        if text.endswith("\r\r\r"):
            end = len(text) - 2
        if end:
            yield self._finish(text[:end])
        self._unfinished.append(text[end:])
        self._unfinished_size += len(text) - end

    def _finish(self, text: str) -> str:
        lines = "".join([*self._unfinished, text])
        lines = clean_text("\n" + lines)[1:] if self._lines else clean_text(lines)
        self._unfinished, self._unfinished_size = [], 0
        self._lines += lines.count("\n")
        return lines

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self._name}, line {self._lines + 1}: {problem}")


def clean_text(text: str) -> str:
    """Drops byte-order marks, and ends each line with "\\n"."""
    # CR CR LF is one line end: it is what CRLF becomes when written in text mode on Windows.
    text = text.removeprefix("\ufeff")
    text = re.sub(r"\r\r\n|\r\n|\r", "\n", text) if "\r" in text else text
    # Joining files leaves marks at the starts of lines. One that is a whole cell is a token.
    return re.sub(r"(?m)^\ufeff+(?![ \t])", "", text) if "\ufeff" in text else text
