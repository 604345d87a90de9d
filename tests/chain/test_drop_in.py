"""The layer replaces pytorch-crf's: the same calls, results, errors and checkpoints."""

import inspect
import re

import pytest
import torch

from crf_torch import CRF

from .problems import random_problem

torchcrf = pytest.importorskip("torchcrf")


def pair(labels, batch_first, device):
    torch.manual_seed(0)
    theirs = torchcrf.CRF(labels, batch_first)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = CRF(labels, batch_first)
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs.to(device)


def ragged_batch(labels, batch_first, device, **options):
    problem = random_problem(4, 9, labels, mask="none", **options)
    mask = torch.arange(9) < torch.tensor([[9], [1], [5], [8]])
    tensors = [tensor.to(device) for tensor in (problem.emissions, problem.tags, mask)]
    return tensors if batch_first else [tensor.transpose(0, 1) for tensor in tensors]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_likelihood_and_gradients(device, batch_first, reduction):
    emissions, tags, mask = ragged_batch(6, batch_first, device)
    results = []
    for layer in pair(6, batch_first, device):
        leaf = emissions.clone().requires_grad_()
        value = layer(emissions=leaf, tags=tags, mask=mask, reduction=reduction)
        value.sum().backward()
        results.append([value, leaf.grad, {n: p.grad for n, p in layer.named_parameters()}])
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5)


@pytest.mark.filterwarnings("ignore:where received a uint8")
@pytest.mark.parametrize("batch_first", [False, True])
def test_defaults_and_byte_masks(device, batch_first):
    emissions, tags, mask = ragged_batch(6, batch_first, device)
    ours, theirs = pair(6, batch_first, device)
    torch.testing.assert_close(ours(emissions, tags), theirs(emissions, tags))
    torch.testing.assert_close(ours(emissions, tags, mask.byte()), theirs(emissions, tags, mask))
    torch.testing.assert_close(ours(emissions, tags.int(), mask), theirs(emissions, tags, mask))
    assert ours.decode(emissions) == theirs.decode(emissions)
    decoded = ours.decode(emissions, mask=mask.byte())
    assert decoded == theirs.decode(emissions, mask)
    assert {type(tag) for path in decoded for tag in path} == {int}


@pytest.mark.parametrize("labels", [3, 20, 70])
def test_ties_break_the_same_way(device, labels):
    emissions, _, mask = ragged_batch(labels, True, "cpu", ties=True)
    ours, theirs = pair(labels, True, "cpu")
    theirs.load_state_dict({name: value.round() for name, value in theirs.state_dict().items()})
    ours.load_state_dict(theirs.state_dict())
    decoded = ours.to(device).decode(emissions.to(device), mask.to(device))
    assert decoded == theirs.decode(emissions, mask)


def test_seeded_weights_and_random_state():
    results = []
    for kind in (CRF, torchcrf.CRF):
        torch.manual_seed(7)
        layer = kind(5)
        first = [parameter.detach().clone() for parameter in layer.parameters()]
        layer.reset_parameters()
        results.append([first, list(layer.parameters()), torch.rand(3)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_checkpoints_load_both_ways(tmp_path):
    for source, target in ((torchcrf.CRF(4), CRF(4)), (CRF(4), torchcrf.CRF(4))):
        torch.save(source.state_dict(), tmp_path / "crf.pt")
        target.load_state_dict(torch.load(tmp_path / "crf.pt"), strict=True)
        assert list(target.state_dict()) == list(source.state_dict())
        torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("arguments", [(5,), (5, True)])
def test_repr_and_attributes(arguments):
    ours, theirs = CRF(*arguments), torchcrf.CRF(*arguments)
    assert repr(ours) == repr(theirs)
    assert (ours.num_tags, ours.batch_first) == (theirs.num_tags, theirs.batch_first)


@pytest.mark.parametrize("method", ["__init__", "forward", "decode", "reset_parameters"])
def test_signatures_only_add_keywords(method):
    def positional(kind):
        parameters = inspect.signature(getattr(kind, method)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(CRF) == positional(torchcrf.CRF)


EMISSIONS, TAGS = torch.zeros(2, 4, 3), torch.zeros(2, 4, dtype=torch.int64)
# Each mistake, and the offending value that its message shows.
MISTAKES = {
    "no_tags": (lambda kind: kind(0), "0"),
    "negative_tags": (lambda kind: kind(-2), "-2"),
    "emission_rank": (lambda kind: kind(3)(EMISSIONS[0], TAGS), "(4, 3)"),
    "emission_rank_in_decode": (lambda kind: kind(3).decode(EMISSIONS[None]), "(1, 2, 4, 3)"),
    "label_count": (lambda kind: kind(5)(EMISSIONS, TAGS), "3"),
    "label_count_in_decode": (lambda kind: kind(5).decode(EMISSIONS), "3"),
    "tag_shape": (lambda kind: kind(3)(EMISSIONS, TAGS.T), "(4, 2)"),
    "mask_shape": (lambda kind: kind(3)(EMISSIONS, TAGS, TAGS.T == 0), "(4, 2)"),
    "mask_shape_in_decode": (lambda kind: kind(3).decode(EMISSIONS, TAGS[:, :2] == 0), "(2, 2)"),
    "reduction": (lambda kind: kind(3)(EMISSIONS, TAGS, reduction="average"), "average"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_same_mistakes_raise_the_same_exception(device, mistake):
    make_mistake, value = MISTAKES[mistake]
    with pytest.raises(ValueError):
        make_mistake(torchcrf.CRF)
    with pytest.raises(ValueError, match=re.escape(value)):
        make_mistake(CRF)
