"""Replaces a file in one step, and finds out beforehand whether that will work."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crf_torch.data.files import FilePath

# A model starts with its header's size, in 8 bytes of which the last 5 are zero, then the header.
_MODEL_START = bytes(5) + b'{"__metadata__":{"crf_torch":'


def check_output(path: FilePath, inputs: Iterable[FilePath] = ()) -> None:
    """Raises unless `path` can be written, is none of `inputs`, and holds nothing but a model."""
    name, target = os.fspath(path), Path(os.path.realpath(path))
    if name == "-" or name.endswith(os.sep) or (target.exists() and not target.is_file()):
        raise ValueError(f"{name}: a model must be saved as a regular file; give a file's name")
    if target.exists():
        if any(_is_same_file(target, source) for source in inputs):
            raise ValueError(f"{name} is also an input; save the model under another name")
        if not os.access(target, os.W_OK):
            raise PermissionError(f"{name} is read-only; save the model under another name")
        if target.stat().st_size and not _starts_like_a_model(target):
            raise FileExistsError(
                f"{name} exists and is not a crf-torch model; "
                "save the model under another name, or delete that file first"
            )
    try:
        _create_beside(target).unlink()
    except OSError as error:
        raise type(error)(
            f"{name}: can't write in the folder {target.parent} ({error.strerror}); "
            "choose a folder that exists and is writable"
        ) from None


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Gives a temporary file that takes the place of `path` if the block ends well."""
    target = Path(os.path.realpath(path))
    temporary = _create_beside(target)
    try:
        # A writer may replace the temporary file with one that only its owner can read.
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _create_beside(target: Path) -> Path:
    temporary = target.with_name(f".crf-torch-{secrets.token_hex(8)}.tmp")
    temporary.touch(exist_ok=False)
    return temporary


def _starts_like_a_model(target: Path) -> bool:
    """True also of a model that is cut short, or damaged further on."""
    with target.open("rb") as file:
        start = file.read(3 + len(_MODEL_START))[3:]
    return bool(start) and _MODEL_START.startswith(start)


def _is_same_file(target: Path, source: FilePath) -> bool:
    with suppress(OSError):
        return os.path.samestat(target.stat(), os.stat(0 if source == "-" else source))
    return False
