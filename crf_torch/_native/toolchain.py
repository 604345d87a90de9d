"""Finds the compilers."""

import os
import shlex
import shutil

from crf_torch._native.library import BuildError


def find_cxx() -> list[str]:
    """The command that runs the C++ compiler. CXX may hold several words, as in "ccache g++"."""
    if chosen := os.environ.get("CXX", "").strip():
        command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if not shutil.which(command[0]):
            raise BuildError(f"CXX is {chosen!r}, and there is no such C++ compiler")
        return command
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise BuildError("no C++ compiler was found; install g++ or clang++, or set CXX")


def find_nvcc() -> list[str]:
    if path := shutil.which("nvcc"):
        return [path]
    raise BuildError("nvcc was not found")
