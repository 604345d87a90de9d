"""Makes a function of a chain live under torch.compile, torch.export and vmap, and on meta tensors.

    def _shapes(chain, k):
        return empty_tags(chain, k), empty_values(chain, k)

    @portable("topk(int k) -> (Tensor, Tensor)", _shapes, [TOKENS.after(1), SEQUENCES.after(1)])
    def _topk(chain, k): ...

    def topk(chain, k):
        return Paths(*_topk(checked(chain), k))

Called eagerly, the function runs as it is. Otherwise the call is the operator
`torch.ops.crf_torch.topk`, whose kernel is the function. So the function only ever sees real,
unbatched tensors: it may pick a backend, read values, loop over time and raise. The operator's
derivatives, of every order, are the function's own, found by running it again.

- Check shapes and dtypes outside, in code that Dynamo can trace, and pass arguments by position.
- The results must follow from the arguments alone. Draw random numbers outside, and pass them in.
- A graph drops an operator whose results are unused, so a check must return a tensor that is used.
  That may be an argument.
- ONNX export records the function's twin in `onnx.py`, or raises if it has none.
- Exported programs hold the name and the schema, so neither may ever change.

Two nested `jvp`s, and `torch.func.functionalize`, reach the function itself even under vmap.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from crf_torch.chain import modes, onnx, transforms
from crf_torch.chain.inputs import Chain, checked
from crf_torch.chain.modes import Tensors, is_transformed

_CHAIN_SCHEMA = (
    "Tensor emissions, Tensor transitions, Tensor? start, Tensor? end, Tensor? mask, "
    "Tensor? offsets, bool time_major"
)

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_library = torch.library.Library("crf_torch", "DEF")
_dispatch_modes = torch._C._len_torch_dispatch_stack  # fake tensors and make_fx are such modes


class Layout(NamedTuple):
    """Where a tensor counts its sequences: vmap folds its samples into that dimension."""

    per_token: bool
    leading: int = 0

    def after(self, dimensions: int) -> Layout:
        return Layout(self.per_token, dimensions)


TOKENS = Layout(True)  # [B, T, ...], or [T, B, ...] if time-major, whatever T is
SEQUENCES = Layout(False)  # [B, ...]


def empty_tags(chain: Chain, *leading: int) -> Tensor:
    return chain.emissions.new_empty((*leading, *chain.emissions.shape[:-1]), dtype=torch.int64)


def empty_values(chain: Chain, *leading: int) -> Tensor:
    return chain.transitions.new_empty((*leading, chain.sequences))


def portable(
    schema: str,
    shapes: Callable[..., Any],
    results: Sequence[Layout | None],
    arguments: Sequence[Layout | None] = (),
) -> Callable[[_Callable], _Callable]:
    """Decorates `function(chain, *others)`, which takes a checked chain.

    Args:
        schema: The operator's, less the chain. Results are one Tensor or a tuple of them. Other
            arguments are `Tensor`, `Tensor?`, or int, float, bool, str and lists of those.
        shapes: Takes the function's arguments, and returns empty tensors like its results. Sizes
            may be symbolic, so it must not branch on them or call `len`: see `torch.sym_max`.
        results: The layout of each result. With a None, vmap makes one call for each sample.
        arguments: The layout of each tensor after the chain; None if all sequences share it.
    """
    name, rest = schema.split("(", 1)
    _library.define(f"{name}({_CHAIN_SCHEMA}{'' if rest.startswith(')') else ', '}{rest}")
    operator = getattr(torch.ops.crf_torch, name).default

    def decorate(function: _Callable) -> _Callable:
        entry = _entries[name] = _Entry(operator, function, shapes, results, arguments)
        _register(name, entry.kernel, entry.fake, entry.differentiable)

        @wraps(function)
        def wrapper(chain: Chain, *others: Any) -> Any:
            if needs_operator(chain):
                if onnx.is_exporting():
                    return onnx.record(name, chain)
                return operator(*chain, *others)
            return function(chain, *others)

        return cast(_Callable, wrapper)

    return decorate


def needs_operator(chain: Chain) -> bool:
    """Whether a portable function would call its operator: values cannot be read here."""
    if is_compiling() or chain[0].is_meta or onnx.is_exporting():
        return True
    if is_transformed():
        return modes.functions_serve() and (modes.is_mapped() or _dispatch_modes() > 0)
    return _dispatch_modes() > 0


def _register(name: str, kernel: Any, fake: Any, differentiable: Any) -> None:
    # torch.library.custom_op would import Dynamo, and its autograd gives zero for every tangent.
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"crf_torch::{name}", fake, lib=_library)
    _library.impl(name, differentiable, "Autograd")
    # A Function must meet torch.func's transforms before they begin to unwrap the tensors.
    _library.impl(name, differentiable, "FuncTorchDynamicLayerFrontMode")


class _Entry:
    """One operator. Its kernels take the chain's fields, then the other arguments."""

    def __init__(
        self,
        operator: Any,
        function: Callable[..., Any],
        shapes: Callable[..., Any],
        results: Sequence[Layout | None],
        arguments: Sequence[Layout | None],
    ) -> None:
        self.operator, self.function, self.shapes = operator, function, shapes
        self.results, self.arguments = results, arguments
        schema = operator._schema
        self.is_tensor = [
            str(each.type).endswith(("Tensor", "Tensor]")) for each in schema.arguments
        ]
        if (len(results), len(arguments)) != (len(schema.returns), sum(self.is_tensor[7:])):
            raise TypeError(
                f"{schema.name} needs a layout for each result and each tensor argument"
            )

    def kernel(self, *arguments: Any) -> Any:
        with torch.no_grad():
            found = self.call(self.function, arguments)
        return self._as_returned(_fresh(found, arguments))

    def fake(self, *arguments: Any) -> Any:
        return self._as_returned(self.call(self.shapes, arguments))

    def differentiable(self, *arguments: Any) -> Any:
        if onnx.is_exporting():  # of a program that torch.export made earlier
            return onnx.record(self.operator._opname, Chain._make(arguments[:7]))
        pairs = list(zip(arguments, self.is_tensor, strict=True))
        plan = _Plan(
            self.operator._opname,
            tuple(each for each, is_tensor in pairs if not is_tensor),
            packed=arguments[5] is not None,
            per_position=arguments[1].ndim > 2,
        )
        return self._as_returned(_apply(plan, [each for each, is_tensor in pairs if is_tensor]))

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Sequence[Tensor]:
        return _as_tuple(function(checked(Chain._make(arguments[:7])), *arguments[7:]))

    def merged(self, tensors: Tensors, constants: Sequence[Any]) -> list[Any]:
        sources = iter(constants), iter(tensors)
        return [next(sources[is_tensor]) for is_tensor in self.is_tensor]

    def _as_returned(self, results: Sequence[Tensor]) -> Any:
        return results[0] if len(self.results) == 1 else tuple(results)


