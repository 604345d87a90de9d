"""The raw operators check their own arguments, and leave the thread as they found it."""

import pytest
import torch

from crf_torch import _native

from . import contract
from .contract import Inputs
from .problems import random_problem

pytestmark = contract.kernels_only


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int64)


CHAIN = {
    "emissions": torch.zeros(2, 4, 3),
    "transitions": torch.zeros(3, 3),
    "start": torch.zeros(3),
    "end": None,
    "mask": None,
    "offsets": None,
    "time_major": False,
}
EXTRAS = {"tags": None, "weights": None, "factor": 1.0, "reduce": False, "wanted": 2}
PACKED = {"emissions": torch.zeros(8, 3), "offsets": torch.tensor([0, 5, 8])}


@pytest.fixture
def call(device):
    operators = _native.operators("chain", device)

    def run(name, **changes):
        given = CHAIN | (EXTRAS if name == "forward_backward" else {}) | changes
        values = [v.to(device) if torch.is_tensor(v) else v for v in given.values()]
        return getattr(operators, name)(*values)

    return run


def test_the_arguments_that_other_tests_spoil_are_valid(call):
    log_3 = torch.tensor(3.0).log().item()
    assert call("forward_backward")[0].tolist() == pytest.approx([4 * log_3] * 2)
    assert call("forward_backward", **PACKED)[0].tolist() == pytest.approx([5 * log_3, 3 * log_3])
    assert call("viterbi", **PACKED)[0].tolist() == [0] * 8


BAD_CHAINS = [
    ("emissions", {"emissions": torch.zeros(8, 3)}),
    ("emissions", {"emissions": torch.zeros(())}),
    ("emissions", {"emissions": integers(2, 4, 3)}),
    ("emissions", {"emissions": torch.zeros(2, 4, 3).double()}),
    ("emissions", {"offsets": PACKED["offsets"]}),
    ("labels", {"emissions": torch.zeros(2, 4, 0), "transitions": torch.zeros(0, 0)}),
    ("labels", {"emissions": torch.zeros(1, 1, 8193)}),
    ("transitions", {"transitions": torch.zeros(2, 3)}),
    ("transitions", {"transitions": torch.zeros(9)}),
    ("transitions", {"transitions": torch.zeros(2, 2, 3, 3)}),
    ("transitions", {"transitions": torch.zeros(4, 1, 3, 3), "time_major": True}),
    ("transitions", {"transitions": torch.zeros(2, 3, 3, 3), **PACKED}),
    ("transitions", {"transitions": torch.zeros(6, 3, 3), **PACKED}),
    ("transitions", {"transitions": torch.zeros(8, 3, 3)}),
    ("float32", {"emissions": integers(2, 4, 3), "transitions": integers(3, 3), "start": None}),
    ("start", {"start": torch.zeros(2)}),
    ("start", {"start": torch.zeros(3).half()}),
    ("end", {"end": torch.zeros(3, 1)}),
    ("end", {"end": torch.zeros(3).double()}),
    ("mask", {"mask": torch.ones(2, 3).bool()}),
    ("mask", {"mask": torch.ones(2, 4)}),
    ("mask", {"mask": torch.ones(2, 4).bool(), **PACKED}),
    ("offsets", PACKED | {"offsets": PACKED["offsets"].int()}),
    ("offsets", PACKED | {"offsets": PACKED["offsets"][None]}),
    ("offsets", PACKED | {"offsets": integers(0)}),
    ("time-major", PACKED | {"time_major": True}),
]
BAD_EXTRAS = [
    ("tags", {"tags": integers(2, 3)}),
    ("tags", {"tags": integers(2, 4).int()}),
    ("weights", {"weights": torch.ones(1)}),
    ("weights", {"weights": torch.ones(2).half()}),
    ("wanted", {"wanted": 3}),
    ("wanted", {"wanted": -1}),
]


@pytest.mark.parametrize("name", ["forward_backward", "viterbi"])
def test_bad_shapes_and_dtypes(call, name):
    for word, changes in BAD_CHAINS + (BAD_EXTRAS if name == "forward_backward" else []):
        with pytest.raises(ValueError, match=word):
            call(name, **changes)


@pytest.mark.parametrize("offsets", [[0, 5, 9], [0, 5, 7], [1, 5, 8], [0, -1, 8], [0, 2**40, 8]])
@contract.cpu_kernels_only
def test_bad_offsets(call, offsets):
    for name in ("forward_backward", "viterbi"):
        with pytest.raises(ValueError, match="offsets"):
            call(name, **PACKED | {"offsets": torch.tensor(offsets)})


@pytest.mark.parametrize("backend", contract.CUDA_BACKENDS)
@pytest.mark.parametrize(
    ("offsets", "spoilt"),
    [([0, 5, 9], [False, True]), ([0, -1, 8], [True, True]), ([0, 2**40, 8], [True, True])],
)
def test_offsets_out_of_range_give_nan_where_raising_would_synchronise(call, offsets, spoilt):
    for transitions in (torch.zeros(3, 3), torch.zeros(8, 3, 3)):
        given = PACKED | {"offsets": torch.tensor(offsets), "transitions": transitions}
        assert call("forward_backward", **given)[0].isnan().tolist() == spoilt
        assert call("viterbi", **given)[1].isnan().tolist() == spoilt


def test_weights_and_factor_scale_the_gradients(call):
    problem = random_problem(4, 5, 3)
    weights = contract.uneven_weights(problem)
    given = problem.scores | {"mask": problem.mask, "tags": problem.tags, "factor": -0.5}
    values, *gradients = call("forward_backward", **given, weights=weights.float())
    contract.assert_close(values, -0.5 * problem.log_likelihood, 1e-5, "values")
    expected = problem.likelihood_gradients(-0.5 * weights)
    actual = dict(zip(problem.scores, gradients, strict=True))
    contract.assert_gradients(problem, actual, expected, weights, "values")


def surviving_denormals():
    """How many of many denormals outlive an addition that is spread over every thread."""
    denormals = torch.ones(2**17, dtype=torch.int32).view(torch.float32)
    return int((denormals + denormals).view(torch.int32).count_nonzero())


@pytest.mark.parametrize("flush", [False, True])
@contract.cpu_kernels_only
def test_the_floating_point_mode_is_restored(device, threads, flush):
    assert surviving_denormals() == 2**17
    problem = random_problem(37, 90, 9)
    inputs = Inputs(problem, device)
    torch.set_flush_denormal(flush)
    try:
        before = surviving_denormals()
        contract.check_likelihood(problem, inputs)
        contract.check_viterbi(problem, inputs)
        assert surviving_denormals() == before
    finally:
        torch.set_flush_denormal(False)
