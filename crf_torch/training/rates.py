"""How far each weight moves: the schedule over steps, and each weight's share of the rate.

A mini-batch's gradient is a sum, so a rate that suits a rare attribute makes a frequent one
overshoot. The curvature along a row grows with the sum of its squared values in a step, so

    share = 1 / (max(1, mean squared value) + expected sum of squared values in a step / _KNEE).

The shares are fixed for a run and scale the penalty as they do the gradient. They are a
preconditioner: they change the path to the minimum, and not the minimum.
"""

from __future__ import annotations

import torch
from torch import Tensor

from crf_torch.chain.inputs import IGNORED_TAG
from crf_torch.data.batch import SparseBatch

_KNEE = 8.0  # hits in a step that halve a weight's rate
_SLICE_ENTRIES = 2**20


def row_shares(batch: SparseBatch, rows: int, steps: int) -> Tensor:
    """[rows], in float64."""
    counts = batch.attributes.bincount(minlength=rows).double()
    squares = counts
    if batch.values is not None:
        squares = torch.zeros_like(counts)
        slices = (batch.attributes.split(_SLICE_ENTRIES), batch.values.split(_SLICE_ENTRIES))
        for attributes, values in zip(*slices, strict=True):
            squares += attributes.bincount(values.detach().double().square(), minlength=rows)
    return 1 / ((squares / counts.clamp(min=1)).clamp(min=1) + squares / (steps * _KNEE))


def transition_shares(labels: Tensor, num_labels: int, steps: int) -> Tensor:
    """[K, K], in float64. A pair is hit at most as often as the rarer of its labels."""
    counts = labels[labels != IGNORED_TAG].bincount(minlength=num_labels).double()
    return 1 / (1 + torch.minimum(counts[:, None], counts) / (steps * _KNEE))


def schedule(epoch: int, epochs: int, steps: int, lr: float, l2: float) -> Tensor:
    """The rate and the decay of each step of an epoch, counted from 0: [steps, 2].

    The penalty is one more term of the objective's sum, so it takes one step an epoch, in the
    middle. Every other step then touches only its own rows.
    """
    done = torch.arange(epoch * steps, (epoch + 1) * steps, dtype=torch.float64, device="cpu")
    rates = lr * (1 - done / (epochs * steps))
    decays = torch.zeros_like(rates)
    middle = (steps - 1) // 2
    decays[middle] = 2 * l2 * rates[middle]
    return torch.stack([rates, decays], dim=1)