_entries: dict[str, _Entry] = {}


@dataclass(frozen=True)
class _Plan:
    """A call less its tensors, and the transforms of it, innermost first."""

    name: str
    constants: Sequence[Any]  # time_major first
    packed: bool
    per_position: bool
    steps: Sequence[Sequence[Any]] = ()  # a key of _TRANSFORMS, then that class's arguments

    def then(self, *step: Any) -> _Plan:
        return replace(self, steps=(*self.steps, step))


_TRANSFORMS: dict[str, Callable[..., transforms.Function]] = {
    "vjp": transforms.Gradients,
    "jvp": transforms.Tangents,
    "vmap": transforms.Mapped,
}


class _Untransformed:
    """A plan's function, as a transforms.Function."""

    def __init__(self, plan: _Plan) -> None:
        self._entry, self._constants = _entries[plan.name], plan.constants

        def axis(layout: Layout | None) -> int | None:
            if layout is None or plan.packed:
                return None
            return layout.leading + (layout.per_token and plan.constants[0])

        chain = TOKENS, TOKENS if plan.per_position else None, None, None, TOKENS, None
        self.input_axes: transforms.Axes = [*map(axis, (*chain, *self._entry.arguments))]
        self.output_axes: transforms.Axes = [*map(axis, self._entry.results)]

    def run(self, tensors: Tensors) -> Sequence[Tensor]:
        return self._entry.call(self._entry.function, self._entry.merged(tensors, self._constants))

    def shapes(self, tensors: Tensors) -> Sequence[Tensor]:
        return self._entry.call(self._entry.shapes, self._entry.merged(tensors, self._constants))


