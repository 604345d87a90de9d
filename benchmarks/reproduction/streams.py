"""One pass over a generated stream, on the CPU."""

from __future__ import annotations

import stream

from reproduction.bench import Bench, Figures

CORPORA = ()


def run(bench: Bench) -> Figures:
    if bench.sample:
        return stream.measure_streams(bench.sample, rounds=1)
    return stream.measure_streams(stream.SEQUENCES, rounds=3)


def show(figures: Figures) -> None:
    stream.print_streams(figures)
