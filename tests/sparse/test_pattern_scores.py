"""A pattern's scores and their transpose, against dense matrix products."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jvp

from crf_torch import SparseBatch
from crf_torch.sparse import reference
from crf_torch.sparse.linear import Design
from crf_torch.sparse.pattern import Pattern
from crf_torch.sparse.rows import narrowed
from tests.sparse.corpora import (
    ON_CUDA_KERNELS,
    assert_close,
    dense_scores,
    random_batch,
    random_pattern,
    random_scores,
)


def design_of(batch, pattern, device):
    return Design(batch.to(device), pattern.num_attributes, pattern.to(device))


def check_both_ways(batch, pattern, device, dtype=torch.float64):
    design, labels = design_of(batch, pattern, device), pattern.labels
    weights = [random_scores(pattern.num_weights), random_scores(labels, labels)]
    scores = dense_scores(batch, pattern, *[each.requires_grad_() for each in weights])
    upstream = [random_scores(*each.shape, seed=1) for each in scores]
    for count in (1, 2):  # without the pairs, and with them
        sums = torch.autograd.grad(
            scores[:count], weights[:count], upstream[:count], retain_graph=True
        )
        actual = design.scores(*[each.detach().to(device, dtype) for each in weights[:count]])
        actual += design.spread(*[each.to(device, dtype) for each in upstream[:count]])
        for result, expected in zip(actual, scores[:count] + sums, strict=True):
            assert_close(result, expected, dtype)


@pytest.mark.parametrize(("dtype", "valued"), [(torch.float32, False), (torch.float64, True)])
@pytest.mark.parametrize("labels", [1, 3, 9, 31, 33, 46])
def test_every_width_matches_the_matrix_product(device, dtype, valued, labels):
    batch = random_batch((4, 0, 3), attributes=9, most=12, valued=valued)
    check_both_ways(batch, random_pattern(9, labels), device, dtype)


@pytest.mark.parametrize("hits", [31, 33, 127, 128, 129, 256, 700])
@pytest.mark.parametrize("earlier", [0, 1, 128])
def test_a_frequent_attribute_is_summed_whole(device, hits, earlier):
    tokens = [[0] * earlier, *[[1] * (hits // 4)] * 3, [2] + [1] * (hits - hits // 4 * 3)]
    every = torch.ones(3, dtype=torch.bool)
    pattern = Pattern.full(every, every, 2).keep(torch.arange(18) % 4 > 0)
    check_both_ways(SparseBatch.from_lists([tokens]), pattern, device)


def test_a_frequent_attribute_with_a_long_row(device):
    batch = random_batch((9,), attributes=4, most=200, valued=True)
    check_both_ways(batch, random_pattern(4, 17), device)


@pytest.mark.parametrize("sequences", [[], [[]], [[[], []]], [[[0], [1]]]])
def test_nothing_to_sum(device, sequences):
    pattern, batch = random_pattern(3, 2), SparseBatch.from_lists(sequences)
    check_both_ways(batch, pattern, device)
    check_both_ways(batch, pattern.keep(pattern.columns < 0), device)


def test_threads_give_the_same_bits(device, backend, threads):
    if backend in ("torch", *ON_CUDA_KERNELS):
        pytest.skip("only the CPU kernels split their work over threads")
    batch, pattern = random_batch((700, 900), attributes=2000, most=20), random_pattern(2000, 17)
    design, results = design_of(batch, pattern, device), []
    for count in (1, 3):
        threads(count)
        scores = design.scores(random_scores(pattern.num_weights), random_scores(17, 17))
        results.append([*scores, design.spread(*scores)[0]])
    assert all(map(torch.equal, *results))


def _bent(scores):
    return sum(each.sin().sum() for each in scores)


def _forward_ad(function, point):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(point.clone().requires_grad_(), point)
        value = function(dual)
        results = value, torch.autograd.grad(value, dual)[0]
        return torch.cat([forward_ad.unpack_dual(each).tangent.flatten() for each in results])


def _double_backward(function, point):
    leaf = point.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(leaf), leaf, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), leaf)[0]


def _along(function, direction):
    return lambda point: jvp(function, (point,), (direction,))[1]


ON_THE_KERNELS = {
    "forward_ad": _forward_ad,
    "double backward": _double_backward,
    "grad": lambda f, x: grad(f)(x),
    "jvp": lambda f, x: _along(f, x)(x),
    "jvp of grad": lambda f, x: _along(grad(f), x)(x),
    "grad of jvp": lambda f, x: grad(_along(f, x))(x),
    "grad of grad": lambda f, x: grad(lambda y: grad(f)(y).square().sum())(x),
}
ON_THE_REFERENCE = {
    "jvp of jvp": lambda f, x: _along(_along(f, x), x)(x),
    "jvp of jvp of grad": lambda f, x: _along(_along(grad(f), x), x)(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -2 * x])),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "hessian": lambda f, x: hessian(f)(x),
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", ["table", "states", "edges"])
def test_derivatives_in_every_mode(device, backend, monkeypatch, kind, sparse):
    batch = random_batch((2, 3), attributes=5, valued=True)
    every = torch.ones(5, dtype=torch.bool)
    pattern = Pattern.full(every, ~every, 2) if kind == "table" else random_pattern(5, 2)
    design, count = design_of(batch, pattern, device), 2 if kind == "edges" else 1
    if kind == "table":
        design = design._replace(pattern=None)

    def split(point):
        return point[4:].sin(), point[:4].view(2, 2).sin()

    def ours(point):
        part, (weight, transitions) = design, split(point)
        weight = weight.view(5, 2) if kind == "table" else weight
        if sparse:
            part, weight = narrowed(design, weight)
        return _bent(part.scores(*(weight, transitions)[:count]))

    def dense(point):
        return _bent(dense_scores(batch, pattern, *split(point))[:count])

    point = random_scores(4 + pattern.num_weights)
    for modes in (ON_THE_REFERENCE, ON_THE_KERNELS):
        if modes is ON_THE_KERNELS and backend != "torch":
            for name in ("bag_sum", "bag_spread", "pattern_sum", "pattern_spread"):
                monkeypatch.delattr(reference, name)
        for name, mode in modes.items():
            expected = mode(dense, point)
            assert expected.any(), name
            assert_close(mode(ours, point.to(device)), expected)


def test_values_get_derivatives(device):
    pattern = random_pattern(4, 2)
    design = design_of(random_batch((2, 1), attributes=4, valued=True), pattern, device)
    weight, transitions = random_scores(pattern.num_weights), random_scores(2, 2).to(device)

    def function(weight, values):
        batch = replace(design.batch, values=values)
        return design._replace(batch=batch).scores(weight, transitions)

    inputs = [each.to(device).requires_grad_() for each in (weight, design.batch.values.clone())]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    expected = torch.autograd.grad(_bent(function(*inputs)), inputs[1])[0]
    assert_close(grad(lambda v: _bent(function(inputs[0], v)))(inputs[1].detach()), expected)


@pytest.mark.parametrize("attribute", [-1, 4, 2**31 - 1, -(2**31)])
def test_a_bad_attribute(device, backend, attribute):
    batch, pattern = SparseBatch.from_lists([[[1], [2, 3] * 130, [0]]]), random_pattern(4, 2)
    batch.attributes[1:-1:2] = attribute
    design = design_of(batch, pattern, device)
    weight, ones = torch.ones(pattern.num_weights, device=device), torch.ones(3, 2, device=device)
    if backend in ON_CUDA_KERNELS:
        for scores in design.scores(weight, ones[:2]):
            assert scores.flatten(1).isnan().all(1).tolist() == [False, True, False]
        rest = design_of(SparseBatch.from_lists([[[1], [3] * 130, [0]]]), pattern, device)
        assert torch.equal(design.spread(ones)[0], rest.spread(ones)[0])
    else:
        for call in (lambda: design.scores(weight), lambda: design.spread(ones)):
            with pytest.raises(ValueError, match=f"attribute {attribute} of token 1 is outside"):
                call()
    if backend == "cuda":
        part, weight = narrowed(design, torch.nn.Parameter(weight))
        assert part.scores(weight)[0].isnan().all(1).tolist() == [False, True, False]
    else:
        with pytest.raises(ValueError, match=f"attribute {attribute} of token 1 is outside"):
            narrowed(design, torch.nn.Parameter(weight))


@pytest.mark.parametrize(
    ("offsets", "columns"),
    [
        ([0, 2**62], [0] * 9),
        ([-(2**63), 9], [0] * 9),
        ([9, 0], [0] * 9),
        ([0, 9], range(12, 21)),
        ([0, 9], range(-9, 0)),
        ([0, 9], [2**31 - 1, -(2**31)] * 4 + [99]),
    ],
)
def test_a_spoilt_pattern_reaches_nothing(operators, device, offsets, columns):
    pattern = Pattern(torch.tensor(offsets), torch.tensor(columns).int(), 3)
    design = design_of(SparseBatch.from_lists([[[0] * 130]]), pattern, device)
    ones = torch.ones(9, device=device)
    states, pairs = design.scores(ones, ones.view(3, 3))
    assert not states.any() and (pairs == 1).all()
    assert not design.spread(states + 1, pairs)[0].any()


def test_operators_check_shapes_and_dtypes(operators, device):
    batch, ones = SparseBatch.from_lists([[[0], [0]]]).to(device), torch.ones(2, 2, device=device)
    bags = batch.attributes, batch.token_offsets, None
    offsets, columns = batch.sequence_offsets, batch.attributes
    calls = {
        "weight must have shape": ("sum", ones, None, offsets, columns, 2),
        "transitions must have shape": ("sum", ones[0], ones, offsets, columns, 3),
        "transitions must have dtype": ("sum", ones[0], ones.double(), offsets, columns, 2),
        "offsets must not be empty": ("sum", ones[0], None, offsets[:0], columns, 2),
        "columns must have dtype": ("sum", ones[0], None, offsets, offsets, 2),
        "labels must be from 1": ("sum", ones[0], None, offsets, columns, 2**32),
        "states must have shape": ("spread", ones[:1], None, offsets, columns, 2),
        "pairs must have shape": ("spread", ones, ones, offsets, columns, 2),
    }
    for message, (name, first, second, *pattern) in calls.items():
        with pytest.raises(ValueError, match=message):
            getattr(operators, f"pattern_{name}")(first, second, *bags, *pattern)
