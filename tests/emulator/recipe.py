"""Builds CUDA sources with the C++ compiler, against the emulator's headers."""

from pathlib import Path

from crf_torch._native import recipes
from crf_torch._native.library import CSRC

HERE = Path(__file__).resolve().parent


def emulated_library(subject, sources=None):
    if sources is None and subject not in recipes.CUDA_SUBJECTS:
        return recipes.cpu_library(subject)
    sources = sources or recipes.sources_of(subject, ".cu")
    flags = ("-x", "c++", "-O1", "-Daoti_torch_empty_strided=emulator_empty_strided")
    library = recipes.host_library(subject, "emulated", sources, flags)
    return library._replace(
        sources=(*sources, HERE / "runtime.cpp", HERE / "allocation.cpp"),
        include_dirs=(HERE / "include", CSRC),
    )


def probes_library():
    return emulated_library("probes", (HERE / "probes.cu",))
