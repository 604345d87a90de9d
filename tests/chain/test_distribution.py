"""The distribution class against enumeration, and the functions against the layer."""

import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from crf_torch import CRF
from crf_torch import functional as F
from crf_torch.distributions import LinearChain

from .enumerated import Enumerated


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def make_layer(device="cpu", batch_first=True):
    layer = CRF(3, batch_first).double()
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data = randn(*parameter.shape, seed=seed + 1)
    return layer.to(device)


def scores_of(layer):
    return layer.transitions, layer.start_transitions, layer.end_transitions


@pytest.mark.parametrize("batch_first", [True, False])
def test_log_prob_and_its_gradient_match_enumeration(device, batch_first):
    layer = make_layer(device, batch_first)
    emissions = randn(1, 4, 3).to(device).requires_grad_()
    mask = torch.tensor([[True, False, True, True]], device=device)
    laid = (emissions, mask) if batch_first else (emissions.transpose(0, 1), mask.T)
    distribution = layer.distribution(*laid)
    truth = Enumerated(layer, emissions[mask])
    paths = torch.tensor([[(a, -7, b, c)] for a, b, c in truth.scores], device=device)
    expected = torch.stack(list(truth.scores.values())).to(device) - truth.log_z.to(device)

    assert (distribution.batch_shape, distribution.event_shape) == ((1,), (4,))
    assert_close(distribution.log_prob(paths)[:, 0], expected)
    assert_close(distribution.log_prob(paths[5]), expected[5:6])
    assert_close(distribution.log_prob(paths[:, 0]), expected)  # the batch of 1 broadcasts
    weights, sources = randn(27).to(device), [emissions, *layer.parameters()]
    found = torch.autograd.grad(distribution.log_prob(paths)[:, 0] @ weights, sources)
    assert_close(found, torch.autograd.grad(expected @ weights, sources))
    assert distribution.entropy().item() == pytest.approx(truth.entropy())
    assert tuple(distribution.mode[mask].tolist()) == truth.ranked[0]


def test_samples_follow_log_prob(device):
    layer, emissions = make_layer(device), randn(3, 3).to(device)
    generator = torch.Generator(device).manual_seed(0)
    samples = LinearChain(emissions, *scores_of(layer)).sample((20, 100), generator=generator)
    assert samples.shape == (20, 100, 3)
    counts = Counter(map(tuple, samples.flatten(0, 1).tolist()))
    for path, chance in Enumerated(layer, emissions).chances.items():
        assert abs(counts[path] - 2000 * chance) < 4 * math.sqrt(2000 * chance) + 1


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (0,)])
@pytest.mark.parametrize("per_position", [False, True])
def test_any_batch_shape_gives_the_results_of_the_functions(batch, per_position):
    emissions, start, mask = randn(*batch, 4, 3), randn(3), randn(*batch, 4, seed=1) < 1
    transitions = randn(*batch, 3, 3, 3) if per_position else randn(3, 3)
    distribution = LinearChain(emissions, transitions, start, mask=mask)
    flat = transitions.view(-1, 3, 3, 3) if per_position else transitions
    rest, rows = (flat, start, None, mask.view(-1, 4)), emissions.view(-1, 4, 3)

    for name, shape in {
        "log_partition": (),
        "entropy": (),
        "marginals": (4, 3),
        "pair_marginals": (3, 3, 3),
    }.items():
        expected = getattr(F, name)(rows, *rest).reshape((*batch, *shape))
        assert_close(getattr(distribution, name)(), expected)
    tags, scores = distribution.topk(2)
    assert_close(tags, F.topk(rows, 2, *rest).tags.view(2, *batch, 4))
    assert_close(tags[0], distribution.mode)
    assert_close(distribution.log_prob(tags), scores - distribution.log_partition())
    assert distribution.sample().shape == (*batch, 4)

    wider = distribution.expand((2, *batch))
    assert wider.batch_shape == (2, *batch)
    assert_close(wider.log_prob(tags), distribution.log_prob(tags))


def test_many_paths_keep_their_precision_beside_a_large_log_z():
    emissions = randn(2, 300, 3, dtype=torch.float32) * 8 + 1e4
    distribution = LinearChain(emissions, randn(3, 3, dtype=torch.float32))
    tags = distribution.topk(2).tags
    one_by_one = torch.stack([distribution.log_prob(path) for path in tags])
    assert_close(distribution.log_prob(tags), one_by_one, rtol=0, atol=1e-4)


@pytest.mark.parametrize("paths", [1, 2])
def test_paths_that_are_barred_missing_or_out_of_range(paths):
    transitions = torch.tensor([[0, -math.inf], [0, 0]])
    distribution = LinearChain(torch.zeros(2, 2), transitions, validate_args=True)

    def log_prob(*path):
        return distribution.log_prob(torch.tensor([path] * paths)).tolist()

    assert log_prob(1, 0) == pytest.approx([-math.log(3)] * paths)
    assert log_prob(0, 1) == log_prob(0, -100) == [-math.inf] * paths
    with pytest.raises(ValueError, match=r"Tags\(0 to 1, or -100\)"):
        log_prob(0, 2)
    with pytest.raises(ValueError, match="event_shape"):
        log_prob(0, 0, 0)
    with pytest.raises(ValueError, match="must be integers"):
        log_prob(0.0, 0.0)


def test_a_sequence_with_no_path_has_no_mode(device):
    emissions = torch.tensor([[[0.0, 1.0]] * 2, [[0.0, 1.0], [-math.inf] * 2]], device=device)
    distribution = LinearChain(emissions, torch.zeros(2, 2, device=device))
    assert distribution.mode.tolist() == [[1, 1], [-100, -100]]


def test_bad_shapes_are_named():
    with pytest.raises(TypeError, match=r"pass \(3,\)"):
        LinearChain(randn(2, 3), randn(3, 3)).sample(3)
    with pytest.raises(ValueError, match=r"\[\.\.\., T, K\], got shape \(3,\)"):
        LinearChain(randn(3), randn(3, 3))
    with pytest.raises(ValueError, match=r"mask must have the batch shape of the emissions, \(2,"):
        LinearChain(randn(2, 3, 4, 3), randn(3, 3), mask=torch.ones(3, 2, 4))


def test_the_functions_give_the_results_of_the_layer():
    layer, emissions, mask = make_layer(), randn(2, 4, 3), randn(2, 4) < 0.5
    rest = (*scores_of(layer), mask)
    tags, spans = layer.viterbi(emissions, mask).tags, torch.tensor([[1, 0, 3]])
    allowed = (randn(2, 4, 3) < 0) | (torch.arange(3) == 0)
    for name, arguments in {
        "entropy": (),
        "pair_marginals": (),
        "topk": (3,),
        "span_log_probability": (tags, spans),
    }.items():
        expected = getattr(layer, name)(emissions, *arguments, mask)
        assert_close(getattr(F, name)(emissions, *arguments, *rest), expected)
    expected = layer.partial_log_likelihood(emissions, allowed, mask, "none")
    assert_close(F.partial_log_likelihood(emissions, allowed, *rest), expected)
    first, second = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = layer.sample(emissions, 9, mask, generator=first)
    assert_close(F.sample(emissions, 9, *rest, generator=second), expected)
