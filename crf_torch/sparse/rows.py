"""The sparse operators on whichever backend serves the inputs' device, with autograd.

The bag sum is linear in the weights, so it and its transpose are each other's backward, to any
order. Forward mode, torch.func and values that need gradients go to the reference.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from crf_torch import _native
from crf_torch.chain.autograd import needs_reference
from crf_torch.data.batch import SparseBatch
from crf_torch.sparse import reference

NATIVE_DTYPES = (torch.float32, torch.float64)


def bag_sum(weight: Tensor, batch: SparseBatch, *, sparse: bool = False) -> Tensor:
    """[A, K] -> [N, K]. With `sparse`, the weight's gradient holds only the batch's rows."""
    if not isinstance(batch, SparseBatch):
        raise TypeError(
            f"expected a SparseBatch, got {type(batch).__name__}; "
            "SparseBatch.from_lists makes one from lists"
        )
    if batch.device != weight.device:
        raise ValueError(f"the batch is on {batch.device}, but the weights are on {weight.device}")
    operators = _operators(weight, batch)
    if operators is None:
        return reference.bag_sum(weight, batch, sparse=sparse and not needs_reference())
    bags = _bags(batch, weight.dtype)
    if weight.requires_grad and torch.is_grad_enabled():
        return _BagSum.apply(operators, weight, sparse, batch.sequence_offsets, *bags)
    return operators.bag_sum.default(weight, *bags)


def bag_spread(per_token: Tensor, batch: SparseBatch, rows: int) -> Tensor:
    """[N, K] -> [rows, K]."""
    operators = _operators(per_token, batch)
    if operators is None:
        return reference.bag_spread(per_token, batch, rows)
    bags = _bags(batch, per_token.dtype)
    if per_token.requires_grad and torch.is_grad_enabled():
        return _BagSpread.apply(operators, per_token, rows, batch.sequence_offsets, *bags)
    return operators.bag_spread.default(per_token, *bags, rows)


def update_rows(
    weight: Tensor,
    rows: Tensor,
    gradients: Tensor,
    scales: Tensor | None,
    rate: float,
    decay: float,
) -> None:
    """weight[row] = (weight[row] * scale - rate * gradient) / (1 + decay). Rows must rise."""
    native = weight.dtype in NATIVE_DTYPES and weight.is_contiguous()
    operators = _native.operators("sparse", weight.device) if native else None
    if operators is None:
        reference.update_rows(weight, rows, gradients, scales, rate, decay)
    else:
        operators.update_rows.default(weight, rows, gradients, scales, rate, decay)
        torch.autograd.graph.increment_version(weight)


def _operators(scores: Tensor, batch: SparseBatch) -> Any:
    """The native operators, or None where they would lose a derivative or a precision."""
    learns_values = batch.values is not None and batch.values.requires_grad
    if needs_reference() or learns_values or torch._C._is_tracing():
        return None
    return _native.operators("sparse", scores.device) if scores.dtype in NATIVE_DTYPES else None


def _bags(batch: SparseBatch, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    values = None if batch.values is None else batch.values.to(dtype)
    return batch.attributes, batch.token_offsets, values


def _saved_batch(ctx: Any) -> SparseBatch:
    sequence_offsets, attributes, token_offsets, values = ctx.saved_tensors
    return SparseBatch(attributes, token_offsets, sequence_offsets, values)


def _row_sparse_gradient(upstream: Tensor, batch: SparseBatch, total_rows: int) -> Tensor:
    # A GPU reports a bad attribute as NaN scores; here it must not become an index.
    rows, renumbered = batch.attributes.clamp(0, total_rows - 1).unique(return_inverse=True)
    sums = bag_spread(upstream, replace(batch, attributes=renumbered.int()), len(rows))
    # torch.sparse_coo_tensor warns about unchecked invariants in torch 2.11, whatever it is told.
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(
        1,
        1,
        (total_rows, upstream.shape[1]),
        rows.long()[None],
        sums,
        dtype=sums.dtype,
        layout=torch.sparse_coo,
        device=sums.device,
        is_coalesced=True,
    )


class _BagSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operators: Any, weight: Tensor, sparse: bool, *batch: Any) -> Tensor:
        ctx.rows, ctx.sparse = len(weight), sparse
        ctx.save_for_backward(*batch)
        return operators.bag_sum.default(weight, *batch[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        spread = _row_sparse_gradient if ctx.sparse and not needs_reference() else bag_spread
        return None, spread(upstream, _saved_batch(ctx), ctx.rows), *[None] * 5


class _BagSpread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operators: Any, per_token: Tensor, rows: int, *batch: Any) -> Tensor:
        ctx.save_for_backward(*batch)
        return operators.bag_spread.default(per_token, *batch[1:], rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, bag_sum(upstream, _saved_batch(ctx)), *[None] * 5
