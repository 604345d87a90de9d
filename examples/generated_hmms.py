"""The active learning experiment of Scheffer, Decomain and Wrobel (2001), on random HMMs.

active_learning.ipynb says which of these choices are the paper's.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crf_torch import HMM
from crf_torch.active import choose

SIZES = (3, 10, 15)
STRATEGIES = ("random", "margin", "largest-margin")
POOL, TEST, LENGTH = 50, 200, 20  # sequences, and the tokens of each
SYMBOLS = [10, 10, 10]  # of each attribute
CONCENTRATION = 0.5
# After how many labels the model is fitted and scored. The last is the whole pool.
COUNTS = [*range(0, 100, 10), *range(100, 300, 20), *range(300, 600, 50), *range(600, 1001, 100)]
REFIT = {"iterations": 20, "tolerance": 1e-4}


class Sample(NamedTuple):
    symbols: Tensor  # [sequences, LENGTH, attributes]
    labels: Tensor  # [sequences, LENGTH]


class Errors(NamedTuple):
    test: dict[str, np.ndarray]  # for each strategy, [seeds, COUNTS]
    pool: dict[str, np.ndarray]
    floor: float  # the generating models' own mean error on the test samples


def random_hmm(states: int, seed: int) -> HMM:
    """A third of the states share the background's label, 0. Each other has a label of its own."""
    background = round(states / 3)
    random = np.random.default_rng([states, seed])
    start, transitions, *emissions = (
        random.dirichlet([CONCENTRATION] * width, rows)
        for rows, width in [(None, states), (states, states), *((states, n) for n in SYMBOLS)]
    )
    labels = [0] * background + list(range(1, states - background + 1))
    return HMM.from_probabilities(start, transitions, *emissions, state_labels=labels)


def draw(truth: HMM, sequences: int, generator: torch.Generator) -> Sample:
    symbols, states = truth.sample(sequences, LENGTH, generator=generator)
    return Sample(symbols, truth.state_labels[states])


def error(marginals: Tensor, sample: Sample) -> float:
    return (marginals.argmax(1) != sample.labels.flatten()).double().mean().item()


def untrained_like(model: HMM, generator: torch.Generator) -> HMM:
    return HMM(model.num_states, SYMBOLS, state_labels=model.state_labels, generator=generator)


def learn(
    model: HMM, pool: Sample, test: Sample, strategy: str, restart: bool, generator: torch.Generator
) -> list[tuple[float, float]]:
    """Asks and refits. Gives the errors on the test sample and on the pool, at each of COUNTS."""
    known = torch.full_like(pool.labels, -1)
    marginals, errors = model.marginals(pool.symbols), []
    for n in np.diff(COUNTS, prepend=0).tolist():
        if n:
            asked = choose(marginals, known.view(-1) < 0, n, strategy=strategy, generator=generator)
            known.view(-1)[asked] = pool.labels.flatten()[asked]
            starts = [model, untrained_like(model, generator)] if restart else [model]
            fits = [start.fit(pool.symbols, known, **REFIT) for start in starts]
            model = max(fits, key=lambda fit: fit.history[-1])
            marginals = model.marginals(pool.symbols, known)
        errors.append((error(model.marginals(test.symbols), test), error(marginals, pool)))
    return errors


def experiment(states: int, seeds: int, restart: bool = False) -> Errors:
    """Within a seed, the strategies share the generating HMM, the samples and the first model.

    With `restart`, each refit also tries a new random start, and keeps the better objective.
    """
    runs: dict[str, list] = {strategy: [] for strategy in STRATEGIES}
    floors = []
    for seed in range(seeds):
        truth, generator = random_hmm(states, seed), torch.Generator().manual_seed(seed)
        pool, test = draw(truth, POOL, generator), draw(truth, TEST, generator)
        floors.append(error(truth.marginals(test.symbols), test))
        first = untrained_like(truth, generator).fit(pool.symbols, tolerance=REFIT["tolerance"])
        for strategy in STRATEGIES:
            runs[strategy].append(learn(deepcopy(first), pool, test, strategy, restart, generator))
    on_test, on_pool = ({name: np.array(runs[name])[..., k] for name in runs} for k in (0, 1))
    return Errors(on_test, on_pool, float(np.mean(floors)))
