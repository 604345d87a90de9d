"""The native operators as autograd Functions.

The kernels give values and first derivatives. Any derivative beyond those is taken from the
reference, so that none is ever silently zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crf_torch.chain import reference
from crf_torch.chain.inputs import Chain

# What the forward_backward operator is asked for.
VALUES_ONLY, EMISSION_GRADIENT, ALL_GRADIENTS = range(3)

# An upstream gradient is batched under torch.autograd.grad(is_grads_batched=True).
_is_batched = torch._C._functorch.is_legacy_batchedtensor

_Gradients = tuple[Tensor | None, ...]


class Objective(NamedTuple):
    """factor * (log-likelihood with tags, log Z without), for each sequence or summed."""

    tags: Tensor | None
    factor: float
    reduce: bool

    def by_reference(self, chain: Chain) -> Tensor:
        if self.tags is None:
            values = reference.log_partition(chain)
        else:
            values = reference.log_likelihood(chain, self.tags)
        return (values.sum() if self.reduce else values) * self.factor + 0.0  # + 0.0: never -0


class Value(torch.autograd.Function):
    """An Objective. A summed one gets its gradient in the same call, for backward to scale.

    One value a sequence has weights that only backward knows, so there the kernels run again.
    Each Function takes the chain, and then its scores once more, for autograd to see.
    """

    @staticmethod
    def forward(ctx: Any, operators: Any, objective: Objective, chain: Chain, *_: Any) -> Tensor:
        tags, factor, reduce = objective
        ctx.wanted = ALL_GRADIENTS if any(ctx.needs_input_grad[4:]) else EMISSION_GRADIENT
        value, *gradients = operators.forward_backward.default(
            *chain, tags, None, factor, reduce, ctx.wanted if reduce else VALUES_ONLY
        )
        ctx.gradients = gradients if reduce else None
        ctx.settings = operators, factor, reduce, chain.time_major
        ctx.save_for_backward(*chain[:6], tags)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        # Handing the tensors over spares autograd a copy; a second backward computes them anew.
        gradients, ctx.gradients = ctx.gradients, None
        operators, factor, reduce, time_major = ctx.settings
        plain = not (needs_reference() or torch.is_grad_enabled() or _is_batched(upstream))
        if plain and gradients is not None:
            operators.scale_.default(upstream, *gradients)
            return None, None, None, *gradients

        *inputs, tags = ctx.saved_tensors
        chain = Chain._make((*inputs, time_major))
        if plain:
            weights = upstream.expand(chain.sequences)
            _, *gradients = operators.forward_backward.default(
                *chain, tags, weights, factor, False, ctx.wanted
            )
        else:
            gradients = _pull_back(Objective(tags, factor, reduce).by_reference, chain, upstream)
        return None, None, None, *gradients


class Marginals(torch.autograd.Function):
    """The gradient of log Z with respect to the emissions."""

    @staticmethod
    def forward(ctx: Any, operators: Any, chain: Chain, *_: Any) -> Tensor:
        ctx.time_major = chain.time_major
        ctx.save_for_backward(*chain[:6])
        return native_marginals(operators, chain)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> _Gradients:
        chain = Chain._make((*ctx.saved_tensors, ctx.time_major))
        return None, None, *_pull_back(reference.marginals, chain, upstream)


class Viterbi(torch.autograd.Function):
    """The best paths. A score's gradient is the count of each state and edge on its path."""

    @staticmethod
    def forward(ctx: Any, operators: Any, chain: Chain, *_: Any) -> tuple[Tensor, Tensor]:
        tags, scores = operators.viterbi.default(*chain)
        ctx.time_major = chain.time_major
        ctx.save_for_backward(*chain[:6], tags.clone())  # the caller may edit its own
        return tags, scores

    @staticmethod
    def backward(ctx: Any, _: Tensor, upstream: Tensor) -> _Gradients:
        *inputs, tags = ctx.saved_tensors
        chain = Chain._make((*inputs, ctx.time_major))
        return None, None, *_pull_back(lambda c: reference.path_score(c, tags), chain, upstream)


def native_marginals(operators: Any, chain: Chain) -> Tensor:
    return operators.forward_backward.default(*chain, None, None, 1.0, False, EMISSION_GRADIENT)[1]


def needs_reference() -> bool:
    """Whether forward-mode AD or a torch.func transform is active: kernels would drop tangents."""
    return (
        torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    )


def _pull_back(
    function: Callable[[Chain], Tensor], chain: Chain, upstream: Tensor
) -> Sequence[Tensor | None]:
    """The gradients of function(chain) . upstream for the four scores."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradients apart where one tensor serves as two of the scores.
        scores = [None if each is None else each.view_as(each) for each in chain.scores]
        output = function(Chain._make((*scores, *chain[4:])))
    sources = [each for each in scores if each is not None and each.requires_grad]
    found = torch.autograd.grad(
        output, sources, upstream, create_graph=differentiable, materialize_grads=True
    )
    gradients = iter(found)
    return [next(gradients) if each is not None and each.requires_grad else None for each in scores]