def _apply(plan: _Plan, tensors: Tensors) -> Sequence[Tensor]:
    if is_transformed():
        if not modes.functions_serve():
            raise NotImplementedError(
                f"a compiled or exported crf_torch {plan.name} cannot run under jvp of jvp or "
                "functionalize; take jvp of grad, or call it eagerly"
            )
    elif not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()):
        return _Operator.forward(plan, *tensors)
    return _Operator.apply(plan, *tensors)


class _Operator(torch.autograd.Function):
    """Takes a plan and its tensors. Each rule is the same Function, with one more step."""

    @staticmethod
    def forward(plan: _Plan, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            if plan.steps:
                return tuple(torch.ops.crf_torch.transformed(json.dumps(vars(plan)), tensors))
            entry = _entries[plan.name]
            return _as_tuple(entry.operator(*entry.merged(tensors, plan.constants)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.plan, *tensors = inputs
        ctx.differentiable = [each.is_floating_point() for each in output]
        ctx.mark_non_differentiable(*(each for each in output if not each.is_floating_point()))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Tensors:
        needed = ctx.needs_input_grad[1:]
        of = [n for n in _places(ctx.differentiable) if cotangents[n] is not None]
        if not of:
            return (None,) * len(ctx.needs_input_grad)
        plan = ctx.plan.then("vjp", _places(needed), of)
        return None, *_spread(
            _apply(plan, [*ctx.saved_tensors, *(cotangents[n] for n in of)]), needed
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensors:
        wrt = _places([each is not None for each in tangents])
        if not any(ctx.differentiable):
            return (None,) * len(ctx.differentiable)
        plan = ctx.plan.then("jvp", wrt, _places(ctx.differentiable))
        found = _apply(plan, [*ctx.saved_tensors, *(tangents[n] for n in wrt)])
        return _spread(found, ctx.differentiable)

    @staticmethod
    def vmap(_: Any, dimensions: Sequence[Any], plan: _Plan, *tensors: Any) -> tuple[Any, int]:
        pairs = list(zip(tensors, dimensions[1:], strict=True))
        mapped = _places([dimension is not None for _, dimension in pairs])
        stacks = [
            each if dimension is None else each.movedim(dimension, 0) for each, dimension in pairs
        ]
        return _apply(plan.then("vmap", mapped), stacks), 0


@lru_cache(maxsize=256)
def _function_of(text: str) -> transforms.Function:
    plan = _Plan(**json.loads(text))
    function: transforms.Function = _Untransformed(plan)
    for name, *arguments in plan.steps:
        function = _TRANSFORMS[name](function, *arguments)
    return function


def _run_transformed(text: str, tensors: Tensors) -> list[Tensor]:
    # A kernel runs below autograd. Leaving inference mode brings it back, and forward mode too.
    with torch.inference_mode(False), torch.no_grad():
        found = _function_of(text).run([None if each is None else _own(each) for each in tensors])
        return _fresh(found, tensors)


_library.define("transformed(str plan, Tensor?[] tensors) -> Tensor[]")
_register(
    "transformed",
    _run_transformed,
    lambda text, tensors: list(_function_of(text).shapes(tensors)),
    lambda text, tensors: list(_apply(_Plan(**json.loads(text)), tensors)),
)


def _own(tensor: Tensor) -> Tensor:
    """The values alone, in a tensor that autograd may save."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _fresh(results: Sequence[Tensor], arguments: Sequence[Any]) -> list[Tensor]:
    """What a compiler takes results to be: contiguous, and each alone in its memory."""
    taken = {each.untyped_storage()._cdata for each in arguments if isinstance(each, Tensor)}
    found = []
    for each in results:
        storage = each.untyped_storage()._cdata
        if storage in taken or each.storage_offset() or not each.is_contiguous():
            each = each.clone(memory_format=torch.contiguous_format)
        taken.add(storage)
        found.append(each.detach())
    return found


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _places(flags: Sequence[bool]) -> list[int]:
    return [n for n, flag in enumerate(flags) if flag]


def _spread(tensors: Sequence[Tensor], flags: Sequence[bool]) -> Tensors:
    remaining = iter(tensors)
    return tuple(next(remaining) if flag else None for flag in flags)
