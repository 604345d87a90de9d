"""Lets ordinary modules run in forward mode, and explains what cannot."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from crf_torch.optim.recurrence import RECURRENCES
from crf_torch.sparse import seeding

# Their backward has forward mode only in the form that autograd uses when it records a graph.
_NEED_GRAPH = (functional.silu, functional.mish, functional.group_norm)
_BACKWARD = (Tensor.backward, torch.autograd.backward)


@contextmanager
def forward_mode() -> Iterator[None]:
    """A dual level, without fused attention or compiled graphs: neither takes tangents."""
    try:
        with (
            forward_ad.dual_level(),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    except NotImplementedError as error:
        if (operator := _missing_operator(error)) is None:
            raise
        raise NotImplementedError(
            f"SMD needs forward-mode derivatives, and {operator} has none; compute it another "
            "way, or leave the parameters that feed it to another optimizer"
        ) from error


class Substitutes(TorchFunctionMode):
    """For a forward pass: swaps operators that lack forward mode for equivalents that have it."""

    needs_graph = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _BACKWARD:
            raise RuntimeError(
                "SMD's closure must return the loss without calling backward(): SMD "
                "differentiates it, to get the gradient and a Hessian-vector product in one pass"
            )
        if DistributedDataParallel._active_ddp_module is not None:
            raise RuntimeError(
                "SMD takes gradients without backward(), so DistributedDataParallel would not "
                "average them; use another optimizer, or one process"
            )
        self.needs_graph |= function in _NEED_GRAPH
        return _EQUIVALENTS.get(function, function)(*args, **kwargs or {})


def _embedding(ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Sparse gradients carry no tangents, so a sparse lookup is a dense one in its own rows."""
    if options.pop("sparse") and seeding.is_seeded(weight):
        if (limit := options.pop("max_norm")) is not None:  # rescales the rows in place
            torch.embedding_renorm_(weight.detach(), ids, limit, options["norm_type"])
        rows, ids = ids.unique(return_inverse=True)
        if (padding := options.pop("padding_idx")) is not None:
            found = (rows == padding % len(weight)).nonzero()
            options["padding_idx"] = int(found) if len(found) else None
        weight = seeding.gather(weight, rows.long())
    return functional.embedding(ids, weight, **options)


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Packs the positions, and then looks them up."""
    positions = torch.arange(padded.shape[0] * padded.shape[1], device=padded.device)
    order, sizes = torch._pack_padded_sequence(
        positions.view(padded.shape[:2]), lengths, batch_first
    )
    return padded.flatten(0, 1)[order], sizes


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


_EQUIVALENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.embedding: _embedding,
    torch._pack_padded_sequence: _pack,
    torch._weight_norm: _weight_norm,
    **RECURRENCES,
}


def _missing_operator(error: NotImplementedError) -> str | None:
    if found := re.search(r"forward AD with (\S+)", str(error)):
        return f"the operator {found[1]}"
    if "jvp" in str(error):  # torch doesn't say which Function, but its `apply` is on the stack
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in reversed(frames):
            if frame.f_code.co_name == "apply" and "cls" in frame.f_locals:
                return f"the autograd Function {frame.f_locals['cls'].__name__}"
    return None
