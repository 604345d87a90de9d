"""Launches kernels of tests/emulator/probes.cu. Arguments: bytes of shared memory, then names."""

import sys

import torch

from crf_torch import _native
from tests.emulator.recipe import probes_library

if __name__ == "__main__":
    shared_bytes, *names = sys.argv[1:]
    for name in names:
        _native.load(probes_library()).run(name, torch.ones(5 * 1024), 1024, int(shared_bytes))
