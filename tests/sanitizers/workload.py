"""Small problems that reach every kernel, each compared with the reference.

The sanitizers run this, on the CPU, the emulator or a GPU:

    python -m tests.sanitizers.workload BACKEND [CASE ...]

A CASE is a pattern such as "chain-*".
"""

import sys
import time
from fnmatch import fnmatch
from functools import partial

import torch

from crf_torch import _native, functional
from crf_torch.optim import SGD
from crf_torch.selfcheck import (
    TOLERANCES,
    chain_results,
    largest_errors,
    sparse_results,
    training_results,
)
from tests.emulator.recipe import emulated_library
from tests.sparse.corpora import random_batch, random_labels, random_model

LABELS = (1, 31, 32, 33, 65, 300)
SHORT = (5, 0, 1, 3)
PATTERNS = {"observed": 5, "edges": 5, "wide": 33}  # and their labels
# One attribute has over 128 entries, which several blocks share.
FREQUENT = {"labels": 3, "lengths": (60, 0) * 4, "weights": "edges"}


def cases():
    """Large blocks come last in each subject: TSan's barriers slow down with every new fiber."""
    yield from chain_cases()
    yield from dual_cases()
    yield from sparse_cases()
    yield from training_cases()


def chain_cases():
    yield "chain-many", partial(chain_results, labels=9, lengths=(5, 0, 1, 3, 2) * 7)
    yield "chain-summed", partial(chain_results, labels=20, lengths=SHORT, summed=True)
    for labels in LABELS:
        size = {"labels": labels, "lengths": SHORT if labels < 100 else (3, 0, 1)}
        yield f"chain-{labels}", partial(chain_results, **size)
        yield f"chain-{labels}-per-position", partial(chain_results, **size, per_position=True)
        if labels > 1:
            yield f"chain-{labels}-extreme", partial(chain_results, **size, extreme=True)
    yield "chain-long", partial(chain_results, labels=3, lengths=(1030, 0, 40))
    yield "chain-long-extreme", partial(chain_results, labels=2, lengths=(1030,), extreme=True)
    yield "chain-tiled", tiled_results


def dual_cases():
    """Ten tokens are enough for the tangents to be centred along the way."""
    dual = partial(chain_results, lengths=(11, 0, 1), second_order=True)
    yield "dual-extreme", partial(dual, labels=5, extreme=True)
    yield "dual-per-position", partial(dual, labels=33, per_position=True)
    for labels in (1, 20, 31, 33, 65):
        yield f"dual-{labels}", partial(dual, labels=labels)


def sparse_cases():
    yield "sparse-rows", row_update_results
    yield "sparse-emissions", emission_results
    yield "sparse-frequent", partial(sparse_results, **FREQUENT)
    for weights, labels in PATTERNS.items():
        size = {"labels": labels, "lengths": SHORT, "weights": weights}
        yield f"sparse-{weights}", partial(sparse_results, **size)
    for labels in LABELS[:-1]:
        size = {"labels": labels, "lengths": SHORT}
        yield f"sparse-{labels}", partial(sparse_results, **size, valued=labels % 2 == 1)


def training_cases():
    yield "training-frequent", partial(training_results, **FREQUENT, batch_size=6)
    for weights, labels in [("all", 1), *PATTERNS.items(), ("all", 33)]:
        size = {"labels": labels, "lengths": SHORT, "weights": weights}
        yield f"training-{weights}-{labels}", partial(training_results, **size, valued=labels > 5)


def tiled_results(device, dtype):
    """No gradient of the transitions: its thousands of blocks take TSan minutes."""
    scores = torch.randn(1028, 1025, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    emissions, transitions = scores[None, :3], scores[3:]
    marginals = functional.marginals(emissions, transitions)
    return [marginals, *functional.viterbi(emissions, transitions)]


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


def main(backend, *patterns):
    _native.register_backend("emulated", emulated_library)
    torch.set_num_threads(1)
    device = torch.device("cuda" if backend == "cuda" else "cpu")
    chosen = [case for case in cases() if any(fnmatch(case[0], p) for p in patterns or ["*"])]
    wrong = []
    for name, workload in chosen:
        print(name, end=": ", flush=True)
        began = time.monotonic()
        errors = largest_errors(workload, device, "native" if backend == "cuda" else backend)
        print(
            "off by",
            *(f"{error:.0e}" for error in errors.values()),
            f"in {time.monotonic() - began:.1f} s",
            flush=True,
        )
        if not all(errors[dtype] <= TOLERANCES[dtype] for dtype in errors):
            wrong.append(name)
    if wrong or not chosen:
        sys.exit(f"wrong results: {', '.join(wrong)}" if wrong else "no such case")


if __name__ == "__main__":
    main(*sys.argv[1:])
