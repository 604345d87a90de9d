"""Sanitized builds of the libraries, and child processes that use no others.

python -m tests.sanitizers.instrument SANITIZER CSRC MODULE [ARGUMENT ...]
"""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from crf_torch import _native
from crf_torch._native import toolchain
from crf_torch._native.build import build
from crf_torch._native.library import CSRC

ROOT = Path(__file__).resolve().parents[2]
REPORTED = 86  # the exit status of a process that a sanitizer stopped

_FLAGS = {
    "asan": (
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        # Unrolled kernels with every check inline take minutes to compile.
        "-Og",
        "--param=asan-instrumentation-with-call-threshold=100",
        # So do these checks of every access, and ASan reports a bad one anyway.
        "-fno-sanitize=null,pointer-overflow,object-size,vptr",
    ),
    "tsan": ("-fsanitize=thread", "-O1"),
}
_OPTIONS = {
    "ASAN_OPTIONS": f"exitcode={REPORTED}:detect_leaks=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": f"exitcode={REPORTED}:print_stacktrace=1",
    "TSAN_OPTIONS": f"exitcode={REPORTED}:halt_on_error=1",
}


def sanitized(library, sanitizer, csrc=CSRC):
    """The library with the sanitizer's checks, from the sources in `csrc`."""

    def moved(path):
        return csrc / path.relative_to(CSRC) if path.is_relative_to(CSRC) else path

    flags = _FLAGS[sanitizer]
    if library.backend != "emulated":  # a CPU faults by itself where alignment matters
        flags += ("-fno-sanitize=alignment",)
    return library._replace(
        sources=tuple(map(moved, library.sources)),
        include_dirs=tuple(map(moved, library.include_dirs)),
        compile_flags=(*library.compile_flags, "-g1", "-fno-omit-frame-pointer", *flags),
        link_flags=(*library.link_flags, *flags),
    )


def run_sanitized(sanitizer, libraries, module, *arguments, csrc=CSRC, **environment):
    """Builds the libraries here, then runs the module with the sanitizer's runtime preloaded."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, [sanitized(library, sanitizer, csrc) for library in libraries]))
    # The runtime must find libstdc++ when it starts, or it cannot follow C++ exceptions.
    preload = f"{_runtime(f'lib{sanitizer}.so')} {_runtime('libstdc++.so')}"
    return subprocess.run(
        [sys.executable, "-m", __spec__.name, sanitizer, csrc, module, *arguments],
        env={**os.environ, **_OPTIONS, "LD_PRELOAD": preload, **environment},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _runtime(name):
    command = [*toolchain.find_cxx(), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def _main(sanitizer, csrc, module, *arguments):
    del os.environ["LD_PRELOAD"]  # compilers and other children run without the runtime
    if sanitizer == "tsan":
        torch.set_num_threads(1)  # it cannot follow torch's thread pool
    load = _native.load
    _native.load = lambda library: load(sanitized(library, sanitizer, Path(csrc)))
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    _main(*sys.argv[1:])
