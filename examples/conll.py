"""The data of the neural examples: files in CoNLL's format, or generated sentences."""

from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from crf_torch.data.sample import generate_sentences


class Sentence(NamedTuple):
    words: list[str]
    labels: list[str]


def read(path: Path) -> list[Sentence]:
    """A line holds a word first and its label last. Blank lines part the sentences."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    rows = [[] if line.startswith("-DOCSTART-") else line.split() for line in lines]
    for number, row in enumerate(rows, 1):
        if len(row) == 1:
            raise SystemExit(f"{path}, line {number}: expected a word and a label, got {row[0]!r}")
    blocks = [list(block) for filled, block in groupby(rows, bool) if filled]
    if not blocks:
        raise SystemExit(f"{path} holds no sentence")
    return [Sentence([row[0] for row in block], [row[-1] for row in block]) for block in blocks]


def load(folder: Path | None) -> tuple[list[Sentence], list[Sentence]]:
    """The folder's train.txt and test.txt. Without a folder, sentences with made-up names."""
    if folder:
        return read(folder / "train.txt"), read(folder / "test.txt")
    generated = [Sentence(*map(list, zip(*s, strict=True))) for s in generate_sentences(1000, 0)]
    return generated[:800], generated[800:]


def label_names(sentences: list[Sentence]) -> list[str]:
    """O, and then B- and I- of each type."""
    names = {label for sentence in sentences for label in sentence.labels}
    return sorted(names, key=lambda name: (name[2:], name))
