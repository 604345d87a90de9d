"""The published CoNLL-2000 recipe, with SGD and SMD."""

from __future__ import annotations

from measure import format_ratio

from reproduction import tables
from reproduction.bench import Bench, Figures
from reproduction.recipes import PUBLISHED_SGD, PUBLISHED_SMD

CORPORA = ("conll2000",)


def run(bench: Bench) -> Figures:
    edges = {"template": "conll2000-edges"}
    return {
        "peer": bench.peer(),
        "sgd": bench.attempt("SGD", bench.fit, edges | PUBLISHED_SGD),
        "smd": bench.attempt("SMD", bench.fit, edges | PUBLISHED_SMD),
    }


def show(figures: Figures) -> None:
    sgd, smd, peer = figures["sgd"], figures["smd"], figures["peer"]
    print("CoNLL-2000 by the published recipe. CRFsuite has only the state weights to train.\n")
    cost = (
        "in SGD epochs",
        lambda run: format_ratio(tables.median_epoch(run) / tables.median_epoch(sgd)),
    )
    tables.print_runs(
        [sgd, smd, peer],
        [tables.WEIGHTS, tables.EPOCHS, tables.F1, tables.EPOCH, tables.epoch_speed(peer), cost],
    )
