"""What only a real GPU can show: streams, synchronisation, and races between blocks."""

from contextlib import contextmanager

import pytest
import torch

from crf_torch.sparse.linear import Design
from crf_torch.sparse.rows import update_rows
from tests.sparse.corpora import (
    assert_close,
    random_batch,
    random_labels,
    random_model,
    random_pattern,
    random_scores,
)

pytestmark = pytest.mark.parametrize("backend", ["cuda"])

ATTRIBUTES, LABELS = 5000, 22


@pytest.fixture(scope="module")
def batch():
    """Large enough to fill the device, with attributes that most tokens have."""
    return random_batch((7, 31, 18, 44) * 500, attributes=ATTRIBUTES, most=30, valued=True)


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def problem(batch, edges, device, dtype):
    pattern = random_pattern(ATTRIBUTES, LABELS).to(device) if edges else None
    shapes = [(pattern.num_weights,), (LABELS, LABELS)] if edges else [(ATTRIBUTES, LABELS)]
    weights = [random_scores(*shape).to(device, dtype) for shape in shapes]
    return Design(batch.to(device), ATTRIBUTES, pattern), weights


def both_ways(design, weights):
    scores = design.scores(*weights)
    return [*scores, *design.spread(*scores)]


@pytest.mark.parametrize("edges", [False, True])
def test_results_are_repeatable_and_agree_with_the_cpu(device, batch, edges):
    expected = both_ways(*problem(batch, edges, "cpu", torch.float64))
    for dtype in (torch.float64, torch.float32):
        inputs = problem(batch, edges, device, dtype)
        first = both_ways(*inputs)
        for actual, wanted in zip(first, expected, strict=True):
            assert_close(actual, wanted, dtype)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, both_ways(*inputs), first))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("edges", [False, True])
def test_the_dense_loss_never_waits_for_the_device(device, batch, edges):
    model = random_model(ATTRIBUTES, LABELS, torch.float32, edges=edges).to(device)
    labels, batch = random_labels(batch, LABELS).to(device), batch.to(device)
    with no_synchronisation():
        model.loss(batch, labels).backward()
        with torch.no_grad():
            tags = model.viterbi(batch).tags
    assert model.weight.grad.any() and tags.any()


@pytest.mark.parametrize("edges", [False, True])
def test_operators_run_on_the_current_stream(device, batch, edges):
    design, weights = problem(batch, edges, device, torch.float32)
    values, rows = design.batch.values.clone(), torch.arange(9, device=device)

    def results():
        found = both_ways(design, weights)
        table = found[0].clone()
        update_rows(table, rows, found[0][9:18], None, 1.0, 0.0)
        return [*found, table]

    expected = results()
    design.batch.values.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read spoilt inputs
        design.batch.values.copy_(values)
        actual = results()
    torch.cuda.synchronize()
    assert all(map(torch.equal, actual, expected))
