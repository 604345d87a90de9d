"""Few long sequences: errors must not build up, nor arise where CUDA splits time into chunks.

The reference loops over time in Python and has no chunks, so it takes only the first test.
"""

from dataclasses import replace
from functools import cache

import pytest
import torch

from . import contract
from .contract import Inputs, check, kernels_only
from .problems import INF, comeback_problem, random_problem

LENGTH = 1100

KINDS = {
    "gaps_longer_than_a_chunk": {"mask": "runs"},
    "per_position": {"per_position": True},
    "ties": {"ties": True},
    "barred_ties": {"ties": True, "barred": 0.5},
    "barred": {"barred": 0.5},
    "soft_bars": {"barred": 0.5, "bar": -1e4, "spare_gold": False},
    "steep": {"scale": 30.0},
    "huge": {"scale": 1e4},
    "offset": {"offset": 1e5},
}


def test_errors_do_not_build_up(device):
    check(random_problem(2, LENGTH, 4, scale=3.0, barred=0.2), device)


@pytest.mark.parametrize("kind", KINDS)
@kernels_only
def test_kinds_of_input(device, kind):
    check(random_problem(2, LENGTH, 4, **KINDS[kind]), device)


@pytest.mark.parametrize(
    ("batch", "length", "labels", "dtype", "layout"),
    [
        (1, 1024, 8, torch.float32, "batch_first"),
        (3, 1025, 2, torch.float64, "time_major"),
        (4, 1200, 3, torch.float32, "packed"),
        (1, 1030, 9, torch.bfloat16, "batch_first"),
        (1, 1030, 17, torch.float32, "batch_first"),
    ],
)
@kernels_only
def test_sizes_and_layouts(device, batch, length, labels, dtype, layout):
    check(random_problem(batch, length, labels, dtype, mask="runs"), device, layout)


@kernels_only
def test_ten_thousand_positions(device):
    problem = random_problem(1, 10_000, 5, mask="none")
    inputs = Inputs(problem, device)
    contract.check_likelihood(problem, inputs)
    contract.check_viterbi(problem, inputs)


@cache
def nearly_empty_rows():
    problem = random_problem(4, LENGTH, 3, mask="none", per_position=True)
    mask = torch.zeros_like(problem.live)
    for row, positions in enumerate([[0, LENGTH - 1], [LENGTH - 1], [255, 256, 511, 768], []]):
        mask[row, positions] = True
    return replace(problem, mask=mask)


@kernels_only
def test_rows_with_only_a_few_live_positions(device):
    check(nearly_empty_rows(), device)


@cache
def closed_rows():
    problem = random_problem(3, LENGTH, 3, mask="none").edited("transitions", (0, 1), -INF)
    problem = problem.edited("tags", ..., 2).edited("emissions", (0, 1000), -INF)
    # Position 511 allows only tag 0 and position 512 only tag 1, so neither half is closed alone.
    only = torch.eye(3).log()
    return problem.edited("emissions", (1, 511), only[0]).edited("emissions", (1, 512), only[1])


@kernels_only
def test_rows_that_lose_their_last_path_late(device):
    assert closed_rows().log_z.isfinite().tolist() == [False, False, True]
    check(closed_rows(), device)


@pytest.mark.parametrize(
    ("fall", "rise", "mirrored"), [(1, 1, False), (500, 500, False), (500, 1, True)]
)
@kernels_only
def test_a_lost_label_draws_level_much_later(device, fall, rise, mirrored):
    problem = comeback_problem(
        LENGTH, 3, torch.float32, fall=fall, rise=rise, deficits=(40, 110, 900), mirrored=mirrored
    )
    check(problem, device)


@kernels_only
def test_tags_of_minus_100(device):
    problem = random_problem(2, LENGTH, 4, mask="runs")
    inputs = Inputs(problem, device)
    inputs.chain = inputs.chain._replace(mask=None)
    inputs.tags = inputs.tags.masked_fill(~inputs.live, -100)
    contract.check_reduction(problem, inputs, "token_mean")
