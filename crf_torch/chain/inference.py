"""Chain inference on whichever backend serves the inputs' device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from crf_torch import _native
from crf_torch.chain import autograd, reference
from crf_torch.chain.autograd import Objective
from crf_torch.chain.inputs import (
    Chain,
    Paths,
    check_tag_range,
    checked,
    checked_tags,
    live_positions,
)

_REDUCTIONS = ("none", "sum", "mean", "token_mean")


def log_partition(chain: Chain) -> Tensor:
    return _evaluate(checked(chain), Objective(None, 1.0, False))


def log_likelihood(
    chain: Chain,
    tags: Tensor,
    reduction: str = "none",
    *,
    negate: bool = False,
    validate: bool = False,
) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"invalid reduction: {reduction!r}; use one of {', '.join(_REDUCTIONS)}")
    chain = checked(chain)
    tags = checked_tags(chain, tags)
    if validate:
        check_tag_range(chain, tags)
    factor = -1.0 if negate else 1.0
    if reduction == "mean":
        factor /= max(chain.sequences, 1)
    value = _evaluate(chain, Objective(tags, factor, reduction != "none"))
    if reduction == "token_mean":
        return value / live_positions(chain, tags).sum().clamp(min=1)
    return value


def marginals(chain: Chain) -> Tensor:
    chain = checked(chain)
    operators = _operators(chain)
    if operators is None:
        return reference.marginals(chain)
    if _records_gradients(chain):
        return autograd.Marginals.apply(operators, chain, *chain.scores)
    return autograd.native_marginals(operators, chain)


def viterbi(chain: Chain) -> Paths:
    chain = checked(chain)
    operators = _operators(chain)
    if operators is None:
        return reference.viterbi(chain)
    if _records_gradients(chain):
        return Paths(*autograd.Viterbi.apply(operators, chain, *chain.scores))
    return Paths(*operators.viterbi.default(*chain))


def best_tags(chain: Chain) -> Tensor:
    """The tags of `viterbi`, with nothing recorded for autograd."""
    chain = checked(chain)
    operators = _operators(chain)
    if operators is None:
        with torch.no_grad():
            return reference.viterbi(chain).tags
    return operators.viterbi.default(*chain)[0]


def _evaluate(chain: Chain, objective: Objective) -> Tensor:
    operators = _operators(chain)
    if operators is None:
        return objective.by_reference(chain)
    if _records_gradients(chain):
        return autograd.Value.apply(operators, objective, chain, *chain.scores)
    tags, factor, reduce = objective
    return operators.forward_backward.default(
        *chain, tags, None, factor, reduce, autograd.VALUES_ONLY
    )[0]


def _operators(chain: Chain) -> Any:
    """The native operators, or None where the reference must serve.

    A traced operator would hide its gradient from torch.jit, so a trace records the reference.
    """
    if autograd.needs_reference() or torch._C._is_tracing():
        return None
    return _native.operators("chain", chain.emissions.device)


def _records_gradients(chain: Chain) -> bool:
    if torch.is_grad_enabled():
        for scores in chain.scores:
            if scores is not None and scores.requires_grad:
                return True
    return False
