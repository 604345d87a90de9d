"""The oracles agree with each other, with values worked out on paper and with their own slopes."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from . import oracles
from .problems import INF, SCORES, Problem, comeback_problem, random_problem

KINDS = {
    "plain": {},
    "per_position": {"per_position": True},
    "ties": {"ties": True},
    "barred_ties": {"ties": True, "barred": 0.3},
    "often_no_path": {"barred": 0.5, "spare_gold": False},
    "steep": {"scale": 300.0},
    "huge": {"scale": 1e30},
    "soft_bars": {"barred": 0.6, "bar": -1e4, "spare_gold": False},
}


@pytest.mark.parametrize("kind", KINDS)
def test_recursion_matches_enumeration(kind):
    for labels in (1, 2, 3):
        for row in random_problem(12, 5, labels, **KINDS[kind]).along(SCORES).rows:
            expected, actual = oracles.by_enumeration(*row[1:]), oracles.by_recursion(*row[1:])
            assert actual.log_z == pytest.approx(expected.log_z, rel=1e-13, abs=1e-13)
            if kind != "soft_bars":
                assert actual.best_path == expected.best_path
            for left, right in zip(actual[2:], expected[2:], strict=True):
                np.testing.assert_allclose(left, right, rtol=0, atol=1e-10)


def test_two_positions_worked_out_on_paper():
    # The paths 00, 01, 10 and 11 have masses 1*1*3, 1*2*1, 2*0*3 and 2*2*1.
    problem = Problem(
        emissions=torch.tensor([[[1.0, 2.0], [3.0, 1.0]]]).double().log(),
        transitions=torch.tensor([[1.0, 2.0], [0.0, 2.0]]).double().log(),
        tags=torch.tensor([[0, 1]]),
    )
    assert problem.log_z.item() == pytest.approx(math.log(9))
    assert problem.log_likelihood.item() == pytest.approx(math.log(2 / 9))
    assert problem.best_tags.tolist() == [[1, 1]]
    np.testing.assert_allclose(problem.marginals * 9, [[[5, 4], [3, 6]]])


@pytest.mark.parametrize("per_position", [False, True])
def test_gradients_match_finite_differences(per_position):
    problem = random_problem(4, 4, 3, torch.float64, per_position=per_position)
    weights, step = torch.tensor([1.0, -2.0, 3.0, 0.5]).double(), 1e-5
    cases = [
        (lambda p: p.log_z @ weights, problem.log_z_gradients(weights)),
        (lambda p: p.log_likelihood @ weights, problem.likelihood_gradients(weights)),
        (lambda p: (p.marginals * p.probe).sum(), problem.marginal_gradients()),
    ]
    for name, score in problem.scores.items():
        direction = torch.from_numpy(np.random.default_rng(1).standard_normal(score.shape))
        above, below = (replace(problem, **{name: score + s * direction}) for s in (step, -step))
        for value, gradients in cases:
            slope = (value(above) - value(below)).item() / (2 * step)
            assert (gradients[name] * direction).sum().item() == pytest.approx(slope, abs=1e-7)


@pytest.mark.parametrize("per_position", [False, True])
def test_tangents_match_finite_differences(per_position):
    problem = random_problem(4, 4, 3, torch.float64, per_position=per_position).along(SCORES)
    weights, step = torch.tensor([1.0, -2.0, 3.0, 0.5]).double(), 1e-5
    above, below = (
        replace(problem, **{n: problem.scores[n] + s * problem.directions[n] for n in SCORES})
        for s in (step, -step)
    )

    def assert_slope(value, expected):
        slope = (value(above) - value(below)) / (2 * step)
        torch.testing.assert_close(slope, expected, rtol=0, atol=1e-7)

    assert_slope(lambda p: p.log_z, problem.log_z_tangents)
    assert_slope(lambda p: p.log_likelihood, problem.likelihood_tangents)
    for name, product in problem.hessian_products(weights).items():
        assert_slope(lambda p, name=name: p.log_z_gradients(weights)[name], product)


def test_generators_make_the_inputs_that_they_promise():
    spared = random_problem(6, 9, 5, barred=0.6)
    assert spared.log_likelihood.isfinite().all() and (spared.transitions == -INF).any()
    blocked = random_problem(11, 5, 3, barred=0.4, spare_gold=False)
    assert (blocked.log_z == -INF).any() and (blocked.log_z.isfinite() & blocked.live.any(1)).any()
    assert blocked.emissions.isnan().any() and not blocked.live[2].any()
    share = comeback_problem(6, 4, torch.float32, fall=1, rise=2).marginals[:, :, -1]
    assert ((share > 0.2) & (share < 0.8)).all()
