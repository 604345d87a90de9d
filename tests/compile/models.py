"""A module that calls every method of the layer, and seeded batches for it.

tests/chain holds the eager results to enumeration. Here they are what other modes must give.
"""

import itertools
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from crf_torch import CRF, Constraints

LABELS = ["O", 'B-"a"\n', 'I-"a"\n', "B-é", "I-é"]  # names that generated code must quote
K = len(LABELS)


class Batch(NamedTuple):
    emissions: torch.Tensor
    tags: torch.Tensor
    mask: torch.Tensor
    allowed: torch.Tensor
    spans: torch.Tensor


def make_batch(sequences, length, device="cpu", *, batch_first=True, seed=0):
    """The tags keep to BIO, and `allowed` to them. Masked emissions are NaN."""
    generator = torch.Generator().manual_seed(seed)
    shape = (sequences, length) if batch_first else (length, sequences)
    mask = torch.rand(shape, generator=generator) < 0.8
    emissions = torch.randn(*shape, K, generator=generator).masked_fill(~mask[..., None], torch.nan)
    tags = torch.tensor([0, 1, 3])[torch.randint(3, shape, generator=generator)]
    allowed = (torch.rand(*shape, K, generator=generator) < 0.6).scatter(2, tags[..., None], True)
    spans = torch.tensor([[b, length // 2, length] for b in range(sequences)]).long().view(-1, 3)
    others = (each.to(device) for each in (tags, mask, allowed, spans))
    return Batch(emissions.to(device).requires_grad_(), *others)


def make_layer(*, constrained=True, batch_first=True, validate=False):
    constraints = Constraints.from_labels(LABELS) if constrained else None
    layer = CRF(K, batch_first, constraints=constraints, validate=validate)
    generator = torch.Generator().manual_seed(0)
    shapes = {name: each.shape for name, each in layer.named_parameters()}
    layer.load_state_dict({n: torch.randn(s, generator=generator) for n, s in shapes.items()})
    return layer


class EveryMethod(nn.Module):
    def __init__(self, crf, *, pairs=True):
        super().__init__()
        self.crf, self.pairs = crf, pairs

    def forward(self, emissions, tags, mask, allowed, spans):
        crf = self.crf
        return {
            "loss": crf.loss(emissions, tags, mask),
            "likelihoods": crf(emissions, tags, mask, "none"),
            "partial": crf.partial_log_likelihood(emissions, allowed, mask, "token_mean"),
            "log_partition": crf.log_partition(emissions, mask),
            "marginals": crf.marginals(emissions, mask),
            "pairs": crf.pair_marginals(emissions, mask) if self.pairs else (),
            "spans": crf.span_log_probability(emissions, tags, spans, mask),
            "entropy": crf.entropy(emissions, mask),
            "viterbi": crf.viterbi(emissions, mask, allowed=allowed),
            "topk": crf.topk(emissions, 3, mask),
            "samples": crf.sample(emissions, 2, mask),
        }


def one_number(results):
    """It depends on every finite result, each with its own upstream gradient."""
    floats = [each for each in tree_leaves(results) if each.is_floating_point()]
    return sum((n + each.nan_to_num(neginf=0)).sin().sum() for n, each in enumerate(floats))


def seeded(function, *arguments):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return function(*arguments)


def with_gradients(function, module, batch):
    """The results, and the gradients of the emissions and of the module's parameters."""
    results = seeded(function, *batch)
    return results, torch.autograd.grad(one_number(results), [batch[0], *module.parameters()])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def best_by_enumeration(layer, emissions, mask):
    """Each sequence's best path under BIO, with -100 where masked."""
    start, end, transitions = (
        each.tolist()
        for each in (layer.start_transitions, layer.end_transitions, layer.transitions)
    )

    def is_legal(path):  # an I- tag is its B- tag plus one
        pairs = itertools.pairwise((0, *path))
        return all(before in (tag - 1, tag) for before, tag in pairs if tag in (2, 4))

    def best(rows):
        def score(path):
            states = sum(row[tag] for row, tag in zip(rows, path, strict=True))
            edges = sum(transitions[i][j] for i, j in itertools.pairwise(path))
            return states + edges + start[path[0]] + end[path[-1]]

        return max(filter(is_legal, itertools.product(range(K), repeat=len(rows))), key=score)

    tags = torch.full(mask.shape, -100)
    for b, live in enumerate(mask):
        if live.any():
            tags[b, live] = torch.tensor(best(emissions[b, live].tolist()))
    return tags
