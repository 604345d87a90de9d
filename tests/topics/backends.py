"""The topic models have a reference and CPU kernels, and no CUDA code."""

import pytest

from crf_torch._native.recipes import instruction_sets

on_the_cpu = pytest.mark.parametrize("backend", ["torch", *instruction_sets()])
on_the_kernels = pytest.mark.parametrize("backend", instruction_sets())
