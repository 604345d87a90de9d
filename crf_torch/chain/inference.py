"""Chain inference on whichever backend serves the inputs' device."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from crf_torch import _native
from crf_torch.chain import autograd, derivatives, modes, onnx, reference
from crf_torch.chain.call import EMISSION_GRADIENT, VALUES_ONLY, Call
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
    return _evaluate(checked(chain), None, 1.0, False)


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
    value = _evaluate(chain, tags, factor, reduction != "none")
    if reduction == "token_mean":
        return value / live_positions(chain, tags).sum().clamp(min=1)
    return value


@_outside_compiled_graphs
def marginals(chain: Chain) -> Tensor:
    chain = checked(chain)
    operators = _operators(chain)
    if operators is None:
        return reference.marginals(chain)
    call, inputs = Call(operators, chain.time_major, wanted=EMISSION_GRADIENT), (*chain[:6], None)
    if modes.is_plain() and not _records_gradients(chain):
        return call.plain(inputs, None)[1]
    return cast(Tensor, derivatives.gradients(call, inputs, None)[0])


@_outside_compiled_graphs
def viterbi(chain: Chain) -> Paths:
    chain = checked(chain)
    if onnx.is_exporting():
        return onnx.viterbi(chain)
    operators = _operators(chain)
    if operators is None:
        return reference.viterbi(chain)
    if not modes.is_plain():  # given its tags, a score is a sum that PyTorch can differentiate
        tags = best_tags(chain)
        return Paths(tags, reference.path_score(chain, tags))
    if _records_gradients(chain):
        return Paths(*autograd.Viterbi.apply(operators, chain, *chain.scores))
    return Paths(*operators.viterbi.default(*chain))


@_outside_compiled_graphs
def best_tags(chain: Chain) -> Tensor:
    """The tags of `viterbi`, with nothing recorded for autograd."""
    chain = checked(chain)
    operators = _operators(chain)
    if operators is not None and modes.is_plain():
        return operators.viterbi.default(*chain)[0]
    tensors = [None if each is None else each.detach() for each in chain[:6]]
    if operators is None or modes.beyond_kernels(tensors):
        return reference.viterbi(Chain._make((*tensors, chain.time_major))).tags
    return autograd.BestTags.apply(operators, chain.time_major, *tensors)


def _evaluate(chain: Chain, tags: Tensor | None, factor: float, reduce: bool) -> Tensor:
    """factor * (log-likelihood with tags, log Z without), for each sequence or summed."""
    operators = _operators(chain)
    call = Call(operators, chain.time_major, factor, reduce)
    if operators is None:
        return call.reference_values((*chain[:6], tags))
    if not modes.is_plain():
        return derivatives.values(call, (*chain[:6], tags))
    if _records_gradients(chain):
        return autograd.Value.apply(call, chain, tags, *chain.scores)
    return operators.forward_backward.default(*chain, tags, None, factor, reduce, VALUES_ONLY)[0]


def _operators(chain: Chain) -> Any:
    """The native operators, or None where the reference must serve.

    A traced operator would hide its gradient from torch.jit, so a trace records the reference.
    """
    if torch._C._is_tracing():
        return None
    return _native.operators("chain", chain.emissions.device)


def _records_gradients(chain: Chain) -> bool:
    if torch.is_grad_enabled():
        for scores in chain.scores:
            if scores is not None and scores.requires_grad:
                return True
    return False
