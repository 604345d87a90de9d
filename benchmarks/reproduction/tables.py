"""Tables with a row for each run."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from measure import format_bytes, format_ratio, format_seconds, percent, print_table

from reproduction.bench import Figures

Column = tuple[str, Callable[[Figures], str]]

WEIGHTS: Column = ("weights", lambda run: f"{run['weights']:,}")
EPOCHS: Column = ("epochs", lambda run: str(run["epochs"]))
EPOCH: Column = ("median epoch", lambda run: format_seconds(median_epoch(run)))
F1: Column = ("test F1", lambda run: percent(run["f1"]))
MEMORY: Column = ("peak memory", lambda run: format_bytes(run["peak_bytes"]))


def median_epoch(run: Figures) -> float:
    return statistics.median(run["epoch_seconds"])


def seconds(title: str, key: str) -> Column:
    return title, lambda run: format_seconds(run[key])


def epoch_speed(peer: Figures) -> Column:
    return "speed", lambda run: format_ratio(median_epoch(peer) / median_epoch(run))


def print_runs(runs: Sequence[Figures], columns: Sequence[Column], title: str = "") -> None:
    rows = [[run["name"], *(_cell(run, text) for _, text in columns)] for run in runs]
    print_table([title, *(name for name, _ in columns)], rows)


def _cell(run: Figures, text: Callable[[Figures], str]) -> str:
    if "error" in run:
        return "diverged" if run["diverged"] else "failed"
    try:
        return text(run)
    except KeyError:  # not measured for this run
        return "-"
