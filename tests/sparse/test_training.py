"""The trainer, against the module under an optimizer and against the objective's minimum."""

import copy
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from crf_torch import SparseBatch, SparseCRF, _native, optim
from crf_torch.training import Settings, epochs, objective, run, train_epochs, training_bytes
from tests.sparse.corpora import assert_close, random_batch, random_labels, random_model


def trained(model, batch, labels, **settings):
    model = copy.deepcopy(model)
    losses = [epoch.loss for epoch in train_epochs(model, batch, labels, Settings(**settings))]
    return model, losses


def assert_same_weights(actual, expected, dtype=torch.float64):
    assert_close(actual.weight, expected.weight, dtype)
    assert_close(actual.transitions, expected.transitions, dtype)


@pytest.mark.parametrize(("batch_size", "sparse"), [(1, True), (4, False), (6, True), (99, False)])
def test_gives_the_weights_of_module_and_optimizer(device, batch_size, sparse):
    batch = random_batch(valued=sparse)
    labels, start = random_labels(batch, 5), random_model(30, 5, sparse=sparse)
    options = {"epochs": 2, "lr": 0.1, "l2": 0, "damping": False, "seed": 7}
    actual, losses = trained(start, batch, labels, batch_size=batch_size, device=device, **options)

    model, generator = start.to(device), torch.Generator().manual_seed(7)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    steps = 2 * math.ceil(batch.num_sequences / batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for reported in losses:
        total = 0.0
        for chosen in torch.randperm(batch.num_sequences, generator=generator).split(batch_size):
            part, tokens = batch.select(chosen)
            optimizer.zero_grad()
            loss = model.loss(part.to(device), labels[tokens].to(device), "sum")
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        assert reported == pytest.approx(total, rel=1e-10)
    assert_same_weights(actual, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("num_labels", [1, 3, 8, 22, 31, 32, 33, 65])
def test_matches_the_reference_with_damping_and_a_penalty(device, dtype, num_labels):
    batch = random_batch((3, 0, 1, 6, 2, 4, 5), most=9, valued=num_labels % 2)
    labels = random_labels(batch, num_labels)
    labels[5] = -100
    options = {"epochs": 1, "batch_size": 5, "lr": 0.1, "l2": 0.7}
    start = random_model(30, num_labels, dtype)
    actual, losses = trained(start, batch, labels, device=device, **options)
    with _native.use_backend("torch"):
        expected, expected_losses = trained(start.double(), batch, labels, **options)
    assert_same_weights(actual, expected, dtype)
    assert losses == pytest.approx(expected_losses, rel=1e-5, abs=1e-5)


def test_steps_of_nothing_but_empty_sequences_or_tokens(device):
    batch = SparseBatch.from_lists([[], [[], []], [], [[0], [1]], []])
    labels, options = torch.tensor([0, 1, 1, 0]), {"epochs": 2, "batch_size": 1}
    actual, _ = trained(random_model(2, 2), batch, labels, device=device, **options)
    with _native.use_backend("torch"):
        assert_same_weights(actual, trained(random_model(2, 2), batch, labels, **options)[0])


def test_more_steps_and_attributes_than_one_sort_key_holds(operators, device, backend):
    if backend not in ("emulated", "cuda"):
        pytest.skip("only the CUDA kernels sort")
    rows, sequences = 2**23, 260  # rows * sequences > 2**31
    small = random_batch((1,) * sequences, attributes=6, most=2)
    labels, options = random_labels(small, 2), {"epochs": 1, "batch_size": 1, "l2": 0}
    large = replace(small, attributes=small.attributes + (rows - 6))
    model = SparseCRF(rows, 2)
    next(train_epochs(model, large, labels, Settings(device=device, damping=False, **options)))
    with _native.use_backend("native"):
        expected, _ = trained(SparseCRF(6, 2), small, labels, damping=False, **options)
    assert_close(model.weight[-6:], expected.weight, torch.float32)


def test_reaches_the_minimum_that_lbfgs_finds():
    """Damping must not move it: frequent attributes have shares far below 1 here."""
    batch = random_batch((12,) * 40, attributes=12, valued=True)
    labels, best = random_labels(batch, 3), SparseCRF(12, 3).double()
    actual, _ = trained(best, batch, labels, epochs=400, batch_size=20, lr=0.1, l2=5.0)
    optimizer = torch.optim.LBFGS(best.parameters(), max_iter=99, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = best.loss(batch, labels, "sum") + 5 * sum(
            p.square().sum() for p in best.parameters()
        )
        loss.backward()
        return loss

    optimizer.step(closure)
    assert objective(best, batch, labels, 5.0) == pytest.approx(closure().item(), rel=1e-10)
    assert objective(actual, batch, labels, 5.0) == pytest.approx(closure().item(), rel=1e-5)
    torch.testing.assert_close(actual.weight, best.weight, rtol=0, atol=3e-3)


def test_objective_in_parts(monkeypatch):
    batch, model = random_batch(valued=True), random_model(30, 4)
    labels = random_labels(batch, 4)
    monkeypatch.setattr(epochs, "_SCORES_AT_ONCE", 4 * 7)
    assert objective(model, batch, labels, 0) == pytest.approx(
        model.loss(batch, labels, "sum").item()
    )


def test_the_seed_alone_decides_the_model(device, backend, threads):
    batch = random_batch((3, 1, 4, 2) * (5 if backend in ("torch", "emulated") else 500))
    labels, start = random_labels(batch, 5), SparseCRF(30, 5)
    state, models = torch.get_rng_state(), []
    for seed, count in [(1, 1), (1, 1), (2, 1), (1, 2), (1, 4)]:
        threads(count)
        options = {"epochs": 1, "batch_size": 18, "seed": seed, "device": device}
        model, _ = trained(start, batch, labels, **options)
        models.append(torch.cat([model.weight, model.transitions]))
    assert torch.equal(models[0], models[1]) and not torch.equal(models[0], models[2])
    if backend != "torch":
        assert torch.equal(models[0], models[3]) and torch.equal(models[0], models[4])
    assert torch.equal(state, torch.get_rng_state())


def test_the_model_holds_each_epochs_weights(device):
    batch, model = random_batch((3, 4)).to(device), SparseCRF(30, 3).double().to(device)
    labels, address = random_labels(batch, 3).to(device), model.weight.data_ptr()
    expected = objective(model, batch, labels, 0)
    for epoch in train_epochs(model, batch, labels, Settings(epochs=3, batch_size=2)):
        assert epoch.total == 3 and epoch.loss == pytest.approx(expected)  # one step an epoch
        expected = objective(model, batch, labels, 0)
    assert epoch.number == 3 and expected < epoch.loss
    assert model.weight.is_contiguous() and model.weight.data_ptr() == address


def test_stopping_early_keeps_what_was_learned():
    batch, model = random_batch(), SparseCRF(30, 3)
    for _ in train_epochs(model, batch, random_labels(batch, 3)):
        seen = model.weight.clone()
        break
    assert seen.any() and torch.equal(model.weight, seen) and model.weight.is_contiguous()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_trains_where_gradients_are_off(device, mode):
    def weights():
        batch, model = random_batch((3, 2)), SparseCRF(30, 3).to(device)
        list(train_epochs(model, batch, random_labels(batch, 3), Settings(epochs=1)))
        return model.weight

    with mode():
        actual = weights()
    assert actual.any() and torch.equal(actual, weights())


def test_frozen_and_barred_weights_stay(device):
    batch = random_batch((3, 4))
    labels, options = random_labels(batch, 2), {"epochs": 1, "device": device}
    model, _ = trained(SparseCRF(30, 3, transitions=False), batch, labels, **options)
    assert model.weight.any() and not model.transitions.any()

    start = random_model(30, 3)
    start.weight.requires_grad_(False)
    start.transitions.data[0, 2] = -math.inf
    model, _ = trained(start, batch, labels, **options)
    assert torch.equal(model.weight.cpu(), start.weight) and model.transitions[0, 2] == -math.inf
    assert model.transitions[0, 0] != start.transitions[0, 0].item()


@pytest.mark.parametrize("value", [-1.0, 1e5, -1e5, 1e-1])
def test_negative_and_large_values_are_learned(device, value):
    sequences = [[{0: 1, 1: value}, {0: 1}], [{0: 1}, {0: 1, 1: value}]] * 2
    batch, labels = SparseBatch.from_lists(sequences), torch.tensor([1, 0, 0, 1] * 2)
    model, _ = trained(SparseCRF(2, 2), batch, labels, epochs=6, batch_size=4, device=device)
    assert model.marginals(batch.to(device)).isfinite().all()
    assert model.viterbi(batch.to(device)).tags.tolist() == labels.tolist()


def test_damping_rescues_a_summed_batch():
    """The label follows the token's own attribute, and ten attributes are on every token."""
    words = torch.randint(20, (200, 10), generator=torch.Generator().manual_seed(0))
    batch = SparseBatch.from_lists([[[w, *range(20, 30)] for w in row] for row in words.tolist()])
    labels, options = (words % 3).flatten(), {"batch_size": 50, "epochs": 3}
    damped, _ = trained(SparseCRF(30, 3), batch, labels, **options)
    plain, _ = trained(SparseCRF(30, 3), batch, labels, damping=False, **options)
    assert torch.equal(damped.viterbi(batch).tags, labels)
    assert objective(damped, batch, labels, 0.15) < objective(plain, batch, labels, 0.15) / 3


def test_divergence_raises_and_restores_the_model(device):
    batch = random_batch((3, 4))
    start = random_model(30, 3, torch.float32).to(device)
    model, settings = copy.deepcopy(start), Settings(lr=1e39, l2=0, batch_size=2)
    with pytest.raises(FloatingPointError, match="diverged in epoch 1.*learning rate below 1e"):
        next(train_epochs(model, batch, random_labels(batch, 3), settings))
    assert torch.equal(model.weight, start.weight)
    assert torch.equal(model.transitions, start.transitions)


def test_an_overflow_that_no_loss_shows_is_caught_at_the_end():
    batch, model = random_batch(), SparseCRF(30, 3)
    model.weight.data[29] = math.inf  # an attribute that never occurs
    with pytest.raises(FloatingPointError, match="epoch 2: a weight overflowed"):
        list(train_epochs(model, batch, random_labels(batch, 3), Settings(epochs=2)))


def test_bad_data_is_refused_before_training():
    batch, labels = SparseBatch.from_lists([[[0], {1: 2.0}]]), torch.tensor([0, 1])
    nothing = torch.zeros(0, dtype=torch.int64)
    cases = [
        (SparseBatch.from_lists([]), nothing, "no labelled tokens"),
        (SparseBatch.from_lists([[], []]), nothing, "no labelled tokens"),
        (batch, torch.tensor([-100, -100]), "no labelled tokens"),
        (batch, labels[:1], "each of the 2 tokens"),
        (batch, labels + 1, "label 2 of token 1 is outside 0 to 1"),
        (replace(batch, attributes=batch.attributes + 1), labels, "attribute 2 of token 1"),
        (replace(batch, values=torch.tensor([1, math.nan])), labels, "token 1 has the value nan"),
        (replace(batch, sequence_offsets=torch.tensor([0, 1])), labels, "must rise from 0 to 2"),
    ]
    for bad_batch, bad_labels, message in cases:
        with pytest.raises(ValueError, match=message):
            train_epochs(SparseCRF(2, 2), bad_batch, bad_labels)


@pytest.mark.parametrize(
    "option",
    [{"epochs": 0}, {"batch_size": 1.5}, {"lr": 0}, {"lr": math.nan}, {"l2": -1}, {"seed": -1}],
)
def test_bad_settings(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        Settings(**option)


def test_default_batches_suit_the_device_and_the_corpus():
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    sizes = [Settings().epochs_and_batch_size(cpu, count)[1] for count in (1, 50, 10**6)]
    assert sizes[:2] == [1, 1] and 1 < sizes[2] < Settings().epochs_and_batch_size(cuda, 10**6)[1]
    assert Settings(epochs=3, batch_size=256).epochs_and_batch_size(cpu, 1000) == (3, 256)


def test_training_that_would_not_fit_is_refused(monkeypatch):
    batch, model = random_batch(), SparseCRF(100_000, 22)
    assert 2 < training_bytes(100_000, 22) / model.weight.nbytes < 2.2
    monkeypatch.setattr("crf_torch.models.memory.available_memory", lambda device: 5_000_000)
    with pytest.raises(MemoryError, match=r"100,000 attributes x 22 labels .* 9\.6 MB.*use fewer"):
        train_epochs(model, batch, random_labels(batch, 22))


def test_training_imports_no_compiler_stack():
    program = """
import sys, torch
from crf_torch import SparseBatch, SparseCRF
from crf_torch.training import objective, train_epochs
model, batch, labels = SparseCRF(2, 2), SparseBatch.from_lists([[[0], [1]]]), torch.tensor([0, 1])
assert len(list(train_epochs(model, batch, labels))) > 0 < objective(model, batch, labels, 1)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


def operator_arguments(device):
    return {
        "table": torch.ones(3, 4, device=device),
        "transitions": torch.zeros(2, 2, device=device),
        "transition_shares": torch.ones(2, 2, device=device),
        "attributes": torch.tensor([0, 1, 2], dtype=torch.int32, device=device),
        "token_offsets": torch.tensor([0, 1, 2, 3], device=device),
        "values": None,
        "sequence_offsets": torch.tensor([0, 2, 3], device=device),
        "labels": torch.tensor([0, 1, 1], device=device),
        "plan": torch.tensor([[1, 0, 0], [0, 1, 3], [0, 1, 3]]),
        "batch_size": 2,
        "schedule": torch.tensor([[0.1, 0.1]], dtype=torch.float64),
    }


def test_the_operator_checks_its_arguments(operators, device):
    good = operator_arguments(device)
    assert operators.train_steps(**good).tolist() == pytest.approx([-math.log(2), -math.log(4)])
    cases = [
        ("table", good["table"][:, :2].clone(), "more than 2 columns"),
        ("transitions", good["transitions"].double(), "transitions must have dtype"),
        ("transition_shares", good["table"], "transition_shares must have shape"),
        ("labels", good["labels"][:2], "labels must have shape"),
        ("batch_size", 0, "batch_size must be at least 1"),
        ("batch_size", 1, r"schedule must have shape \(2, 2\)"),
        ("plan", good["plan"] + 1, "plan names sequence 2"),
        ("plan", good["plan"].flip(1), "must rise from 0"),
    ]
    for name, value, message in cases:
        with pytest.raises(ValueError, match=message):
            operators.train_steps(**{**good, name: value})


@pytest.mark.parametrize("name", ["attributes", "token_offsets", "sequence_offsets", "labels"])
@pytest.mark.parametrize("index", [-7, 2**31 - 1])
def test_the_operator_survives_bad_indices(operators, device, backend, name, index):
    arguments = operator_arguments(device)
    arguments[name][1] = index
    if backend in ("emulated", "cuda"):
        assert operators.train_steps(**arguments).isnan().any()
    else:
        with pytest.raises(ValueError, match=name.removesuffix("s")):
            operators.train_steps(**arguments)
        assert (arguments["table"] == 1).all()


def test_an_epoch_cut_into_several_calls_gives_the_same_bits(monkeypatch):
    batch = random_batch((3, 0, 1, 6, 2, 4, 5) * 3)
    labels, start = random_labels(batch, 40), random_model(30, 40)
    whole, whole_losses = trained(start, batch, labels, epochs=2, batch_size=2)

    calls, train = [], run.Run._train
    monkeypatch.setattr(run, "_FLOPS_A_CALL", batch.num_tokens * 40 * 40)
    monkeypatch.setattr(run.Run, "_train", lambda *args: calls.append(1) or train(*args))
    cut, losses = trained(start, batch, labels, epochs=2, batch_size=2)
    assert len(calls) > 4
    assert losses == whole_losses
    assert torch.equal(cut.weight, whole.weight)
    assert torch.equal(cut.transitions, whole.transitions)
