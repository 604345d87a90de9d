"""What SparseCRF says of its distribution over paths, against enumeration."""

import math
from itertools import pairwise, product

import pytest
import torch

from crf_torch import Constraints, SparseBatch, SparseCRF
from crf_torch.sparse import runs

SEQUENCES = [[[0, 1], [2], [1]], [], [[2]], [[1], [0, 2]]]
BATCH = SparseBatch.from_lists(SEQUENCES)
BIO = Constraints.from_labels(["O", "B", "I"])
ALLOWED = torch.tensor([[1, 1, 1], [0, 1, 1], [1, 1, 1], [1, 0, 1], [0, 1, 1], [1, 1, 1]]).bool()


def model_of(edges):
    model = SparseCRF(3, 3, edges=edges, constraints=BIO).double()
    generator = torch.Generator().manual_seed(0)
    for weights in model.parameters():
        weights.detach().normal_(std=0.5, generator=generator)
    return model


def enumerated(model, allowed):
    """For each sequence, the score of every path that is left."""
    rows, transitions = model.weight.view(3, -1).tolist(), model.transitions.tolist()
    for tokens, flags in zip(SEQUENCES, BATCH.split(allowed), strict=True):
        scores = {}
        for path in product(*(row.nonzero()[:, 0].tolist() for row in flags)):
            if (0, 2) in pairwise((0, *path)):
                continue
            scores[path] = sum(rows[a][j] for t, j in enumerate(path) for a in tokens[t])
            for t, (i, j) in enumerate(pairwise(path), 1):
                edges = [rows[a][3 + 3 * i + j] for a in tokens[t] if len(rows[a]) > 3]
                scores[path] += transitions[i][j] + sum(edges)
        yield scores


def log_z(scores):
    return math.log(sum(map(math.exp, scores.values())))


@pytest.mark.parametrize("is_forced", [False, True])
@pytest.mark.parametrize("edges", [False, True])
@torch.no_grad()
def test_each_method_matches_enumeration(device, monkeypatch, edges, is_forced):
    monkeypatch.setattr(runs, "CPU_BYTES", 1)  # with edges, each sequence is a run
    model, batch = model_of(edges).to(device), BATCH.to(device)
    forced = {"allowed": ALLOWED.to(device)} if is_forced else {}
    tags, scores = model.topk(batch, 14, **forced)
    samples = model.sample(batch, 2000, generator=torch.Generator(device).manual_seed(0), **forced)
    labels = torch.tensor([1, 2, 2, 0, 1, 2], device=device)
    spans = torch.tensor([[b, min(1, len(s)), len(s)] for b, s in enumerate(SEQUENCES)]).to(device)
    totals, entropies = model.log_partition(batch, **forced), model.entropy(batch, **forced)
    of_spans = model.span_log_probability(batch, labels, spans, **forced)
    singles, pairs = model.marginals(batch, **forced), model.pair_marginals(batch, **forced)
    decoded, bounds = model.decode(batch, **forced), list(pairwise(BATCH.sequence_offsets.tolist()))

    for b, paths in enumerate(enumerated(model, ALLOWED | (not is_forced))):
        tokens, ranked = slice(*bounds[b]), sorted(paths, key=paths.get, reverse=True)
        chances = {path: math.exp(score - log_z(paths)) for path, score in paths.items()}
        missing = 14 - len(ranked)
        blanks = [[-100] * len(ranked[0])] * missing
        assert tags[:, tokens].tolist() == [*map(list, ranked), *blanks]
        expected = [*map(paths.get, ranked)] + [-math.inf] * missing
        assert scores[:, b].tolist() == pytest.approx(expected)
        assert decoded[b] == list(ranked[0])
        assert totals[b].item() == pytest.approx(log_z(paths))
        assert entropies[b].item() == pytest.approx(-sum(p * math.log(p) for p in chances.values()))
        tail = tuple(labels[tokens][1:].tolist())
        chance = sum(p for path, p in chances.items() if path[1:] == tail)
        assert of_spans[b].exp().item() == pytest.approx(chance)
        drawn = list(map(tuple, samples[:, tokens].tolist()))
        assert set(drawn) <= set(paths)
        for path, p in chances.items():
            assert drawn.count(path) / 2000 == pytest.approx(p, abs=0.04)
            for t, label in enumerate(path, tokens.start):
                singles[t, label] -= p
            for t, pair in enumerate(pairwise(path), tokens.start + 1):
                pairs[t][pair] -= p
    assert singles.abs().max() < 1e-12 and pairs.abs().max() < 1e-12


@pytest.mark.parametrize("edges", [False, True])
def test_partial_labels_give_the_share_of_their_paths_and_its_gradient(device, edges):
    model, batch, allowed = model_of(edges).to(device), BATCH.to(device), ALLOWED.to(device)

    def shares():
        both = zip(enumerated(model, ALLOWED), enumerated(model, ALLOWED | True), strict=True)
        return [log_z(kept) - log_z(every) for kept, every in both]

    before = shares()
    assert model.partial_log_likelihood(batch, allowed, "none").tolist() == pytest.approx(before)
    model.partial_log_likelihood(batch, allowed).backward()
    model.weight.detach().add_(model.weight.grad, alpha=1e-6)
    slope = (sum(shares()) - sum(before)) / 1e-6
    assert slope == pytest.approx(model.weight.grad.square().sum().item(), rel=1e-4)


@pytest.mark.parametrize("edges", [False, True])
def test_bad_allowed_labels_are_refused(edges):
    model = model_of(edges)
    for wrong in (ALLOWED[:5], ALLOWED.repeat(2, 1), ALLOWED[0], ALLOWED.float()):
        with pytest.raises(ValueError, match=r"allowed must be torch.bool of shape \(6, 3\)"):
            model.decode(BATCH, allowed=wrong)
    with pytest.raises(TypeError, match="allowed must be a tensor, got list"):
        model.decode(BATCH, allowed=ALLOWED.tolist())
    with pytest.raises(ValueError, match="sequence 2 has no path"):
        model.decode(BATCH, allowed=ALLOWED & torch.tensor([False, True, True]))
