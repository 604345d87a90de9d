"""Small problems that reach every kernel, each compared with the reference.

The sanitizers run this, on the CPU, the emulator or a GPU:

    python -m tests.sanitizers.workload BACKEND [CASE ...]

A CASE is a pattern such as "chain-*". The cases are in tests/sanitizers/cases.
"""

import sys
import time
from fnmatch import fnmatch

import torch

from crf_torch import _native
from crf_torch._native import recipes
from crf_torch.selfcheck import TOLERANCES, largest_errors
from tests.emulator.recipe import emulated_library
from tests.sanitizers.cases import cases_of


def main(backend, *patterns):
    _native.register_backend("emulated", emulated_library)
    torch.set_num_threads(1)
    device = torch.device("cuda" if backend == "cuda" else "cpu")
    cases = [case for subject in recipes.CUDA_SUBJECTS for case in cases_of(subject)]
    chosen = [case for case in cases if any(fnmatch(case[0], p) for p in patterns or ["*"])]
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
