"""What only a real GPU can show: streams, synchronisation, and races between blocks."""

from contextlib import contextmanager

import pytest
import torch

from crf_torch import SparseCRF
from crf_torch.sparse.rows import bag_spread, bag_sum, update_rows
from crf_torch.training import Settings, train_epochs
from crf_torch.training.run import Run
from tests.sparse.corpora import assert_close, random_batch, random_labels, random_scores

pytestmark = pytest.mark.parametrize("backend", ["cuda"])

ATTRIBUTES, LABELS = 5000, 22


@pytest.fixture(scope="module")
def corpus():
    """Large enough to fill the device, with attributes that most tokens have."""
    batch = random_batch((7, 31, 18, 44) * 500, attributes=ATTRIBUTES, most=30, valued=True)
    return batch, random_labels(batch, LABELS)


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def trained_weights(corpus, device, dtype=torch.float32):
    model = SparseCRF(ATTRIBUTES, LABELS).to(dtype)
    settings = Settings(epochs=2, batch_size=128, lr=0.02, device=device)
    list(train_epochs(model, *corpus, settings))
    return torch.cat([model.weight, model.transitions]).detach()


def test_training_is_repeatable_and_agrees_with_the_cpu(device, corpus):
    expected = trained_weights(corpus, "cpu", torch.float64)
    assert_close(trained_weights(corpus, device, torch.float64), expected)
    first = trained_weights(corpus, device)
    assert_close(first, expected, torch.float32)
    assert torch.equal(trained_weights(corpus, device), first)


def test_gradients_are_repeatable(device, corpus):
    upstream = random_scores(corpus[0].num_tokens, LABELS)
    expected = bag_spread(upstream, corpus[0], ATTRIBUTES)
    batch, upstream = corpus[0].to(device), upstream.float().to(device)
    first = bag_spread(upstream, batch, ATTRIBUTES)
    assert_close(first, expected, torch.float32)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(bag_spread(upstream, batch, ATTRIBUTES), first)
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_epoch_never_waits_for_the_device(device, corpus):
    run = Run(SparseCRF(ATTRIBUTES, LABELS).to(device), *corpus, Settings(lr=0.02))
    with no_synchronisation():
        results = [run.queue_epoch(epoch) for epoch in range(2)]
    assert 0 < results[1] < results[0]


def test_the_dense_loss_never_waits_for_the_device(device, corpus):
    model, batch = SparseCRF(ATTRIBUTES, LABELS).to(device), corpus[0].to(device)
    labels = corpus[1].to(device)
    with no_synchronisation():
        model.loss(batch, labels).backward()
        tags = model.viterbi(batch).tags
    assert model.weight.grad.any() and not tags.any()


def test_operators_run_on_the_current_stream(device, corpus):
    batch, rows = corpus[0].to(device), torch.arange(9, device=device)
    values = batch.values.clone()

    def results(run):
        weight = run.weight.contiguous()
        scores = bag_sum(weight + 1, batch)
        sums = bag_spread(scores, batch, ATTRIBUTES)
        update_rows(weight, rows, sums[:9], None, 1.0, 0.0)
        return [scores, sums, weight, run.queue_epoch(0), run.weight]

    runs = [Run(SparseCRF(ATTRIBUTES, LABELS).to(device), *corpus, Settings()) for _ in range(2)]
    expected = results(runs[0])
    batch.values.zero_()
    runs[1].weight.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read spoilt inputs
        batch.values.copy_(values)
        runs[1].weight.zero_()
        actual = results(runs[1])
    torch.cuda.synchronize()
    assert all(map(torch.equal, actual, expected))
