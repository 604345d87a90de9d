"""Sanitized builds of the libraries, and child processes that can load them."""

import os
import subprocess
import sys
from pathlib import Path

from crf_torch import _native
from crf_torch._native import recipes, toolchain
from crf_torch._native.build import build
from tests.emulator.recipe import emulated_library

ROOT = Path(__file__).resolve().parents[2]
REPORTED = 86  # the exit status of a process that a sanitizer stopped

_FLAGS = {
    "asan": ("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    "tsan": ("-fsanitize=thread",),
}
_OPTIONS = {
    "ASAN_OPTIONS": f"exitcode={REPORTED}:detect_leaks=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": f"exitcode={REPORTED}:print_stacktrace=1",
    "TSAN_OPTIONS": f"exitcode={REPORTED}:halt_on_error=1",
}


def sanitized(library, sanitizer):
    flags = _FLAGS[sanitizer]
    return library._replace(
        backend=f"{library.backend}_{sanitizer}",
        compile_flags=(*library.compile_flags, "-O1", "-g1", "-fno-omit-frame-pointer", *flags),
        link_flags=(*library.link_flags, *flags),
    )


BACKENDS = {
    "cpu_asan": lambda subject: sanitized(recipes.cpu_library(subject), "asan"),
    "emulated_asan": lambda subject: sanitized(emulated_library(subject), "asan"),
    "emulated_tsan": lambda subject: sanitized(emulated_library(subject), "tsan"),
}


def register_backends():
    for name, recipe in BACKENDS.items():
        _native.register_backend(name, recipe)


def run_python(sanitizer, libraries, *arguments, **environment):
    """Builds the libraries here, and runs Python with the sanitizer's runtime loaded first."""
    for library in libraries:
        build(library)
    # The runtime must find libstdc++ when it starts, or it cannot follow C++ exceptions.
    preload = [_runtime(f"lib{sanitizer}.so"), _runtime("libstdc++.so")]
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **_OPTIONS, "LD_PRELOAD": " ".join(preload), **environment},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _runtime(name):
    command = [*toolchain.find_cxx(), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()
