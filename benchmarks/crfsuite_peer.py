"""python-crfsuite on the features of the conll2000 preset, as its users would write it.

    python benchmarks/crfsuite_peer.py TRAIN_FILE MODEL

trains with python-crfsuite's defaults. Nothing here imports torch or crf_torch.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

Sentence = list[list[str]]  # a word, a part of speech and a label for each token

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


def train(path: Path, model: Path, algorithm: str = "lbfgs", **parameters: Any) -> list[float]:
    """Returns the seconds of each iteration, by CRFsuite's own clock."""
    import pycrfsuite

    trainer = pycrfsuite.Trainer(algorithm, parameters, verbose=False)
    for sentence in read_sentences(path):
        trainer.append(features(sentence), [token[-1] for token in sentence])
    trainer.train(str(model))
    return [iteration["time"] for iteration in trainer.logparser.iterations]


if __name__ == "__main__":
    train(Path(sys.argv[1]), Path(sys.argv[2]))
