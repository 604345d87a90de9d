"""Small problems that reach every kernel, each compared with the reference.

The sanitizers run this, on the CPU, the emulator or a GPU:

    python -m tests.sanitizers.workload BACKEND [CASE ...]

A CASE is a pattern such as "chain-*".
"""

import sys
from fnmatch import fnmatch
from functools import partial

import torch

from crf_torch import _native
from crf_torch.selfcheck import (
    TOLERANCES,
    chain_results,
    largest_errors,
    sparse_results,
    training_results,
)
from tests.emulator.recipe import emulated_library
from tests.sanitizers.instrument import register_backends

LABELS = (1, 31, 32, 33, 65, 300)
LENGTHS = (5, 0, 1, 3)


def cases():
    for labels in LABELS:
        size = {"labels": labels, "lengths": LENGTHS}
        yield f"chain-{labels}", partial(chain_results, **size)
        yield f"chain-{labels}-per-position", partial(chain_results, **size, per_position=True)
        if labels > 1:
            yield f"chain-{labels}-extreme", partial(chain_results, **size, extreme=True)
        yield f"sparse-{labels}", partial(sparse_results, **size, valued=labels % 2 == 1)
        yield f"training-{labels}", partial(training_results, **size, valued=labels % 2 == 0)
    yield "chain-many", partial(chain_results, labels=9, lengths=(5, 0, 1, 3, 2) * 14)
    yield "chain-long", partial(chain_results, labels=5, lengths=(1100, 0, 300))
    yield "chain-long-extreme", partial(chain_results, labels=5, lengths=(1100,), extreme=True)
    yield (
        "training-many",
        partial(training_results, labels=9, lengths=(9, 0, 4) * 30, batch_size=64),
    )


def main(backend, *patterns):
    _native.register_backend("emulated", emulated_library)
    register_backends()
    torch.set_num_threads(2 if backend == "cpu_asan" else 1)  # TSan cannot follow OpenMP
    device = torch.device("cuda" if backend == "cuda" else "cpu")
    chosen = [case for case in cases() if any(fnmatch(case[0], p) for p in patterns or ["*"])]
    wrong = []
    for name, workload in chosen:
        print(name, end=": ", flush=True)
        errors = largest_errors(workload, device, "native" if backend == "cuda" else backend)
        print("off by", *(f"{error:.0e}" for error in errors.values()), flush=True)
        if not all(errors[dtype] <= TOLERANCES[dtype] for dtype in errors):
            wrong.append(name)
    if wrong or not chosen:
        sys.exit(f"wrong results: {', '.join(wrong)}" if wrong else "no such case")


if __name__ == "__main__":
    main(*sys.argv[1:])
