"""Makes a function of a chain live under torch.compile, torch.export and vmap, and on meta tensors.

    def _shapes(chain, k):
        return empty_values(chain, k), empty_tags(chain, k)

    @portable("topk(int k) -> (Tensor, Tensor)", _shapes, [SEQUENCES.after(1), TOKENS.after(1)])
    def _topk(chain, k): ...

    scores, tags = _topk(checked(chain), k)

Called eagerly, the function runs as it is. Otherwise the call is the operator
`torch.ops.crf_torch.topk`, whose kernel is the function. So the function only ever sees real,
unbatched tensors: it may pick a backend, read values, loop over time and raise. The operator's
derivatives, of every order, are the function's own, found by running it again: see graphs.py.

- Check shapes and dtypes outside, in code that Dynamo can trace, and pass arguments by position.
- The results must follow from the arguments alone. Draw random numbers outside, and pass them in.
- A graph drops an operator whose results are unused, so a check must return a tensor that is used.
- ONNX export records the function's twin in `onnx.py`, or raises if it has none.
- Exported programs hold the name and the schema, so neither may ever change.

Two nested `jvp`s, and `torch.func.functionalize`, reach the function itself even under vmap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import _register_namedtuple

from crf_torch.chain import graphs, modes, onnx
from crf_torch.chain.inputs import Chain, Paths
from crf_torch.chain.modes import Tensors, is_transformed
from crf_torch.chain.plans import SEQUENCES as SEQUENCES
from crf_torch.chain.plans import TOKENS as TOKENS
from crf_torch.chain.plans import Entry, Layout, as_tuple, entries

_CHAIN_SCHEMA = (
    "Tensor emissions, Tensor transitions, Tensor? start, Tensor? end, Tensor? mask, "
    "Tensor? offsets, bool time_major"
)

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack  # fake tensors and make_fx are such modes

_register_namedtuple(Paths, serialized_type_name="crf_torch.Paths")  # for torch.export.save


def empty_tags(chain: Chain, *leading: int) -> Tensor:
    return chain.emissions.new_empty((*leading, *chain.emissions.shape[:-1]), dtype=torch.int64)


def empty_values(chain: Chain, *leading: int) -> Tensor:
    return chain.transitions.new_empty((*leading, chain.sequences))


def portable(
    schema: str,
    shapes: Callable[..., Any],
    results: Sequence[Layout | None],
    arguments: Sequence[Layout | None] = (),
    *,
    one_pass: Callable[..., Tensors | None] | None = None,
) -> Callable[[_Callable], _Callable]:
    """Decorates `function(chain, *others)`, which takes a checked chain.

    Args:
        schema: The operator's, less the chain. Results are one Tensor or a tuple of them. Other
            arguments are `Tensor`, `Tensor?`, or int, float, bool, str and lists of those.
        shapes: Takes the function's arguments, and returns empty tensors like its results. Sizes
            may be symbolic, so it must not branch on them or call `len`: see `torch.sym_max`.
        results: The layout of each result. With a None, vmap makes one call for each sample.
        arguments: The layout of each tensor after the chain; None if all sequences share it.
        one_pass: Spares the gradients of a function with one result a second run of it. Takes the
            function's arguments, the upstream gradient (None for 1) and whether more than the
            emissions need a gradient. Returns the result and the four scores' gradients, or None
            if it cannot. With the layout None, the result must be a single number.
    """
    name, rest = schema.split("(", 1)
    graphs.library.define(f"{name}({_CHAIN_SCHEMA}{'' if rest.startswith(')') else ', '}{rest}")
    operator = getattr(torch.ops.crf_torch, name).default

    def decorate(function: _Callable) -> _Callable:
        _register(name, Entry(operator, function, shapes, results, arguments, one_pass))

        @wraps(function)
        def wrapper(chain: Chain, *others: Any) -> Any:
            if needs_operator(chain):
                if onnx.is_exporting():
                    return _in_onnx(name, chain)
                return operator(*chain, *others)
            return function(chain, *others)

        return cast(_Callable, wrapper)

    return decorate


def needs_operator(chain: Chain) -> bool:
    """Whether a portable function would call its operator: values cannot be read here."""
    if is_compiling() or chain[0].is_meta or (_is_tracing() and onnx.is_exporting()):
        return True
    if is_transformed():
        return modes.functions_serve() and (modes.is_mapped() or _dispatch_modes() > 0)
    return _dispatch_modes() > 0


def _in_onnx(name: str, chain: Chain) -> Any:
    found = onnx.record(name, chain)
    return found[::-1] if name == "viterbi" else found  # the twin gives tags, then scores


def _register(name: str, entry: Entry) -> None:
    def returned(results: Sequence[Tensor]) -> Any:
        return results[0] if len(entry.results) == 1 else tuple(results)

    def kernel(*arguments: Any) -> Any:
        with torch.no_grad():
            found = as_tuple(entry.call(entry.function, arguments))
        return returned(graphs.fresh(found, arguments))

    def fake(*arguments: Any) -> Any:
        return returned(as_tuple(entry.call(entry.shapes, arguments)))

    def differentiable(*arguments: Any) -> Any:
        if onnx.is_exporting():  # of a program that torch.export made earlier
            return _in_onnx(name, Chain._make(arguments[:7]))
        return returned(graphs.apply(*entry.split(arguments)))

    entries[name] = entry
    graphs.register(name, kernel, fake, differentiable)
