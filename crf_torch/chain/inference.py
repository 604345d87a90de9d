"""Chain inference on whichever backend serves the inputs' device."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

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

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _outside_compiled_graphs(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """torch.compiler.disable, without importing Dynamo until something is being compiled."""

    @wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


@_outside_compiled_graphs
def log_partition(chain: Chain) -> Tensor:
    return _evaluate(checked(chain), Objective(None, 1.0, False))


@_outside_compiled_graphs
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


@_outside_compiled_graphs
def marginals(chain: Chain) -> Tensor:
    chain = checked(chain)
    operators = _operators(chain)
    if operators is None:
        return reference.marginals(chain)
    if _records_gradients(chain):
        return autograd.Marginals.apply(operators, chain, *chain.scores)
    return autograd.native_marginals(operators, chain)


@_outside_compiled_graphs
def viterbi(chain: Chain) -> Paths:
    chain = checked(chain)
    operators = _operators(chain)
    if operators is None:
        return reference.viterbi(chain)
    if _records_gradients(chain):
        return Paths(*autograd.Viterbi.apply(operators, chain, *chain.scores))
    return Paths(*operators.viterbi.default(*chain))


@_outside_compiled_graphs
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
