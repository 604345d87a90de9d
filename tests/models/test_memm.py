"""An MEMM's inference and derivatives, against enumeration."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

from crf_torch import MEMM, Constraints, SparseBatch, SparseCRF
from crf_torch.models import memm
from crf_torch.sparse import runs
from tests.models.hmm_oracle import assert_close
from tests.models.memm_oracle import GOLD, KINDS, LABELS, SEQUENCES, packed, paths, random_model

ALLOWED = [[(0, 1), (0, 1, 2), (1,), (1, 2)], [], [(0, 2)], [(0, 1, 2), (0, 2), (2,)]]
SPANS = [(0, 0, 2), (0, 1, 4), (2, 0, 1), (3, 1, 2), (3, 2, 2)]


def allowed_flags(device):
    rows = [[label in token for label in range(LABELS)] for own in ALLOWED for token in own]
    return torch.tensor(rows, device=device)


def kept(table, allowed):
    return {p: x for p, x in table.items() if all(map(tuple.__contains__, allowed, p))}


def assert_inference(model, batch, labels, tables, **options):
    totals = [sum(table.values()) for table in tables]
    given = [{p: x / z for p, x in own.items()} for own, z in zip(tables, totals, strict=True)]
    singles, pairs = np.zeros((8, LABELS)), np.zeros((8, LABELS, LABELS))
    for first, table in zip(batch.sequence_offsets.tolist(), given, strict=False):
        for path, p in table.items():
            for t, label in enumerate(path):
                singles[first + t, label] += p
                pairs[first + t, path[t - 1], label] += p * (t > 0)
    assert_close(model.log_partition(batch, **options), np.log(totals))
    assert_close(model.marginals(batch, **options), singles)
    assert_close(model.pair_marginals(batch, **options), pairs)
    entropies = [-sum(p * math.log(p) for p in table.values()) for table in given]
    assert_close(model.entropy(batch, **options), entropies)

    best = [sorted(table.values(), reverse=True) + [0] * 2 for table in tables]
    found, top = model.viterbi(batch, **options), model.topk(batch, 3, **options)
    assert_close(found.scores.exp(), [each[0] for each in best])
    assert_close(top.scores.T.exp(), [each[:3] for each in best])
    decoded = model.decode(batch, **options)
    assert found.tags.tolist() == sum(decoded, [])
    for b, table in enumerate(tables):  # by probability, since paths may tie
        assert_close(table[tuple(decoded[b])], best[b][0])
        if len(table) > 1:
            assert_close(table[tuple(batch.split(top.tags[1])[b].tolist())], best[b][1])

    spans = torch.tensor(SPANS, device=batch.device)
    chances = [sum(x for p, x in given[b].items() if p[i:j] == GOLD[b][i:j]) for b, i, j in SPANS]
    assert_close(model.span_log_probability(batch, labels, spans, **options).exp(), chances)


@pytest.mark.parametrize("kind", KINDS)
def test_every_method_equals_enumeration(kind, device):
    model, (batch, labels) = random_model(kind, device), packed(device=device)
    tables = [paths(model, sequence) for sequence in SEQUENCES]
    gold = np.log([table[path] for table, path in zip(tables, GOLD, strict=True)])
    assert_close(model.log_partition(batch), np.zeros(4))
    assert_close(model(batch, labels, "none"), gold)
    assert_close(model(batch, labels), gold.sum())
    assert_close(model.loss(batch, labels), -gold.mean())
    assert_close(model.loss(batch, labels, "token_mean"), -gold.sum() / 8)
    assert_inference(model, batch, labels, tables)


@pytest.mark.parametrize("kind", ["edges", "table"])
def test_allowed_labels_condition_the_paths_and_leave_the_softmaxes(kind, device, monkeypatch):
    """In pieces, as a large batch is."""
    monkeypatch.setattr(memm, "_SCORES_AT_ONCE", 3 * LABELS**2)
    monkeypatch.setattr(runs, "CPU_BYTES", 0)
    monkeypatch.setattr(runs, "DEVICE_BYTES", 0)
    model, (batch, labels) = random_model(kind, device), packed(device=device)
    tables = [kept(paths(model, xs), own) for xs, own in zip(SEQUENCES, ALLOWED, strict=True)]
    allowed = allowed_flags(device)
    with torch.no_grad():
        assert_inference(model, batch, labels, tables, allowed=allowed)
    totals = [sum(table.values()) for table in tables]
    assert_close(model.partial_log_likelihood(batch, allowed, "none"), np.log(totals))


@pytest.mark.parametrize("kind", ["edges", "table"])
def test_a_label_of_minus_100_deletes_its_token(kind, device):
    model = random_model(kind, device)
    batch, labels = packed(labels=[(0, -100, 1, -100), (), (-100,), (-100, 0, 2)], device=device)
    first, last = paths(model, SEQUENCES[0][::2]), paths(model, SEQUENCES[3][1:])
    assert_close(model(batch, labels, "none").exp(), [first[0, 1], 1, 1, last[0, 2]])
    spans = torch.tensor([(0, 0, 4), (0, 1, 3), (3, 0, 2)], device=device)
    expected = first[0, 1], sum(first[i, 1] for i in range(3)), sum(last[0, j] for j in range(3))
    assert_close(model.span_log_probability(batch, labels, spans).exp(), expected)


def test_samples_have_the_paths_frequencies(device):
    model, n = random_model("edges", device), 3000
    batch = SparseBatch.from_lists(SEQUENCES[3:]).to(device)
    drawn = model.sample(batch, n, generator=torch.Generator(device).manual_seed(0)).tolist()
    for path, p in paths(model, SEQUENCES[3]).items():
        assert abs(drawn.count(list(path)) - n * p) < 4.5 * math.sqrt(n * p) + 1


@pytest.mark.parametrize("sequences", [[], [[], []]])
@pytest.mark.parametrize("kind", ["edges", "table"])
def test_a_batch_without_tokens(kind, sequences, device):
    model, (batch, labels) = random_model(kind, device), packed(sequences, sequences, device)
    assert model.loss(batch, labels) == 0 and model.decode(batch) == sequences
    assert model.marginals(batch).shape == (0, LABELS)


class Everything(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch, labels):
        model, spans = self.model, torch.tensor(SPANS[:2], device=batch.device)
        return (
            model.loss(batch, labels),
            model.partial_log_likelihood(batch, allowed_flags(batch.device)),
            model.marginals(batch)[1, 0],
            model.entropy(batch).sum(),
            model.span_log_probability(batch, labels, spans).sum(),
        )


@pytest.mark.parametrize("kind", ["some edges", "table"])
def test_gradients_equal_finite_differences(kind, device):
    module, (batch, labels) = Everything(random_model(kind, device)), packed(device=device)
    labels[1] = -100

    def values(weight, transitions):
        weights = {"model.weight": weight, "model.transitions": transitions}
        return torch.stack(torch.func.functional_call(module, weights, (batch, labels)))

    inputs = tuple(each.detach().requires_grad_() for each in module.parameters())
    assert torch.autograd.gradcheck(values, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("kind", ["edges", "table"])
def test_the_loss_has_second_and_forward_derivatives(kind, device):
    model, data = random_model(kind, device), packed(device=device)

    def value(weight, transitions):
        weights = {"weight": weight, "transitions": transitions}
        return torch.func.functional_call(model, weights, data)

    inputs = tuple(each.detach().requires_grad_() for each in model.parameters())
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(value, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(value, inputs, **options)


def test_sparse_gradients_equal_dense_ones(device):
    data = packed(SEQUENCES[2:3], GOLD[2:3], device)
    sparse, dense = random_model("sparse", device), random_model("edges", device)
    for model in (sparse, dense):
        model.loss(*data).backward()
    assert sparse.weight.grad.is_sparse and sparse.weight.grad._nnz() < len(dense.weight)
    assert_close(sparse.weight.grad.to_dense(), dense.weight.grad.cpu())


@pytest.mark.parametrize("kind", ["edges", "table"])
def test_a_transition_of_minus_infinity_gives_its_share_to_the_others(kind, device):
    model, (batch, _) = random_model(kind, device), packed(device=device)
    model.transitions.data[0, 1] = -math.inf
    best = [max(paths(model, sequence).values()) for sequence in SEQUENCES]
    assert_close(model.viterbi(batch).scores.exp(), best)
    model.transitions.data[0] = -math.inf  # label 0 can only be last
    marginals = model.marginals(batch)
    assert not marginals[:3, 0].any() and marginals[3, 0] > 0
    marginals[:, 1].sum().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_large_scores_stay_normalised(device):
    model, (batch, _) = random_model("edges", device), packed(device=device)
    model.weight.data *= 1000
    assert_close(model.log_partition(batch), np.zeros(4), 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_memms_with_the_same_weights(kind):
    model, (batch, _) = random_model(kind), packed()
    restored = MEMM.from_state_dict(model.state_dict())
    for other in (restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other) is MEMM and other.history == []
        assert torch.equal(other.marginals(batch), model.marginals(batch))
    assert ("edges=False" in repr(restored)) == (KINDS[kind].get("edges") is False)
    assert_close(restored.float().marginals(batch), model.marginals(batch).detach(), 1e-5)


def test_a_state_with_constraints_is_refused():
    state = SparseCRF(2, 2, constraints=Constraints.from_pairs(2, [(0, 1)])).state_dict()
    with pytest.raises(ValueError, match="takes no constraints"):
        MEMM.from_state_dict(state)
