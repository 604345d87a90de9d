"""torch.vmap gives what a loop over the samples gives, from the kernels."""

import pytest
import torch
from torch import func
from torch.utils._pytree import tree_map

from crf_torch import _native
from crf_torch import functional as F
from tests.compile.models import (
    EveryMethod,
    K,
    assert_same,
    make_batch,
    make_layer,
    one_number,
    seeded,
)

SAMPLES = 3


def stacked(items):
    return tree_map(lambda *each: torch.stack(each), *items)


def make_samples(device="cpu", batch_first=True):
    return [make_batch(2, 4, device, batch_first=batch_first, seed=n) for n in range(SAMPLES)]


def assert_as_a_loop(function, samples):
    mapped = seeded(torch.vmap(function, randomness="same"), *stacked(samples))
    assert_same(mapped, stacked([seeded(function, *sample) for sample in samples]))


@pytest.mark.parametrize("batch_first", [True, False])
def test_every_method_and_its_per_sample_gradients(device, batch_first):
    model = EveryMethod(make_layer(batch_first=batch_first)).to(device)

    def results(emissions, *others):
        def number(parameters, emissions):
            found = func.functional_call(model, parameters, (emissions, *others))
            return one_number(found), found

        return func.grad(number, (0, 1), has_aux=True)(dict(model.named_parameters()), emissions)

    assert_as_a_loop(results, make_samples(device, batch_first))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_per_sample_gradients_of_a_loss_come_from_the_kernels(device, without_reference, reduction):
    layer = make_layer().to(device)
    parameters = dict(layer.named_parameters())

    def likelihood(parameters, *sample):
        return func.functional_call(layer, parameters, (*sample[:3], reduction)).sum()

    samples = make_samples(device)
    actual = torch.vmap(func.grad(likelihood), (None, *[0] * 5))(parameters, *stacked(samples))
    loop = [torch.autograd.grad(likelihood(parameters, *x), layer.parameters()) for x in samples]
    assert_same(tuple(actual.values()), stacked(loop))


def test_samples_that_share_their_scores_make_one_batch(monkeypatch):
    layer, passes = make_layer(), []
    with _native.use_backend("native"):
        operator = _native.operators("chain", "cpu").forward_backward
        kernel = operator.default
        monkeypatch.setattr(operator, "default", lambda *x: passes.append(x[0].shape) or kernel(*x))
        torch.vmap(layer.loss)(*stacked(make_samples())[:3])
    assert passes == [(SAMPLES * 2, 4, K)]


@pytest.mark.parametrize("shape", [(K, K), (2, 3, K, K)], ids=["shared", "each"])
def test_an_ensemble_of_transitions_and_backward_outside(device, without_reference, shape):
    emissions, tags, mask, *_ = make_batch(2, 4, device)
    transitions = seeded(torch.randn, *shape, SAMPLES).to(device).requires_grad_()

    def results(transitions):
        likelihood = F.log_likelihood(emissions, tags, transitions, mask=mask)
        return likelihood, F.marginals(emissions, transitions, mask=mask)

    found = torch.vmap(results, -1)(transitions), stacked(map(results, transitions.unbind(-1)))
    assert_same(*((x, torch.autograd.grad(one_number(x), (emissions, transitions))) for x in found))


def test_nested_maps_and_no_samples():
    layer, (emissions, _, mask, *_) = make_layer(), stacked(make_samples())
    twice = torch.vmap(torch.vmap(layer.marginals))(emissions[:, :, None], mask[:, :, None])
    assert_same(twice[:, :, 0], stacked(map(layer.marginals, emissions, mask)))
    assert torch.vmap(layer.marginals)(emissions[:0], mask[:0]).shape == (0, 2, 4, K)


def test_an_upstream_gradient_that_pytorch_never_allocated(device):
    layer, (emissions, _, mask, *_) = make_layer().to(device), stacked(make_samples(device))
    signs = torch.vmap(layer.log_partition)(emissions, mask).sgn()
    assert torch.autograd.grad(signs.sum(), emissions)[0].count_nonzero() == 0


def test_samples_differ_if_asked_to():
    layer, emissions = make_layer(), torch.zeros(2, 1, 50, K)
    draw = torch.vmap(lambda each: layer.sample(each, 1), randomness="different")
    assert not torch.equal(*seeded(draw, emissions))


@pytest.mark.parametrize("transform", [func.grad, lambda f: f], ids=["grad", "values"])
@pytest.mark.parametrize(
    ("tag", "problem"),
    [(4, "position 2 of sequence 1: the transition 'O' -> 'I-é'"), (K, "tag 5 at position 2 of ")],
)
def test_bad_tags_are_named_with_their_sample(device, transform, tag, problem):
    layer = make_layer(validate=True).to(device)
    emissions = torch.zeros(SAMPLES, 2, 4, K, device=device)
    tags = torch.zeros(SAMPLES, 2, 4, dtype=torch.int64, device=device)
    tags[2, 1, 2] = tag
    with pytest.raises(ValueError, match=f"^in sample 2 of vmap, .*{problem}"):
        torch.vmap(transform(layer.loss))(emissions, tags)
    with pytest.raises(ValueError, match=problem):
        transform(layer.loss)(emissions[2], tags[2])


def test_a_gold_path_that_the_emissions_bar_is_no_error():
    emissions = torch.zeros(2, 1, 3, K)
    emissions[1, 0, 1, 0] = -torch.inf
    found = torch.vmap(make_layer())(emissions, torch.zeros(2, 1, 3, dtype=torch.int64))
    assert found.isneginf().tolist() == [False, True]
