"""The kernels on dual numbers: values, gradients and the tangents of both, against the oracles."""

import math
from dataclasses import replace

import pytest
import torch

from crf_torch import _native

from . import contract
from .contract import LAYOUTS, Inputs, assert_close, both_dtypes, both_transitions
from .problems import INF, SCORES, comeback_problem, random_problem

pytestmark = contract.kernels_only


def run(problem, device, layout="batch_first", tagged=True, weights=None, wanted=2, size=1):
    """The operator's two halves, each as (values, gradients for the batch-first scores)."""
    inputs = Inputs(problem, device, layout)
    moving = problem.directions_with_junk(contract.result_dtype(problem))
    moving = {name: direction * size for name, direction in moving.items()}
    tangents = Inputs(replace(problem, **dict.fromkeys(SCORES) | moving), device, layout)
    results = _native.operators("dual", device).forward_backward(
        *(field.detach() if torch.is_tensor(field) else field for field in inputs.chain),
        inputs.tags if tagged else None,
        None if weights is None else weights.to(inputs.chain.transitions),
        1.0,
        False,
        wanted,
        *(getattr(tangents.chain, n).detach() if n in problem.moving else None for n in SCORES),
    )

    def batch_first(values, *gradients):
        given = {n: g for n, g in zip(SCORES, gradients, strict=True) if g is not None}
        arranged = [getattr(tangents.chain, name) for name in given]
        leaves = [tangents.leaves[name] for name in given]
        if given:
            gradients = torch.autograd.grad(arranged, leaves, [*given.values()], retain_graph=True)
        return values, dict(zip(given, gradients, strict=False))

    return batch_first(*results[:5]), batch_first(*results[5:])


def check(problem, device, layout="batch_first", moving=SCORES, tagged=True):
    problem = problem.along(moving)
    weights = contract.uneven_weights(problem)
    (values, gradients), (slopes, products) = run(problem, device, layout, tagged, weights)
    tolerance = contract.value_tolerance(problem)
    assert_close(values, problem.log_likelihood if tagged else problem.log_z, tolerance, "values")
    expected = problem.likelihood_gradients if tagged else problem.log_z_gradients
    contract.assert_gradients(problem, gradients, expected(weights), weights, "values")
    contract.assert_tangents(problem, slopes, products, weights, tagged)


@both_dtypes
@pytest.mark.parametrize("labels", [1, 2, 9, 16, 17, 24, 32, 33, 65, 130])
def test_label_counts(device, labels, dtype):
    check(random_problem(4, 6 if labels < 100 else 3, labels, dtype), device)


def test_more_labels_than_threads(device):
    problem = random_problem(1, 3, 520, mask="none").along(SCORES)
    _, (slopes, products) = run(problem, device, tagged=False, wanted=1)
    expected = problem.hessian_products(torch.ones(1))["emissions"]
    assert_close(products["emissions"], expected, 1e-6, "tangent of the marginals")
    assert_close(slopes, problem.log_z_tangents, 1e-5, "tangent of log Z")


