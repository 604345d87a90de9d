"""python-crfsuite on the features of the conll2000 preset, as its users would write it.

    python benchmarks/crfsuite_peer.py TRAIN_FILE MODEL

trains with python-crfsuite's defaults, and prints the run's figures as JSON. Nothing here imports
torch or crf_torch.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

Sentence = list[list[str]]  # a word, a part of speech and a label for each token
Example = tuple[list[list[str]], list[str]]  # each token's attributes, and the labels

# (column, first row, rows)
WINDOWS = [(0, row, 1) for row in range(-2, 3)] + [(0, -1, 2), (0, 0, 2)]
WINDOWS += [(1, row, rows) for rows in (1, 2, 3) for row in range(-2, 4 - rows)]


def read_sentences(path: Path) -> list[Sentence]:
    blocks = path.read_text(encoding="utf-8").strip().split("\n\n")
    return [[line.split() for line in block.splitlines()] for block in blocks]


def features(sentence: Sentence) -> list[list[str]]:
    columns = [["_B-2", "_B-1", *(token[c] for token in sentence), "_B+1", "_B+2"] for c in (0, 1)]
    return [
        [
            f"U{number:02}:" + "/".join(columns[column][t + row : t + row + rows])
            for number, (column, row, rows) in enumerate(WINDOWS)
        ]
        for t in range(2, len(sentence) + 2)
    ]


def read_examples(path: Path) -> Iterator[Example]:
    for sentence in read_sentences(path):
        yield features(sentence), [token[-1] for token in sentence]


class Trainer:
    """Loads the examples once, for any number of runs."""

    def __init__(self, examples: Iterable[Example]) -> None:
        import pycrfsuite

        self._events: list[tuple[str, float]] = []
        events = self._events

        class Timed(pycrfsuite.Trainer):  # by the wall clock, as our runs are
            def message(self, message: str) -> None:
                if event := self.logparser.feed(message):
                    events.append((event, time.perf_counter()))

        began = time.perf_counter()
        self._trainer = Timed()
        for attributes, labels in examples:
            self._trainer.append(attributes, labels)
        self._loading_seconds = time.perf_counter() - began

    def fit(self, model: Path, algorithm: str, epochs: int | None = None) -> dict[str, Any]:
        """Trains with CRFsuite's defaults, which have c2 = 1, for at most this many epochs.

        Fitting starts once the weights that exist are chosen, and ends with the last epoch. It
        holds l2sgd's calibration of its rate, which no epoch does.
        """
        self._trainer.select(algorithm)  # also resets the parameters
        if epochs is not None:
            self._trainer.set("max_iterations", epochs)
        self._events.clear()
        self._trainer.train(str(model))
        log, when = self._trainer.logparser, dict(self._events)
        ends = [moment for event, moment in self._events if event == "iteration"]
        # l2sgd announces an epoch before it runs, and lbfgs an iteration afterwards.
        start = when["prepared" if algorithm == "l2sgd" else "featgen_end"]
        return {
            "weights": log.featgen_num_features,
            "epochs": len(ends),
            "objective": log.iterations[-1]["loss"],
            "epoch_seconds": [end - begin for begin, end in pairwise([start, *ends])],
            "fitting_seconds": ends[-1] - when["featgen_end"],
            "work_seconds": self._loading_seconds + ends[-1] - when["start"],
        }


def f1(model: Path, examples: Iterable[Example]) -> float:
    import pycrfsuite
    from seqeval.metrics import f1_score

    with pycrfsuite.Tagger().open(str(model)) as tagger:
        pairs = [(labels, tagger.tag(attributes)) for attributes, labels in examples]
    gold, found = map(list, zip(*pairs, strict=True))
    return float(f1_score(gold, found))


if __name__ == "__main__":
    print(json.dumps(Trainer(read_examples(Path(sys.argv[1]))).fit(Path(sys.argv[2]), "lbfgs")))
