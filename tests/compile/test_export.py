"""torch.export: a program serves any batch size and length, here and in a fresh process."""

import subprocess
import sys
from functools import cache

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim, export

from tests.compile.models import (
    EveryMethod,
    assert_same,
    best_by_enumeration,
    make_batch,
    make_layer,
    seeded,
    with_gradients,
)


def exported(model, **options):
    # Pair marginals have length - 1 steps, and export sets sizes of 0 and 1 apart.
    tokens = {0: Dim("batch"), 1: Dim("length", min=3 if model.pairs else 0)}
    shapes = *[tokens] * 4, {0: Dim("spans")}
    device = model.crf.transitions.device
    return export(model, tuple(make_batch(6, 4, device)), dynamic_shapes=shapes, **options)


@cache
def every_method(device, pairs=False):
    model = EveryMethod(make_layer(), pairs=pairs).to(device)
    program = exported(model)
    return model, program, program.module()


CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(1, 1), (2, 6), (9, 3)])
def test_an_exported_decoder_is_right_at_other_sizes(device, shape):
    model, _, module = every_method(device)
    batch = make_batch(*shape, device, seed=1)
    expected = best_by_enumeration(model.crf, batch.emissions.cpu(), batch.mask.cpu())
    results = module(*batch._replace(allowed=torch.ones_like(batch.allowed)))
    assert results["viterbi"].tags.tolist() == expected.tolist()
    assert results["topk"].tags[0].tolist() == expected.tolist()


@pytest.mark.parametrize("shape", [(2, 7), (1, 1), (0, 3), (3, 0)])
def test_every_method_and_its_gradient(shape):
    model, _, module = every_method(CPU)
    batch = make_batch(*shape)
    assert_same(with_gradients(module, module, batch), with_gradients(model, model, batch))


def forward_over_reverse(loss, emissions, direction):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(emissions, direction)
        return forward_ad.unpack_dual(torch.autograd.grad(loss(dual), dual)[0]).tangent


def double_backward(loss, emissions, direction):
    (gradient,) = torch.autograd.grad(loss(emissions), emissions, create_graph=True)
    return torch.autograd.grad(gradient, emissions, direction)[0]


@pytest.mark.parametrize("product", [forward_over_reverse, double_backward])
def test_an_exported_loss_keeps_its_second_derivative(product):
    model, _, module = every_method(CPU)
    emissions, *others = make_batch(2, 3)
    direction = make_batch(2, 3, seed=1).emissions.detach().nan_to_num()
    actual, expected = (
        product(lambda x, each=each: each(x, *others)["loss"], emissions, direction)
        for each in (module, model)
    )
    assert expected.abs().max() > 0.01
    assert_same(actual, expected)


def test_a_program_keeps_the_check_of_its_constraints():
    batch = make_batch(2, 3)
    batch.tags[:] = 4
    with pytest.raises(ValueError, match="'I-é' cannot start a sequence"):
        every_method(CPU)[2](*batch)


@pytest.mark.slow
def test_strict_export_and_decompositions():
    model, batch = EveryMethod(make_layer()), make_batch(2, 7)
    program = exported(model, strict=True).run_decompositions()
    assert "transformed" not in str(program.graph), "inference would pay for gradients"
    assert_same(seeded(program.module(), *batch), seeded(model, *batch))


LOADER = """
import sys
import torch
from crf_torch import CRF

assert "torch._dynamo" not in sys.modules
folder = sys.argv[1]
module, batch = torch.export.load(f"{folder}/model.pt2").module(), torch.load(f"{folder}/batch.pt")
torch.manual_seed(0)
results = module(*batch)
results["viterbi"], results["topk"] = results["viterbi"]._asdict(), results["topk"]._asdict()
torch.save(results, f"{folder}/results.pt")
"""


@pytest.mark.slow
def test_a_saved_program_runs_in_a_fresh_process(tmp_path):
    model, program, _ = every_method(CPU, pairs=True)
    batch = make_batch(7, 9)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(tuple(batch), tmp_path / "batch.pt")
    subprocess.run([sys.executable, "-c", LOADER, tmp_path], check=True, timeout=300)
    expected = seeded(model, *batch)
    expected |= {name: expected[name]._asdict() for name in ("viterbi", "topk")}
    assert_same(torch.load(tmp_path / "results.pt"), expected)
