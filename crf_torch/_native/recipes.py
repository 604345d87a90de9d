"""The sources and flags of each library."""

import os
import re
import sys
from pathlib import Path

import torch

from crf_torch._native.library import CSRC, BuildError, Library

# A folder of csrc is a library for each kind of source that it holds.
SUBJECTS = tuple(sorted({path.parent.name for path in CSRC.glob("*/*.cpp")}))
CUDA_SUBJECTS = tuple(sorted({path.parent.name for path in CSRC.glob("*/*.cu")}))

# Best first. "baseline" is what the compiler assumes anyway: SSE2 on x86-64, NEON on ARM64.
_AVX512 = ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mprefer-vector-width=512")
_INSTRUCTION_FLAGS = {
    "avx512": (*_AVX512, "-mfma"),
    "avx2": ("-mavx2", "-mfma"),
    "baseline": (),
}

_COMMON_FLAGS = ("-std=c++20", "-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000")
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
# No -ffast-math: the kernels count on -inf and NaN.
_MATH_FLAGS = ("-ffp-contract=fast", "-fno-math-errno")


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first. ATEN_CPU_CAPABILITY lowers it, as it does for torch."""
    names = list(_INSTRUCTION_FLAGS)
    best = torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(best if best in names else "baseline") :]


def cpu_library(subject: str, instruction_set: str | None = None) -> Library:
    if subject == "text":  # string handling gains nothing from wider vectors
        instruction_set = "baseline"
    backend = instruction_set or instruction_sets()[0]
    return host_library(subject, backend, sources_of(subject, ".cpp"), _INSTRUCTION_FLAGS[backend])


def host_library(
    subject: str, backend: str, sources: tuple[Path, ...], extra_flags: tuple[str, ...] = ()
) -> Library:
    flags = (*_COMMON_FLAGS, *_HOST_FLAGS, *_MATH_FLAGS, *extra_flags)
    return Library(subject, backend, sources, flags, ("-ltorch_cpu",))


def cuda_library(subject: str) -> Library:
    if torch.version.hip:
        raise BuildError("the kernels are not written for ROCm")
    flags = (
        *_COMMON_FLAGS,
        *(f"-Xcompiler={flag}" for flag in _HOST_FLAGS),
        "--expt-relaxed-constexpr",
        "-lineinfo",  # source lines for compute-sanitizer and profilers, at no cost in speed
        "-DUSE_CUDA",
        *gencode_flags(),
    )
    link_flags = ("-ltorch_cpu", "-ltorch_cuda")
    return Library(subject, "cuda", sources_of(subject, ".cu"), flags, link_flags, uses_nvcc=True)


def sources_of(subject: str, suffix: str) -> tuple[Path, ...]:
    if sys.platform not in ("linux", "darwin"):
        raise BuildError(f"the kernels build on Linux and macOS, and this is {sys.platform}")
    sources = tuple(sorted((CSRC / subject).glob(f"*{suffix}")))
    if not sources:
        raise BuildError(f"there are no {suffix} sources in {CSRC / subject}")
    return sources


def gencode_flags() -> list[str]:
    """nvcc's targets: those in TORCH_CUDA_ARCH_LIST, or else the visible devices."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if wanted in ([], ["native"]):
        devices = range(torch.cuda.device_count())
        wanted = ["{}.{}".format(*torch.cuda.get_device_capability(index)) for index in devices]
    if not wanted:
        raise BuildError('no GPU is visible; name one, as in TORCH_CUDA_ARCH_LIST="8.0;9.0"')
    flags = set()
    for entry in wanted:
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST takes entries like 8.0 or 9.0+PTX, got {entry!r}"
            )
        number = match[1] + match[2]
        flags.add(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.add(f"-gencode=arch=compute_{number},code=compute_{number}")
    return sorted(flags)
