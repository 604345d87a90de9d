"""One pass over a generated stream of system calls, against python-crfsuite.

    python benchmarks/stream.py

We read the stream from a pipe. python-crfsuite loads the same file, and runs one epoch of l2sgd.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any

import numpy as np
from measure import describe_machine, format_ratio, format_seconds, print_table

from crf_torch import Tagger

SEQUENCES, EVENTS, LONGEST = 72_530, 605_241, 1_420
LABELS = ("normal", "suspect", "attack")
CALLS, TARGETS = 120, 20_000
_TIMES = ("seconds", "process_seconds")

# The peer's whole program. It prints the seconds that loading and the epoch took.
CRFSUITE = """
import sys, time, pycrfsuite
began = time.perf_counter()
parameters = {"max_iterations": 1}
trainer = pycrfsuite.Trainer("l2sgd", parameters, verbose=False)
with open(sys.argv[1], encoding="utf-8") as file:
    for block in file.read().strip().split("\\n\\n"):
        rows = [line.split() for line in block.split("\\n")]
        trainer.append([row[1:] for row in rows], [row[0] for row in rows])
loading = time.perf_counter() - began
trainer.train(sys.argv[2])
log = trainer.logparser
print(loading + log.featgen_seconds + log.iterations[0]["time"])
"""


def generate(path: Path, seed: int, sequences: int = SEQUENCES) -> None:
    """Writes a stream in the attributes format: a label, a call and its target on each line.

    The labels are a Markov chain, and each has its own odds for calls and for targets. That process
    is the same for every seed.
    """
    process, random = np.random.default_rng(0), np.random.default_rng(seed)
    events = round(EVENTS * sequences / SEQUENCES)
    longest = min(LONGEST, events // 10)
    odds = np.minimum(random.lognormal(0, 1.2, sequences - 1), longest / 8)
    lengths = 1 + random.multinomial(events - longest - (sequences - 1), odds / odds.sum())
    lengths = random.permutation(np.append(lengths, longest))
    ends = np.cumsum(lengths)

    redrawn = random.random(events) < 0.15
    redrawn[ends - lengths] = True
    labels = random.choice(len(LABELS), events, p=(0.6, 0.25, 0.15))
    labels = labels[np.maximum.accumulate(np.arange(events) * redrawn)]
    calls, targets = cells = np.empty((2, events), np.int64)
    for column, size in zip(cells, (CALLS, TARGETS), strict=True):
        for label in range(len(LABELS)):
            odds = process.lognormal(0, 1.2, size) / np.arange(1, size + 1)
            chosen = labels == label
            column[chosen] = random.choice(size, chosen.sum(), p=odds / odds.sum())

    rows = zip(labels.tolist(), calls.tolist(), targets.tolist(), strict=True)
    lines = [f"{LABELS[label]} call={call} target={target}\n" for label, call, target in rows]
    for end in ends.tolist():
        lines[end - 1] += "\n"
    path.write_text("".join(lines), encoding="utf-8")


def train_ours(data: Path, model: Path) -> float:
    """The seconds of reading, features and fitting."""
    command = [sys.executable, "-m", "crf_torch", "train", "-", "--format", "attributes"]
    with subprocess.Popen(["cat", str(data)], stdout=subprocess.PIPE) as producer:
        output = _output_of([*command, "-o", str(model), "--json"], stdin=producer.stdout)
    return json.loads(output)["seconds"]


def train_crfsuite(data: Path, model: Path) -> float:
    """The seconds of loading, features and the epoch, without the calibration of its rate."""
    return float(_output_of([sys.executable, "-c", CRFSUITE, str(data), str(model)]))


def our_accuracy(model: Path, data: Path) -> float:
    return Tagger.load(model).evaluate(data).accuracy


def crfsuite_accuracy(model: Path, data: Path) -> float:
    import pycrfsuite

    tagger, hits = pycrfsuite.Tagger(), []
    with tagger.open(str(model)):
        for block in data.read_text(encoding="utf-8").strip().split("\n\n"):
            rows = [line.split() for line in block.split("\n")]
            found = tagger.tag([row[1:] for row in rows])
            hits += [label == row[0] for label, row in zip(found, rows, strict=True)]
    return statistics.fmean(hits)


def measure_streams(sequences: int = SEQUENCES, rounds: int = 5) -> dict[str, Any]:
    """The medians of `rounds` runs of each trainer, taken in turns, as JSON can hold them."""
    trainers = {
        "crf-torch": (train_ours, our_accuracy),
        "python-crfsuite": (train_crfsuite, crfsuite_accuracy),
    }
    results: dict[str, Any] = {"sequences": sequences, "trainers": {}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training, fresh = folder / "training.txt", folder / "fresh.txt"
        generate(training, 1, sequences)
        generate(fresh, 2, sequences)
        train_ours(training, folder / "crf-torch")  # compiles the kernels, if they are new
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in trainers}
        for _ in range(rounds):
            for name, (train, _) in trainers.items():
                began = time.perf_counter()
                samples[name].append((train(training, folder / name), time.perf_counter() - began))
        for name, (_, score) in trainers.items():
            figures = dict(zip(_TIMES, np.median(samples[name], axis=0).tolist(), strict=True))
            results["trainers"][name] = figures | {"accuracy": score(folder / name, fresh)}
    return results


def print_streams(results: dict[str, Any]) -> None:
    trainers = results["trainers"]
    rows = [
        [name, *(format_seconds(row[key]) for key in _TIMES), f"{100 * row['accuracy']:.2f} %"]
        for name, row in trainers.items()
    ]
    ratios = [trainers["python-crfsuite"][key] / trainers["crf-torch"][key] for key in _TIMES]
    print(f"One pass over {results['sequences']:,} generated sequences of system calls\n")
    print_table(
        ["", "reading, features and fitting", "whole process", "accuracy on fresh data"],
        [*rows, ["speed-up", *map(format_ratio, ratios), ""]],
    )
    print("\nOur whole process imports PyTorch, and python-crfsuite's calibrates its rate.")


def _output_of(command: list[str], stdin: IO[bytes] | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=stdin)
    if done.returncode:
        raise RuntimeError(f"a trainer failed:\n{done.stderr}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--sequences", type=int, default=SEQUENCES, help="at least 100")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.sequences < 100 or arguments.rounds < 1:
        parser.error("give at least 100 sequences and 1 round")
    print(describe_machine(), end="\n\n")
    print_streams(measure_streams(arguments.sequences, arguments.rounds))


if __name__ == "__main__":
    main()
