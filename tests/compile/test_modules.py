"""The layer inside a model: half precision, copies, the meta device and several processes."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import FlopCounterMode

from crf_torch import CRF, Constraints
from tests.compile import worker
from tests.compile.models import (
    LABELS,
    EveryMethod,
    K,
    assert_same,
    make_batch,
    make_layer,
    seeded,
    with_gradients,
)

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])


@halves
def test_half_inputs_under_autocast_are_computed_in_float32(device, dtype):
    narrow, batch = EveryMethod(make_layer()).to(device, dtype), make_batch(2, 4, device)
    wide, emissions = copy.deepcopy(narrow).float(), batch.emissions.to(dtype)
    with torch.autocast(device.type, dtype):
        results, gradients = with_gradients(narrow, narrow, batch._replace(emissions=emissions))
    expected = with_gradients(wide, wide, batch._replace(emissions=emissions.float()))
    assert_same(results, expected[0])
    assert {each.dtype for each in gradients} == {dtype}
    rounding = 16 * torch.finfo(dtype).eps  # each method's share is rounded, and then their sum
    for actual, exact in zip(gradients, expected[1], strict=True):
        torch.testing.assert_close(actual.float(), exact, rtol=rounding, atol=rounding)


def test_a_loss_scale_reaches_gradients_that_float16_would_lose(device):
    layer, tags = CRF(2).to(device), torch.zeros(1, 1, dtype=torch.int64, device=device)
    emissions = torch.tensor([[[0, -20]]], dtype=torch.float16, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(layer.loss(emissions, tags) * 2**16, emissions)
    with FlopCounterMode(display=False):  # any mode takes the way that a graph does
        (actual,) = torch.autograd.grad(layer.loss(emissions, tags) * 2**16, emissions)
    assert expected[0, 0, 1] > 1e-4 and torch.equal(actual, expected)


def test_forward_mode_under_a_dispatch_mode(device):
    layer, (emissions, tags, mask, *_) = make_layer().to(device), make_batch(2, 4, device)

    def slope():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(emissions, emissions.detach().nan_to_num())
            return forward_ad.unpack_dual(layer.loss(dual, tags, mask)).tangent

    expected = slope()
    with FlopCounterMode(display=False):
        assert_same(slope(), expected)


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def on_meta():
    with torch.device("meta"):
        return CRF(K, True, constraints=Constraints.from_labels(LABELS), validate=True)


def by_to_empty(layer):
    clone = on_meta().to_empty(device=layer.transitions.device)
    clone.load_state_dict(layer.state_dict())
    return clone


def by_assignment(layer):
    clone = copy.deepcopy(on_meta())
    clone.load_state_dict(layer.state_dict(), assign=True)
    return clone


@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        pytest.param(lambda layer: pickle.loads(pickle.dumps(layer)), id="pickle"),
        through_torch_save,
        by_to_empty,
        by_assignment,
    ],
)
@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_a_remade_layer_keeps_its_weights_and_constraints(device, remake):
    model, batch = EveryMethod(make_layer(validate=True)).to(device), make_batch(2, 4, device)
    expected = with_gradients(model, model, batch)
    clone = EveryMethod(remake(model.crf))
    assert_same(with_gradients(clone, clone, batch), expected)
    with pytest.raises(ValueError, match="'I-é' cannot start a sequence"):
        clone.crf(batch.emissions, torch.full_like(batch.tags, 4), batch.mask)


def test_meta_tensors_get_the_shapes_and_dtypes_of_real_ones():
    def described(model, device):
        found = with_gradients(model, model, make_batch(2, 4, device))
        assert {each.device.type for each in tree_leaves(found)} == {device}
        return tree_map(lambda each: (each.shape, each.dtype), found)

    assert described(EveryMethod(on_meta()), "meta") == described(EveryMethod(make_layer()), "cpu")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_pair_marginals_can_be_traced():
    layer = make_layer().requires_grad_(False)
    example, other = (make_batch(2, 4, seed=seed) for seed in (0, 1))
    traced = torch.jit.trace(
        lambda emissions, mask: layer.pair_marginals(emissions, mask),
        (example.emissions, example.mask),
    )
    arguments = other.emissions, other.mask
    assert_same(traced(*arguments), layer.pair_marginals(*arguments))


@pytest.mark.slow
def test_distributed_data_parallel_averages_the_gradients(tmp_path):
    command = [sys.executable, "-m", worker.__name__, tmp_path]
    root = Path(__file__).resolve().parents[2]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    def mean_loss(step):
        return sum(model(*worker.batch_of(rank, step)) for rank in range(2)) / 2

    model = seeded(worker.Model)
    worker.train(model, mean_loss)
    assert not torch.allclose(model.crf.transitions, make_layer().transitions, atol=1e-3)
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())
