"""Test F1 against training time, for each optimizer of ours and of CRFsuite's.

Each point is a whole run with a limit on its epochs. That is the only way to a model of CRFsuite's,
and our default rates fall over the length of a run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from reproduction import tables
from reproduction.bench import PEER_EPOCHS, Bench, Figures
from reproduction.recipes import LIKE_CRFSUITE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CORPORA = ("conll2000",)
EPOCHS = (1, 2, 4, 8, PEER_EPOCHS)
ITERATIONS = (10, 20, 40, None)  # None is until it converges
OURS = {"sgd": (*EPOCHS, 30), "smd": (*EPOCHS, 30), "lbfgs": ITERATIONS}
THEIRS = {"l2sgd": EPOCHS, "lbfgs": ITERATIONS}


def run(bench: Bench) -> Figures:
    curves = {}
    for optimizer, limits in OURS.items():
        name, options = f"crf-torch {optimizer}", LIKE_CRFSUITE | {"optimizer": optimizer}
        curves[name] = [bench.attempt(name, bench.fit, options | {"epochs": n}) for n in limits]
    for algorithm, limits in THEIRS.items():
        curves[f"CRFsuite {algorithm}"] = [bench.peer(algorithm, limit) for limit in limits]
    return curves


def show(figures: Figures) -> None:
    print("CoNLL-2000 with observed state weights, l2 = 1, and otherwise default settings.")
    print("Fitting leaves out reading, features and scoring. l2sgd's holds its calibration.\n")
    tables.print_runs(
        [point for curve in figures.values() for point in curve],
        [tables.EPOCHS, tables.seconds("fitting", "fitting_seconds"), tables.F1],
    )


def draw(figures: Figures) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    whole, top = figure.subplots(1, 2, sharex=True)
    best = 0.0
    for name, curve in figures.items():
        seconds = [point["fitting_seconds"] for point in curve if "error" not in point]
        scores = [100 * point["f1"] for point in curve if "error" not in point]
        best = max([best, *scores])
        for axes in (whole, top):
            axes.plot(seconds, scores, "s--" if name.startswith("CRFsuite") else "o-", label=name)
    for axes in (whole, top):
        axes.set(xscale="log", xlabel="fitting time (s)", ylabel="test F1")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    whole.set(title="CoNLL-2000: each point is a whole run")
    top.set(title="The top of the same plot", ylim=(best - 1.5, best + 0.1))
    figure.legend(*whole.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure
