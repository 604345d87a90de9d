"""Stochastic meta-descent: gradient descent in which each weight learns its own rate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from crf_torch.optim.base import Optimizer, per_row
from crf_torch.optim.products import Derivatives, differentiate


class _Update(NamedTuple):
    """The new values of some rows of a parameter, or of all."""

    rows: Tensor | None
    weight: Tensor
    gain: Tensor
    trace: Tensor
    finite: Tensor


class SMD(Optimizer):
    """Each weight has a gain p, which starts at 1, and a trace v, which starts at 0:

        p <- p * max(1/2, 1 - meta_lr * g * v)
        w <- w - lr * p * g
        v <- trace_decay * v - lr * p * (g + trace_decay * Hv)

    `step(closure)` takes a closure that returns the loss and doesn't call backward(). The
    gradient g and the Hessian-vector product Hv come from that one evaluation.

    `l2` adds l2 * ||w||^2 to each step's loss. With `sparse=True` on a SparseCRF or an
    nn.Embedding, a step touches only its rows, which bear the penalty of the steps they missed.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        meta_lr: float = 0.01,
        trace_decay: float = 0.75,
        *,
        l2: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "meta_lr": meta_lr, "trace_decay": trace_decay, "l2": l2}
        )

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        if group["trace_decay"] > 1:
            raise ValueError(f"trace_decay must be from 0 to 1, got {group['trace_decay']}")

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:  # type: ignore[override]
        """Returns the closure's loss. A step that raises changes nothing."""
        if closure is None:
            raise TypeError(
                "SMD differentiates the loss itself, so step needs a closure that returns it "
                "without calling backward(): optimizer.step(lambda: model.loss(inputs, labels))"
            )
        groups = {
            each: group
            for group in self.param_groups
            for each in group["params"]
            if each.requires_grad
        }
        if not groups:
            raise ValueError("none of SMD's parameters requires a gradient")
        if any(each.is_complex() for each in groups):
            raise TypeError("SMD takes real parameters, got a complex one")
        states = {each: self.state.get(each, {}) for each in groups}
        loss, found = differentiate(
            closure,
            {each: state.get("trace") for each, state in states.items()},
            {each for each, state in states.items() if state.get("by_rows")},
        )
        updates = {each: _propose(each, states[each], groups[each], found[each]) for each in found}
        finite = [
            loss.isfinite().all(),
            *(each.finite.to(loss.device) for each in updates.values()),
        ]
        if not torch.stack(finite).all():
            raise FloatingPointError(
                f"SMD diverged: the loss is {loss.item():.6g}, and the step is not finite, so it "
                "was not taken; start again with a lower lr, meta_lr or trace_decay, and check "
                "the inputs for NaN and for gold paths that are impossible"
            )
        for parameter, update in updates.items():
            _commit(parameter, self.state[parameter], groups[parameter]["l2"], update)
        return loss


def _propose(
    parameter: Tensor, state: dict[str, Any], group: dict[str, Any], derivatives: Derivatives
) -> _Update:
    rows, gradient, product = derivatives
    dtype = torch.promote_types(parameter.dtype, torch.float32)  # halves round a gain's change away
    weight, gradient = _read(parameter, rows).to(dtype), gradient.to(dtype)
    if state:
        gain, trace = _read(state["gain"], rows), _read(state["trace"], rows)
    else:
        gain, trace = torch.ones_like(weight), torch.zeros_like(weight)

    stiffness = _stiffness(state, group["l2"], rows, weight)
    if stiffness is not None:  # a barred score of -inf bears no penalty
        gradient = gradient + stiffness * weight.nan_to_num(posinf=0, neginf=0)
    gain = (gradient * trace).mul_(-group["meta_lr"]).add_(1).clamp_(min=0.5).mul_(gain)
    rate, decay = gain * float(group["lr"]), group["trace_decay"]
    trace = torch.addcmul(trace, rate, product, value=-1).mul_(decay)
    move = rate * gradient
    if stiffness is not None:
        # The penalty's gradient is taken at the new weight, which is stable at any rate. The
        # trace is the exact derivative of that step.
        divisor = rate.mul_(stiffness).add_(1)
        move /= divisor
        trace.sub_(move).div_(divisor)
    else:
        trace -= move
    moved = (weight - move).to(parameter.dtype)
    # x * 0 is NaN unless x is finite. A gain that is not finite shows in the trace.
    finite = (trace * 0).sum().isfinite() & (moved.isfinite() | (moved == weight)).all()
    return _Update(rows, moved, gain, trace, finite)


def _stiffness(
    state: dict[str, Any], l2: float, rows: Tensor | None, like: Tensor
) -> float | Tensor | None:
    """The penalty's second derivative in this step, or None without one.

    "due" is the sum of l2 over all steps so far, and "paid" is how much of it each row has borne.
    """
    if "paid" not in state:
        return 2 * l2 or None
    return 2 * per_row(state["due"] + l2 - _read(state["paid"], rows), like).to(like.dtype)


def _commit(parameter: Tensor, state: dict[str, Any], l2: float, update: _Update) -> None:
    rows = update.rows
    if not state:
        state["gain"] = torch.ones_like(parameter, dtype=update.gain.dtype)
        state["trace"] = torch.zeros_like(state["gain"])
    state["by_rows"] = rows is not None
    _write(parameter, rows, update.weight)
    _write(state["gain"], rows, update.gain)
    _write(state["trace"], rows, update.trace)

    if rows is None:
        state.pop("paid", None)
    elif l2 or "paid" in state:
        if "paid" not in state:
            state["due"] = 0.0
            state["paid"] = parameter.new_zeros(len(parameter), dtype=torch.float64)
        state["due"] += l2
        state["paid"].index_fill_(0, rows, state["due"])


def _read(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def _write(tensor: Tensor, rows: Tensor | None, values: Tensor) -> None:
    if rows is None:
        tensor.copy_(values)
    else:
        tensor.index_copy_(0, rows, values.to(tensor.dtype))
