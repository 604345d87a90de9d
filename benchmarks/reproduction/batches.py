"""Epoch time, tagging time and F1 against the batch size. CRFsuite takes one sequence at a time."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import crfsuite_peer
from measure import Call, format_ratio, format_seconds, median_seconds

from crf_torch import Tagger
from reproduction import tables
from reproduction.bench import PEER_EPOCHS, Bench, Figures
from reproduction.recipes import LIKE_CRFSUITE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CORPORA = ("conll2000",)
SIZES = [2**power for power in range(11)]
OPTIONS = LIKE_CRFSUITE | {"epochs": PEER_EPOCHS}


def run(bench: Bench) -> Figures:
    peer = bench.peer()
    runs = [bench.attempt(str(n), bench.fit, OPTIONS | {"batch_size": n}) for n in SIZES]
    times = _tagging_seconds(bench)
    return {
        "ours": [each | {"tagging_seconds": times[each["name"]]} for each in runs],
        "peer": peer | {"tagging_seconds": times["peer"], "ready_seconds": times["ready"]},
    }


def _tagging_seconds(bench: Bench) -> dict[str, float]:
    """For the whole test set, from lists of strings to lists of labels."""
    import pycrfsuite

    sentences = crfsuite_peer.read_sentences(bench.file("test"))
    tokens = [[tuple(token[:-1]) for token in sentence] for sentence in sentences]
    ready = list(map(crfsuite_peer.features, sentences))
    tagger = Tagger(**OPTIONS, device=bench.device).fit(bench.file("train"))

    def tag(size: int) -> None:
        for first in range(0, len(tokens), size):
            tagger.tag(tokens[first : first + size])

    peer = pycrfsuite.Tagger()
    with peer.open(str(bench.peer_model())):
        calls: dict[str, Call] = {str(size): partial(tag, size) for size in SIZES}
        calls["peer"] = lambda: [peer.tag(crfsuite_peer.features(each)) for each in sentences]
        calls["ready"] = lambda: list(map(peer.tag, ready))
        return median_seconds(calls, bench.device, rounds=3, budget=2, warm_up=False)


def show(figures: Figures) -> None:
    peer = figures["peer"]
    print("CoNLL-2000 with observed state weights and l2 = 1, by SGD at its default rate.")
    print("Tagging is of the whole test set, features included, in calls of the batch size.\n")
    columns = [
        tables.EPOCHS,
        tables.F1,
        tables.EPOCH,
        tables.epoch_speed(peer),
        tables.seconds("tagging", "tagging_seconds"),
        ("speed", lambda run: format_ratio(peer["tagging_seconds"] / run["tagging_seconds"])),
    ]
    tables.print_runs([*figures["ours"], peer], columns, "batch size")
    ready = format_seconds(peer["ready_seconds"])
    print(f"\nWith its features made beforehand, CRFsuite tags in {ready}.")


def draw(figures: Figures) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    epoch, tagging, quality = figure.subplots(1, 3, sharex=True)
    runs, peer = [each for each in figures["ours"] if "error" not in each], figures["peer"]
    sizes = [each["options"]["batch_size"] for each in runs]
    panels = [
        (epoch, "median epoch (ms)", lambda run: 1000 * tables.median_epoch(run)),
        (tagging, "tagging the test set (ms)", lambda run: 1000 * run["tagging_seconds"]),
        (quality, "test F1", lambda run: 100 * run["f1"]),
    ]
    for axes, title, value in panels:
        axes.plot(sizes, list(map(value, runs)), "o-", label="crf-torch")
        axes.axhline(value(peer), color="C3", linestyle="--", label="CRFsuite")
        axes.set(xscale="log", xlabel="batch size (sequences)", title=f"CoNLL-2000: {title}")
        axes.set_xticks(SIZES[::2], [f"{size:,}" for size in SIZES[::2]])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    label = "CRFsuite, features made beforehand"
    tagging.axhline(1000 * peer["ready_seconds"], color="C3", linestyle=":", label=label)
    for axes in (epoch, tagging):
        axes.set_ylim(bottom=0)
    figure.legend(*tagging.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
