"""Training on sequences in which some labels are unknown."""

import pytest
import torch

from tests.training.engine_problems import KINDS, METHODS, Case, problem_of
from tests.training.test_engines import TOLERANCES, assert_close, expected_results, results

CASES = [
    *(Case(kind, 3, unknown=True, valued=True, ignored=True, fixed=True) for kind in KINDS),
    Case("mixed", 1, unknown=True),
    Case("plain", 23, unknown=True, batch_size=7),
    Case("mixed", 33, (2, 5, 0, 3), unknown=True, batch_size=1),
    *(Case(kind, 4, (2, 6, 0, 5, 3), unknown=True, extreme=True) for kind in ("plain", "mixed")),
    Case("mixed", 4, unknown=True, steep=True, rate=0.02),
    Case("edges", 3, (2, 70, 1), unknown=True, rate=0.002),
]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_engine_agrees_with_the_dense_computation(device, case, method):
    is_hard = case.extreme or case.steep or max(case.lengths) > 64
    tolerance = TOLERANCES[torch.float32] * (10 if is_hard else 1)
    assert_close(
        results(problem_of(case), method, device), expected_results(case, method), tolerance
    )
