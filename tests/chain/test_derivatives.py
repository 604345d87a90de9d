"""Each way of differentiating gives the right answer or raises. None gives silent zeros."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from crf_torch import functional as F

# Forward mode in stock PyTorch loads its own scripted helpers.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is")

MASK = [[True, False, True, True], [False, True, True, False]]
TAGS = [[1, -1, 0, 1], [7, 0, 1, 7]]
SHAPES = [(2, 4, 2), (2, 2), (2,), (2,)]


def unflatten(x):
    sizes = [torch.Size(shape).numel() for shape in SHAPES]
    return [part.reshape(shape) for part, shape in zip(x.split(sizes), SHAPES, strict=True)]


def enumerated(operation, x):
    """The operation as stock tensor arithmetic over every path, differentiable in any mode."""
    emissions, transitions, start, end = unflatten(x)
    rows = []
    for b, mask in enumerate(MASK):
        live = [t for t, kept in enumerate(mask) if kept]
        paths = list(itertools.product(range(2), repeat=len(live)))
        tags = torch.tensor(paths)
        uses = torch.zeros(len(paths), 4, 2, dtype=x.dtype)
        uses[:, live] = torch.eye(2, dtype=x.dtype)[tags]
        scores = (uses * emissions[b]).sum((1, 2)) + start[tags[:, 0]] + end[tags[:, -1]]
        scores = scores + transitions[tags[:, :-1], tags[:, 1:]].sum(1)
        log_z = scores.exp().sum().log()
        results = {
            "log_partition": log_z,
            "log_likelihood": scores[paths.index(tuple(TAGS[b][t] for t in live))] - log_z,
            "marginals": ((scores - log_z).exp()[:, None, None] * uses).sum(0),
            "viterbi": scores.max(),
        }
        rows.append(results[operation])
    return torch.stack(rows)


def run(operation, emissions, *others):
    mask, tags = (torch.tensor(values, device=emissions.device) for values in (MASK, TAGS))
    if operation == "log_likelihood":
        return F.log_likelihood(emissions, tags, *others, mask)
    result = getattr(F, operation)(emissions, *others, mask)
    return result.scores if operation == "viterbi" else result


def packaged(operation, x):
    return run(operation, *unflatten(x))


def reverse_mode(order):
    def differentiate(f, x, v):
        x = x.clone().requires_grad_()
        value = f(x)
        for remaining in reversed(range(order)):
            (gradient,) = torch.autograd.grad(value, x, create_graph=remaining > 0)
            value = gradient @ v
        return gradient

    return differentiate


def dual_numbers(f, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, v))).tangent


def dual_numbers_without_grad(f, x, v):
    with torch.no_grad():
        return dual_numbers(f, x, v)


def dual_numbers_over_reverse(f, x, v):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), v)
        return forward_ad.unpack_dual(torch.autograd.grad(f(dual), dual)[0]).tangent


def along(f, v):
    return lambda x: func.jvp(f, (x,), (v,))[1]


MODES = {
    "second": reverse_mode(2),
    "third": reverse_mode(3),
    "dual": dual_numbers,
    "dual_no_grad": dual_numbers_without_grad,
    "dual_over_reverse": dual_numbers_over_reverse,
    "grad": lambda f, x, v: func.grad(f)(x),
    "jacrev": lambda f, x, v: func.jacrev(f)(x),
    "jvp": lambda f, x, v: along(f, v)(x),
    "jvp_of_grad": lambda f, x, v: along(func.grad(f), v)(x),
    "grad_of_grad": lambda f, x, v: func.grad(lambda y: func.grad(f)(y) @ v)(x),
    "grad_of_jvp": lambda f, x, v: func.grad(along(f, v))(x),
    "jvp_of_jvp": lambda f, x, v: along(along(f, v), v)(x),
    "vmap": lambda f, x, v: func.vmap(f)(torch.stack([x, v])),
    "vmap_of_grad": lambda f, x, v: func.vmap(func.grad(f))(torch.stack([x, v])),
}
MAY_REFUSE = ("third", "jvp_of_jvp")
OPERATIONS = ["log_partition", "log_likelihood", "marginals", "viterbi"]


def differentiate(mode, implementation, operation, device):
    x, v = torch.randn(2, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    # The sine makes the upstream gradient depend on the inputs too.
    return mode(lambda y: implementation(operation, y).sin().sum(), x.to(device), v.to(device))


def assert_right(actual, expected):
    assert expected.abs().max() > 1e-3
    assert actual is not None, "the derivative was dropped"
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_first_derivatives(device, operation):
    expected = differentiate(reverse_mode(1), enumerated, operation, "cpu")
    assert_right(differentiate(reverse_mode(1), packaged, operation, device), expected)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("mode", MODES)
def test_other_modes_are_right_or_refused(device, mode, operation):
    expected = differentiate(MODES[mode], enumerated, operation, "cpu")
    try:
        actual = differentiate(MODES[mode], packaged, operation, device)
    except RuntimeError:  # NotImplementedError is one.
        if mode in MAY_REFUSE:
            return
        raise
    assert_right(actual, expected)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_gradients_of_each_input_alone(device, operation):
    x = torch.randn(24, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = unflatten(func.grad(lambda y: enumerated(operation, y).sin().sum())(x))
    for index, gradient in enumerate(expected):
        scores = unflatten(x.to(device))
        leaf = scores[index] = scores[index].clone().requires_grad_()
        run(operation, *scores).sin().sum().backward()
        assert_right(leaf.grad, gradient)
