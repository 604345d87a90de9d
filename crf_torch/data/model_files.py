"""What every model file shares: safetensors, with a description as JSON. See docs/model-file.md."""

import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray

from crf_torch.data.files import FilePath
from crf_torch.data.output import replacing
from crf_torch.data.printing import printable_line
from crf_torch.data.strings import Strings

FORMAT_VERSION = 5
TOPIC_MODELS = ("hdp", "lda")  # the other kinds are taggers

# One key, because safetensors writes several in an order that changes from run to run.
METADATA_KEY, CHECKPOINT_KEY = "crf_torch", "crf_torch_checkpoint"

Tensors = dict[str, NDArray[Any]]
Description = dict[str, Any]
Model = TypeVar("Model")


class NotReadable(ValueError):
    """The file isn't damaged, but the reader can't use it."""


def write_model(path: FilePath, tensors: Tensors, description: Description) -> None:
    metadata = {METADATA_KEY: json.dumps(description, sort_keys=True)}
    try:
        with replacing(path) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{os.fspath(path)}: the model couldn't be saved ({error})") from None


def read_model(path: FilePath, assemble: Callable[[Description, Any], Model]) -> Model:
    """`assemble` gets the description and the open file. Its ValueErrors mean damage."""
    name = os.fspath(path)
    if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):
        raise ValueError(f"{name}: a model must be read from a regular file; give a file's name")
    open(path, "rb").close()  # a missing or unreadable file gets Python's own error
    try:
        with safetensors.safe_open(name, framework="numpy") as file:
            return assemble(_description(file.metadata()), file)
    except NotReadable as error:
        raise ValueError(f"{name}: {error}") from None
    except safetensors.SafetensorError as error:
        reason = printable_line(str(error))[:200]  # it may quote the file
        raise ValueError(
            f"{name} is not a crf-torch model, or is cut short ({reason}); give a file that "
            "training saved, or `crf-torch convert` a model of CRFsuite or CRF++"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged ({error}); copy it again, or train again") from None


def string_tensors(noun: str, strings: Strings) -> Tensors:
    return {f"{noun}_bytes": strings.data.numpy(), f"{noun}_offsets": strings.offsets.numpy()}


def read_strings(file: Any, noun: str) -> Strings:
    """There is at least one, and none is empty."""
    data = read_tensor(file, f"{noun}_bytes", "U8")
    offsets = read_tensor(file, f"{noun}_offsets", "I64")
    require(
        len(offsets) > 1
        and offsets[0] == 0
        and offsets[-1] == len(data)
        and bool((offsets[1:] > offsets[:-1]).all()),
        f"{noun}_offsets don't rise from 0 to the number of bytes",
    )
    data.tobytes().decode("utf-8", "surrogatepass")  # raises a ValueError
    require(not (data[offsets[:-1]] >> 6 == 0b10).any(), f"{noun}_offsets split a character")
    return Strings(torch.from_numpy(data), torch.from_numpy(offsets))


def read_tensor(file: Any, name: str, dtype: str, shape: list[int] | None = None) -> NDArray[Any]:
    """Without `shape`, a vector of any length."""
    header = file.get_slice(name)
    found = f"{name} is {header.get_dtype()} {header.get_shape()}"
    fits = len(header.get_shape()) == 1 if shape is None else header.get_shape() == shape
    require(fits and header.get_dtype() == dtype, f"{found}, not {dtype} {shape or '[N]'}")
    return file.get_tensor(name)


def entry(description: Description, key: str, *kinds: type) -> Any:
    require(type(description.get(key)) in kinds, f"its {key} is missing or has the wrong type")
    return description[key]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _description(metadata: dict[str, str] | None) -> Description:
    if metadata and CHECKPOINT_KEY in metadata:
        raise NotReadable(
            "a checkpoint, not a model; finish its training with the same command and --resume"
        )
    if not metadata or METADATA_KEY not in metadata:
        raise NotReadable("a safetensors file, but not a crf-torch model")
    description = json.loads(metadata[METADATA_KEY])
    require(isinstance(description, dict), "its description is not a JSON object")
    version = entry(description, "format_version", int)
    require(version >= 1, f"its format version is {version}")
    if version > FORMAT_VERSION:
        raise NotReadable(
            f"its format version is {version}, and this crf-torch reads up to {FORMAT_VERSION}; "
            "upgrade crf-torch"
        )
    return description
