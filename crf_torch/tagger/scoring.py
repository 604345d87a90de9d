"""Accuracy, precision, recall and F1: over chunks for labels like B-NP, otherwise over tokens."""

import re
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crf_torch.data.corpus import Column
from crf_torch.data.printing import printable_line

_CHUNK_LABEL = re.compile(r"([BIESLUM])(?:[-_](.+))?", re.DOTALL)
_AS_BIOES = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES
_UNTYPED = "chunk"


@dataclass(frozen=True)
class LabelScores:
    precision: float
    recall: float
    f1: float
    support: int  # gold chunks or tokens


@dataclass(frozen=True, repr=False)
class Scores:
    """Fractions. Precision, recall and F1 count `unit`s: "chunk" or "token"."""

    accuracy: float
    precision: float
    recall: float
    f1: float
    unit: str
    tokens: int
    labels: dict[str, LabelScores]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        support = sum(scores.support for scores in self.labels.values())
        rows = [(printable_line(name), scores) for name, scores in self.labels.items()]
        rows.append(
            (f"all {self.unit}s", LabelScores(self.precision, self.recall, self.f1, support))
        )
        width = max(len(name) for name, _ in rows)
        lines = [f"{'':{width}}  precision  recall      F1    support"]
        lines += [
            f"{name:{width}}  {100 * row.precision:9.2f}  {100 * row.recall:6.2f}  "
            f"{100 * row.f1:6.2f}  {row.support:9,}"
            for name, row in rows
        ]
        return "\n".join(
            [*lines, f"accuracy {100 * self.accuracy:.2f} % of {self.tokens:,} tokens"]
        )


def are_chunk_labels(labels: Collection[str]) -> bool:
    """Whether most labels mark chunks. Bare letters such as B, I, O count only if all do."""
    others = [label for label in labels if label != "O"]
    marks = [found for found in map(_CHUNK_LABEL.fullmatch, others) if found]
    if 2 * sum(found[2] is not None for found in marks) > len(others):
        return True
    return len(marks) == len(others) and any(found[1] in "BI" for found in marks)


def stray_labels(labels: Collection[str]) -> list[str]:
    """The plain labels among chunk labels."""
    if not are_chunk_labels(labels):
        return []
    return [label for label in labels if label != "O" and not _CHUNK_LABEL.fullmatch(label)]


class Scorer:
    """Scores predictions against fixed gold labels. `known`, the model's labels, sets the unit."""

    def __init__(
        self, gold: Column, sequence_offsets: NDArray[np.int64], known: Collection[str]
    ) -> None:
        self._gold = gold
        self._sequence_offsets = sequence_offsets
        self._by_chunk = are_chunk_labels(known)
        self._gold_chunks = self._chunks(gold) if self._by_chunk else set()
        if not self._by_chunk and "O" in known:
            warnings.warn(
                "the model's labels hold O but don't mark chunks, so F1 counts tokens, O included; "
                "to score chunks, train on labels spelled B-PER and I-PER, or B_PER and I_PER",
                stacklevel=2,
            )

    def score(self, predicted: Column) -> Scores:
        numbers = {label: number for number, label in enumerate(predicted.values)}
        as_predicted = np.array([numbers.get(label, -1) for label in self._gold.values])
        hits = as_predicted[self._gold.numbers] == predicted.numbers  # [tokens]
        if self._by_chunk:
            chunks = self._chunks(predicted)
            gold, found, right = (
                Counter(kind for kind, _, _ in group)
                for group in (self._gold_chunks, chunks, self._gold_chunks & chunks)
            )
        else:
            gold, found = _count(self._gold), _count(predicted)
            right = _count(Column(predicted.values, predicted.numbers[hits]))

        total = _label_scores(gold.total(), found.total(), right.total())
        labels = {n: _label_scores(gold[n], found[n], right[n]) for n in sorted(gold + found)}
        unit = "chunk" if self._by_chunk else "token"
        accuracy = float(hits.mean())
        return Scores(accuracy, total.precision, total.recall, total.f1, unit, len(hits), labels)

    def _chunks(self, labels: Column) -> set[tuple[str, int, int]]:
        # Imported here because seqeval brings in scikit-learn, which takes a second.
        from seqeval.metrics.sequence_labeling import get_entities

        kinds: dict[str, str] = {}  # seqeval sees numbers, so no type's name can confuse it
        values = []
        for label in labels.values:
            mark, kind = _parse(label)
            values.append(
                "O" if label == "O" else f"{mark}-{kinds.setdefault(kind, str(len(kinds)))}"
            )
        names = list(kinds)
        # An O after each sequence ends its last chunk.
        flat = np.insert(labels.numbers, self._sequence_offsets[1:], len(values))
        entities = get_entities(Column([*values, "O"], flat).cells())
        return {(names[int(kind)], first, last) for kind, first, last in entities}


def _parse(label: str) -> tuple[str, str]:
    """The BIOES mark and the type. A plain label among chunk labels is a chunk of one token."""
    found = _CHUNK_LABEL.fullmatch(label)
    if found is None:
        return "S", label
    return _AS_BIOES.get(found[1], found[1]), found[2] or _UNTYPED


def _count(labels: Column) -> Counter[str]:
    counts = np.bincount(labels.numbers, minlength=len(labels.values))
    return Counter(dict(zip(labels.values, counts.tolist(), strict=True)))


def _label_scores(gold: int, found: int, right: int) -> LabelScores:
    return LabelScores(
        precision=right / max(found, 1),
        recall=right / max(gold, 1),
        f1=2 * right / max(gold + found, 1),
        support=gold,
    )
