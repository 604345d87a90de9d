"""What one native library is made of, and where the cache keeps it."""

import hashlib
import os
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds csrc/ inside the package; a checkout holds it beside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_QUOTED_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


class BuildError(RuntimeError):
    """A native library cannot be built or loaded. The message says why."""


class Library(NamedTuple):
    """One subject's operators, compiled for one backend."""

    subject: str
    backend: str
    sources: tuple[Path, ...]
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    include_dirs: tuple[Path, ...] = (CSRC,)
    uses_nvcc: bool = False

    @property
    def namespace(self) -> str:
        """Its name under torch.ops. Each backend has its own, so several can share a process."""
        return f"crf_torch_{self.subject}_{self.backend}"

    def files(self) -> list[Path]:
        """The sources and every header of ours that they reach, in a fixed order."""
        found = list(self.sources)
        for path in found:  # grows as headers turn up
            for name in _QUOTED_INCLUDE.findall(path.read_bytes()):
                places = (folder / name.decode() for folder in (path.parent, *self.include_dirs))
                header = next((place.resolve() for place in places if place.is_file()), None)
                if header is not None and header not in found:
                    found.append(header)
        return found

    def key(self) -> str:
        """A hash of what the binary depends on.

        It leaves out the compiler and all paths, so that a cache still serves a machine with no
        compiler, or another virtual environment.
        """
        libc = platform.libc_ver() if sys.platform == "linux" else None
        target = (sys.platform, platform.machine(), libc, str(torch.__version__))
        digest = hashlib.sha256(repr((target, self.compile_flags, self.link_flags)).encode())
        for path in self.files():
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()[:16]

    def cached_path(self) -> Path:
        return cache_dir() / f"{self.subject}-{self.backend}-{self.key()}.so"


def is_whole(path: Path) -> bool:
    """Whether the file has the size that its build recorded. Loading a cut one can crash."""
    try:
        return path.with_suffix(".size").read_bytes() == b"%d" % path.stat().st_size
    except OSError:
        return False


def cache_dir() -> Path:
    if chosen := os.environ.get("CRF_TORCH_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "crf_torch")
