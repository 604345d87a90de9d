"""Scores from attributes, their gradients, and row updates."""

from functools import partial

import torch

from crf_torch.optim import SGD
from crf_torch.selfcheck import sparse_results
from tests.sanitizers.cases.chain import LABELS, SHORT
from tests.sparse.corpora import random_batch, random_labels, random_model

TESTS = ["tests/sparse"]
PATTERNS = {"observed": 5, "edges": 5, "wide": 33}  # and their labels
# One attribute has over 128 entries, which several blocks share.
FREQUENT = {"labels": 3, "lengths": (60, 0) * 4, "weights": "edges"}


def cases():
    yield "sparse-rows", row_update_results
    yield "sparse-emissions", emission_results
    yield "sparse-frequent", partial(sparse_results, **FREQUENT)
    for weights, labels in PATTERNS.items():
        size = {"labels": labels, "lengths": SHORT, "weights": weights}
        yield f"sparse-{weights}", partial(sparse_results, **size)
    for labels in LABELS[:-1]:
        size = {"labels": labels, "lengths": SHORT}
        yield f"sparse-{labels}", partial(sparse_results, **size, valued=labels % 2 == 1)


def emission_results(device, dtype):
    """A plain and an observed model's. They need no library of the chain."""
    batch, results = random_batch(), []
    for observed in (None, (batch, random_labels(batch, 5))):
        model = random_model(30, 5, dtype, observed=observed).to(device)
        results.append(model.emissions(batch.to(device)))
    return results


def row_update_results(device, dtype):
    generator = torch.Generator().manual_seed(0)
    table, gradient = torch.randn(2, 9, 33, generator=generator).to(device, dtype)
    gradient[1::2] = 0
    table = torch.nn.Parameter(table.clone())
    table.grad = gradient.to_sparse(1)
    SGD([table], lr=0.5).step()
    return [table]
