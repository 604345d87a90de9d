"""How far each weight moves: the schedule over steps, and each weight's share of the rate.

A mini-batch's gradient is a sum, so a rate that suits a rare attribute makes a frequent one
overshoot. The curvature along a row grows with its hits, the expected sum of its squared values in
a step, and a step overshoots when rate * curvature is large. So damping gives each row

    share = 1 / (max(1, mean squared value) + lr * hits / _KNEE).

The shares are fixed for a run and scale the penalty as they do the gradient. They are a
preconditioner: they change the path to the minimum, and not the minimum.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from crf_torch.data.batch import SparseBatch

DEFAULT_LR = 0.2
STREAM_EPOCH = 10_000  # the sequences that count as an epoch in a stream's schedule

# The factor on lr, after `elapsed` epochs of `total`.
SCHEDULES = {
    "linear": lambda elapsed, total: 1 - elapsed / total,
    "constant": lambda elapsed, total: torch.ones_like(elapsed),
    "inverse": lambda elapsed, total: 1 / (1 + elapsed),
}

_KNEE = 8 * DEFAULT_LR  # at the default rate, 8 hits in a step halve a weight's rate
_HIGHEST_DAMPED_LR = 2.0  # beyond it shares stay as they are, rather than underflow
_LARGEST_DECAY = 2.0  # in one step at the first rate
_SLICE_ENTRIES = 2**20


def shares(hits: Tensor, lr: float, mean_square: Tensor | float = 1.0) -> Tensor:
    return 1 / (mean_square + hits * (min(lr, _HIGHEST_DAMPED_LR) / _KNEE))


def token_weights(batch: SparseBatch, sequence_weights: Tensor | None) -> Tensor | None:
    """The weight of each token's sequence, in float64 on the CPU."""
    if sequence_weights is None:
        return None
    return sequence_weights.cpu().double().repeat_interleave(batch.sequence_offsets.cpu().diff())


def row_totals(batch: SparseBatch, rows: int, of_tokens: Tensor | None = None) -> Tensor:
    """Each attribute's count, and its sum of squared values: [2, rows], in float64.

    A token's weight multiplies its squares, as it does the curvature, and not its counts.
    """
    # NumPy wakes no threads for a stream's chunk, but widens the ids, so it gets slices.
    attributes, totals = batch.attributes.numpy(), np.zeros((2, rows))
    for first in range(0, len(attributes), _SLICE_ENTRIES):
        entries = slice(first, first + _SLICE_ENTRIES)
        counts = squares = np.bincount(attributes[entries], minlength=rows)
        terms = None
        if batch.values is not None:
            terms = batch.values[entries].detach().double().numpy() ** 2
        if of_tokens is not None:
            sizes = np.diff(batch.token_offsets.numpy().clip(entries.start, entries.stop))
            terms = of_tokens.numpy().repeat(sizes) * (1 if terms is None else terms)
        if terms is not None:
            squares = np.bincount(attributes[entries], terms, minlength=rows)
        totals[0] += counts
        totals[1] += squares
    return torch.from_numpy(totals)


def pair_totals(label_counts: Tensor) -> Tensor:
    """[K, K]. A pair is hit at most as often as the rarer of its labels."""
    return torch.minimum(label_counts[:, None], label_counts)


def label_totals(labels: Tensor, num_labels: int, of_tokens: Tensor | None = None) -> Tensor:
    """[K]: how often each label is known."""
    known = labels >= 0
    weights = None if of_tokens is None else of_tokens[known]
    return labels[known].bincount(weights, minlength=num_labels).double()


def shares_of_totals(totals: Tensor, steps: float, lr: float) -> Tensor:
    """[rows], from `row_totals` over this many steps."""
    counts, squares = totals
    return shares(squares / steps, lr, (squares / counts.clamp(min=1)).clamp(min=1))


def rates_at(schedule: str, lr: float, elapsed: Tensor, total: float = 1) -> Tensor:
    """The rate after each of `elapsed` epochs, in a run of `total`."""
    return lr * SCHEDULES[schedule](elapsed, total)


def epoch_schedule(
    schedule: str, epoch: int, epochs: int, steps: int, lr: float, l2: float
) -> Tensor:
    """The rate and the decay of each step of an epoch, counted from 0: [steps, 2].

    The penalty is one more term of the objective's sum, so it takes one step an epoch, in the
    middle. Every other step then touches only its own rows. A strong penalty takes several, since
    the steps after its last one would otherwise leave the weights too large.
    """
    elapsed = epoch + torch.arange(steps, dtype=torch.float64, device="cpu") / steps
    rates = rates_at(schedule, lr, elapsed, epochs)
    decays = torch.zeros_like(rates)
    parts = max(1, math.ceil(min(steps, 2 * l2 * lr / _LARGEST_DECAY)))
    middles = ((2 * torch.arange(parts, device="cpu") + 1) * steps - 1) // (2 * parts)
    decays[middles] = 2 * l2 / parts * rates[middles]
    return torch.stack([rates, decays], dim=1)