@pytest.mark.parametrize(
    ("labels", "layout", "dtype"),
    [(1, "packed", torch.float32), (3, "batch_first", torch.float64), (22, "packed", torch.float32)]
    + [(9, "strided", torch.float32), (35, "packed", torch.float64)],
)
def test_per_position_transitions(device, labels, layout, dtype):
    check(random_problem(4, 5, labels, dtype, per_position=True), device, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_log_z_in_each_layout(device, layout):
    check(random_problem(5, 6, 3), device, layout, tagged=False)


@pytest.mark.parametrize("scale", [1.0, 100.0], ids=["rescaled", "log_space"])
@pytest.mark.parametrize("name", SCORES)
def test_an_absent_direction_is_zero(device, name, scale):
    check(random_problem(3, 5, 3, scale=scale, barred=0.2), device, moving=(name,))


def test_without_start_and_end(device):
    check(random_problem(3, 4, 3, boundaries=()), device, moving=SCORES[:2])


@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize(("batch", "length"), [(3, 1), (3, 0), (0, 4)])
def test_no_steps(device, batch, length, layout):
    each = layout != "time_major"
    check(random_problem(batch, length, 3, mask="none", per_position=each), device, layout)


@pytest.mark.parametrize("wanted", [0, 1])
@both_transitions
def test_fewer_gradients(device, per_position, wanted):
    problem = random_problem(4, 5, 3, per_position=per_position, barred=0.3).along(SCORES)
    for few, every in zip(run(problem, device, wanted=wanted), run(problem, device), strict=True):
        assert list(few[1]) == ["emissions"] * wanted
        torch.testing.assert_close(few, (every[0], {name: every[1][name] for name in few[1]}))


@both_transitions
@pytest.mark.parametrize(
    "options",
    [
        {"barred": 0.4, "spare_gold": False},
        {"barred": 0.7, "spare_gold": False, "dtype": torch.float64},
        {"barred": 0.5, "bar": -1e4},
        {"scale": 40.0, "barred": 0.3},
        {"scale": 1e30},
        {"offset": 1e5},
    ],
    ids=str,
)
def test_extreme_scores(device, options, per_position):
    check(random_problem(7, 5, 3, per_position=per_position, **options), device)
    check(random_problem(2, 4, 35, per_position=per_position, **options), device, "packed")


def test_a_label_that_is_never_entered(device):
    check(random_problem(3, 4, 4).edited("transitions", (..., 1), -INF), device, tagged=False)


@both_dtypes
@pytest.mark.parametrize("mirrored", [False, True], ids=["forward", "backward"])
def test_a_lost_label_draws_level(device, mirrored, dtype):
    check(comeback_problem(6, 3, dtype, fall=2, rise=2, mirrored=mirrored), device)


@pytest.mark.parametrize("size", [1e-6, 1e12])
@pytest.mark.parametrize("mirrored", [False, True], ids=["forward", "backward"])
def test_small_and_large_directions_near_the_floor_of_rescaling(device, mirrored, size):
    deficits = (45, 50, 52, 53, 54, 55)
    problem = comeback_problem(
        6, 3, torch.float32, fall=2, rise=2, deficits=deficits, mirrored=mirrored
    ).along(SCORES)
    _, (slopes, products) = run(problem, device, tagged=False, size=size)
    products = {name: product / size for name, product in products.items()}
    contract.assert_tangents(problem, slopes / size, products, torch.ones(6).double(), False)


@pytest.mark.parametrize("value", [math.nan, INF])
@both_transitions
def test_a_bad_score_spoils_only_its_row(device, per_position, value):
    clean = random_problem(4, 5, 3, per_position=per_position).along(SCORES)
    spoilt = clean.edited("emissions", (0, 2, 1), value)
    others = torch.tensor([0.0, 1, 1, 1]).double()
    _, (slopes, products) = run(spoilt, device)
    assert slopes[0].isnan() and products["emissions"][0].isnan().all()
    slopes[0], products["emissions"][0] = clean.likelihood_tangents[0], 0
    contract.assert_tangents(clean, slopes, products, others, tagged=True)


@pytest.mark.parametrize(
    "options", [{}, {"per_position": True}, {"scale": 30.0, "barred": 0.3}], ids=str
)
def test_float32_tangents_do_not_drift_on_a_long_sequence(device, options):
    """Directions with a mean of 8 sum to 32,000 along the way, where float32 steps by 0.002."""
    problem = random_problem(1, 2000, 3, mask="none", **options)
    problem = replace(problem, moving=SCORES, drift=8.0)
    _, (slopes, products) = run(problem, device, tagged=False)
    expected = problem.hessian_products(torch.ones(1))
    assert expected["emissions"].abs().max() > 0.1
    assert_close(products["emissions"], expected["emissions"], 2e-4, "tangent of the marginals")
    tolerance = 2e-4 if problem.transitions.dim() == 4 else 0.04  # a sum of 2,000 steps
    assert_close(products["transitions"], expected["transitions"], tolerance, "of the pairs")
    assert_close(slopes, problem.log_z_tangents, 1e-3, "tangent of log Z")


@pytest.mark.parametrize("options", [{}, {"scale": 15.0, "barred": 0.3}, {"per_position": True}])
@contract.cpu_kernels_only
def test_thread_counts(device, threads, options):
    problem = random_problem(11, 40, 24, **options)
    check(problem, device)
    first, second = (run(problem.along(SCORES), device) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_bad_tangents(device):
    def call(*tangents):
        scores = torch.zeros(2, 4, 3, device=device), torch.zeros(3, 3, device=device)
        given = [None if each is None else each.to(device) for each in tangents]
        _native.operators("dual", device).forward_backward(
            *scores, *[None] * 4, False, None, None, 1.0, False, 2, *given
        )

    call(torch.zeros(2, 4, 3), torch.zeros(3, 3), None, None)
    for message, tangents in {
        "emissions_tangent must have shape": (torch.zeros(2, 3, 3), None, None, None),
        "transitions_tangent must have dtype": (None, torch.zeros(3, 3).double(), None, None),
        "end_tangent is given without": (None, None, None, torch.zeros(3)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call(*tangents)
