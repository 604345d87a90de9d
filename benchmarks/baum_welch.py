"""Times Baum-Welch against hmmlearn's, on the part-of-speech column of CoNLL-2000.

    python benchmarks/baum_welch.py DATA
    python benchmarks/baum_welch.py DATA --device cuda

DATA holds conll2000/train.txt. Both libraries start from the same probabilities and run a whole
`fit` without smoothing, so an iteration's time has its share of checking and packing the input.
hmmlearn uses its quicker implementation, "scaling", which runs on one thread of the CPU. The run
stops with an error if any iteration's log-likelihood differs from hmmlearn's.
"""

from __future__ import annotations

import importlib.util
import math
from functools import partial
from pathlib import Path

import click
import measure
import numpy as np
import torch
from numpy.typing import NDArray

from crf_torch import HMM

Sequences = list[NDArray[np.int64]]
Probabilities = tuple[NDArray[np.float64], ...]  # start, transitions, emissions

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}


def read_tags(path: Path) -> tuple[Sequences, int]:
    """The second column as numbers, and how many it uses."""
    numbers: dict[str, int] = {}
    sequences = []
    for block in path.read_text(encoding="utf-8").strip().split("\n\n"):
        tags = [line.split()[1] for line in block.splitlines()]
        sequences.append(np.array([numbers.setdefault(tag, len(numbers)) for tag in tags]))
    return sequences, len(numbers)


def random_start(states: int, symbols: int) -> Probabilities:
    draw = np.random.default_rng(0).dirichlet
    return draw(np.ones(states)), draw(np.ones(states), states), draw(np.ones(symbols), states)


def our_fit(
    start: Probabilities,
    sequences: Sequences,
    iterations: int,
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
) -> list[float]:
    torch.set_num_threads(threads)
    model = HMM.from_probabilities(*start).to(device, dtype)
    return model.fit(sequences, smoothing=0, iterations=iterations, tolerance=0).history


def their_fit(start: Probabilities, sequences: Sequences, iterations: int) -> list[float]:
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(
        len(start[0]), n_iter=iterations, tol=-math.inf, init_params="", implementation="scaling"
    )
    model.startprob_, model.transmat_, model.emissionprob_ = (table.copy() for table in start)
    model.fit(np.concatenate(sequences)[:, None], [len(each) for each in sequences])
    return list(model.monitor_.history)


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--states", type=click.IntRange(1), default=16, show_default=True)
@click.option("--iterations", type=click.IntRange(1), default=20, show_default=True)
def main(data: Path, device: str, states: int, iterations: int) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("--device cuda needs a GPU, and PyTorch finds none")
    if not importlib.util.find_spec("hmmlearn"):
        raise click.UsageError("this needs hmmlearn, which the benchmark extra installs")
    if not (path := data / "conll2000" / "train.txt").is_file():
        raise click.UsageError(f"there is no {path}")
    target, threads = torch.device(device), torch.get_num_threads()
    sequences, symbols = read_tags(path)
    click.echo(
        f"{measure.describe_machine(target)}\n{len(sequences):,} sequences, "
        f"{sum(map(len, sequences)):,} tokens, {symbols} symbols, {states} states, "
        f"{iterations} iterations\n"
    )

    problem = random_start(states, symbols), sequences, iterations
    peer = "hmmlearn, float64"
    calls = {peer: partial(their_fit, *problem)}
    histories = {peer: calls[peer]()}
    for dtype, tolerance in TOLERANCES.items():
        for count in sorted({1, threads}, reverse=True) if device == "cpu" else [threads]:
            where = f"{count} thread{'s' * (count > 1)}" if device == "cpu" else device
            name = f"crf_torch, {str(dtype).removeprefix('torch.')}, {where}"
            calls[name] = partial(our_fit, *problem, target, dtype, count)
            histories[name] = calls[name]()
            if not np.allclose(histories[name], histories[peer], rtol=tolerance, atol=0):
                raise click.ClickException(f"{name}: the log-likelihoods aren't hmmlearn's")

    seconds = measure.median_seconds(calls, target, budget=10, warm_up=False)
    torch.set_num_threads(threads)
    rows = [
        [
            name,
            measure.format_seconds(seconds[name] / iterations),
            measure.format_ratio(seconds[peer] / seconds[name]),
            f"{history[-1]:,.3f}",
        ]
        for name, history in histories.items()
    ]
    measure.print_table(["fit", "an iteration", "speed", "last log-likelihood"], rows)


if __name__ == "__main__":
    main()
