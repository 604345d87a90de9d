"""Linear-chain inference on tensors of scores, without a module.

All functions take:

- ``emissions``: ``[B, T, K]``, the score of each of K labels at each position.
- ``transitions``: ``[K, K]`` indexed ``[from, to]``, or ``[B, T - 1, K, K]``, where a live
  position ``t`` is entered through ``transitions[:, t - 1]``.
- ``start``, ``end``: ``[K]``, added at the first and the last live position.
- ``mask``: ``[B, T]``. A position where it is 0 is as if deleted.

A score of -inf bars a label or a transition.
"""

from __future__ import annotations

from torch import Tensor

from crf_torch.chain import inference
from crf_torch.chain.inputs import Chain, Paths

__all__ = ["log_likelihood", "log_partition", "marginals", "viterbi"]


def log_partition(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """``[B]``: the logarithm of the summed exponentiated scores of all paths."""
    return inference.log_partition(Chain(emissions, transitions, start, end, mask))


def log_likelihood(
    emissions: Tensor,
    tags: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """``[B]``: the log-probability of ``tags``, ``[B, T]``. A tag of -100 masks its position."""
    return inference.log_likelihood(Chain(emissions, transitions, start, end, mask), tags)


def marginals(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """``[B, T, K]``: each label's probability at each position, and 0 where masked."""
    return inference.marginals(Chain(emissions, transitions, start, end, mask))


def viterbi(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
) -> Paths:
    """The best paths: ``tags``, ``[B, T]`` with -100 where masked, and ``scores``, ``[B]``."""
    return inference.viterbi(Chain(emissions, transitions, start, end, mask))
