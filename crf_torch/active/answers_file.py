"""Where `annotate` keeps its answers: a labelled copy of the input, replaced after each one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from filelock import FileLock, Timeout

from crf_torch.data.conllu import with_field
from crf_torch.data.corpus import Column, Corpus
from crf_torch.data.printing import counted
from crf_torch.tagger.options import ModelOptions
from crf_torch.tagger.output import check_folder, is_same_file, replacing


class AnswersFile:
    """`text` is the input's, and `corpus` has its tokens with a column of labels.

    Unless the text `has_labels`, each token's line gains that column.
    """

    def __init__(
        self, path: str, text: str, corpus: Corpus, options: ModelOptions, has_labels: bool
    ) -> None:
        assert corpus.lines is not None
        self.path, self._corpus, self._options = path, corpus, options
        self._lines, self._indices = text.split("\n"), (corpus.lines - 1).tolist()
        self._saved: tuple[int, int, int] | None = None
        if not has_labels:
            for index in self._indices:
                line = self._lines[index].rstrip(" \t")
                gap = " " if " " in line.strip() and "\t" not in line else "\t"
                self._lines[index] = f"{line}{gap}{corpus.unknown}"

    def resumed(self) -> Corpus:
        """The corpus, with the answers that the file holds already."""
        if not os.path.exists(self.path) or os.path.getsize(self.path) == 0:
            return self._corpus
        self._saved, corpus = self._version(), self._corpus
        earlier = self._read()
        given, answered = (np.array(c.columns[-1].cells(), object) for c in (corpus, earlier))
        differs = earlier.is_labelled() & (given != answered)
        if len(conflicts := np.flatnonzero(differs & corpus.is_labelled())):
            warnings.warn(
                f"{corpus.locate(conflicts[0])}: {self.path} has another label for this token, and "
                f"for {counted(len(conflicts), 'token')} in all; its labels are the ones used",
                stacklevel=2,
            )
        for token in np.flatnonzero(differs).tolist():
            self._relabel(token, answered[token])
        labels = Column.from_cells(np.where(differs, answered, given).tolist())
        return replace(corpus, columns=[*corpus.columns[:-1], labels])

    def record(self, token: int, label: str | None) -> None:
        """It is on the disk when this returns."""
        if self._version() not in (self._saved, None) and os.path.getsize(self.path):
            raise OSError(
                f"{self.path} was changed by another program, so this answer isn't saved; "
                "run the command again to go on from that file"
            )
        self._relabel(token, label or str(self._corpus.unknown))
        with replacing(self.path) as temporary:
            temporary.write_bytes("\n".join(self._lines).encode())
        self._saved = self._version()

    def _read(self) -> Corpus:
        corpus, mend = self._corpus, "move it, or keep the answers elsewhere (--answers)"
        try:
            earlier = self._options.read(self.path, "utf-8")
        except ValueError as error:
            raise ValueError(f"{self.path} doesn't read as answers; {mend} ({error})") from None
        if _tokens_of(earlier) != _tokens_of(corpus):
            raise ValueError(f"{self.path} doesn't hold the tokens of {corpus.name}; {mend}")
        return earlier

    def _relabel(self, token: int, label: str) -> None:
        index = self._indices[token]
        line = self._lines[index].rstrip(" \t")
        if field := self._options.label_column:
            self._lines[index] = with_field(line, field, label)
        else:
            self._lines[index] = line[: max(line.rfind(" "), line.rfind("\t")) + 1] + label

    def _version(self) -> tuple[int, int, int] | None:
        if not os.path.exists(self.path):
            return None
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def claimed(path: str, others: list[str]) -> Iterator[None]:
    """Raises unless `path` can be written, is none of `others`, and has no other writer."""
    target = os.path.realpath(path)
    if path == "-" or path.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
        raise ValueError(f"{path}: the answers go in a regular file; give a file's name")
    if path.lower().endswith(".gz"):
        raise ValueError(f"{path}: the answers are saved as plain text; drop .gz from the name")
    for other in others:
        if target == os.path.realpath(other) or is_same_file(target, other):
            raise ValueError(f"the answers would replace {other}; give --answers another name")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only; give --answers another name")
    check_folder(path)
    lock = FileLock(f"{target}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise OSError(
            f"another annotate is writing {path}; end it first, or give --answers another name"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.remove(lock.lock_file)
        lock.release()


def _tokens_of(corpus: Corpus) -> str:
    return replace(corpus, columns=corpus.columns[:-1]).digest()
