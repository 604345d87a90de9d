"""The model file: safetensors, with the description as JSON. docs/tagger.md gives the format."""

import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray

from crf_torch.chain.inputs import MAX_LABELS
from crf_torch.data.dictionary import Dictionary
from crf_torch.data.files import FilePath
from crf_torch.data.template import parse_template
from crf_torch.models import SparseCRF
from crf_torch.tagger.output import replacing
from crf_torch.tagger.pipeline import Pipeline

FORMAT_VERSION = 1

# One key, because safetensors writes several in an order that changes from run to run.
_METADATA_KEY = "crf_torch"
_VARIANT = {"kind": "crf", "format": "columns", "weights": "all"}


class _NotReadable(ValueError):
    """The file isn't damaged, but this version can't use it."""


def save_model(pipeline: Pipeline, path: FilePath) -> None:
    weights: dict[str, torch.Tensor] = {"state_weights": pipeline.crf.weight}
    if pipeline.template.has_transitions:
        weights["transitions"] = pipeline.crf.transitions
    tensors = {
        name: w.detach().to("cpu", torch.float32).contiguous().numpy()
        for name, w in weights.items()
    }
    if not all(map(_is_finite, tensors.values())):
        raise ValueError("some weights are not finite, so nothing was saved; train at a lower lr")
    tensors["attribute_bytes"] = pipeline.dictionary.data.numpy()
    tensors["attribute_offsets"] = pipeline.dictionary.offsets.numpy()
    description = {
        "format_version": FORMAT_VERSION,
        **_VARIANT,
        "columns": pipeline.columns,
        "labels": pipeline.labels,
        "template": pipeline.template.text,
        "settings": pipeline.settings,
    }
    metadata = {_METADATA_KEY: json.dumps(description, sort_keys=True)}
    try:
        with replacing(path) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{os.fspath(path)}: the model couldn't be saved ({error})") from None


def load_model(path: FilePath, device: torch.device) -> Pipeline:
    name = os.fspath(path)
    if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):
        raise ValueError(f"{name}: a model must be read from a regular file; give a file's name")
    open(path, "rb").close()  # a missing or unreadable file gets Python's own error
    try:
        with safetensors.safe_open(name, framework="numpy") as file:
            description = _read_description(file.metadata())
            pipeline = _assemble(description, file)
    except _NotReadable as error:
        raise ValueError(f"{name}: {error}") from None
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{name} is not a crf-torch model, or is cut short ({error}); "
            "give a file that training saved"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged ({error}); copy it again, or train again") from None
    pipeline.crf.to(device, torch.float32)
    return pipeline


def _read_description(metadata: dict[str, str] | None) -> dict[str, Any]:
    if not metadata or _METADATA_KEY not in metadata:
        raise _NotReadable("a safetensors file, but not a crf-torch model")
    description = json.loads(metadata[_METADATA_KEY])
    _require(isinstance(description, dict), "its description is not a JSON object")
    version = _entry(description, "format_version", int)
    _require(version >= 1, f"its format version is {version}")
    if version > FORMAT_VERSION:
        raise _NotReadable(
            f"its format version is {version}, and this crf-torch reads up to {FORMAT_VERSION}; "
            "upgrade crf-torch"
        )
    for key, known in _VARIANT.items():
        if (value := _entry(description, key, str)) != known:
            raise _NotReadable(
                f"this crf-torch doesn't know its {key} {value!r}; upgrade crf-torch"
            )
    return description


def _assemble(description: dict[str, Any], file: Any) -> Pipeline:
    labels = _entry(description, "labels", list)
    _require(all(isinstance(label, str) for label in labels), "a label is not a string")
    _require(len(set(labels)) == len(labels), "a label is repeated")
    _require(1 <= len(labels) <= MAX_LABELS, f"it has {len(labels)} labels")
    columns = _entry(description, "columns", int)
    template = parse_template(_entry(description, "template", str), "its template")
    _require(columns >= template.columns, "its template reads a column that it lacks")

    names = {"attribute_bytes", "attribute_offsets", "state_weights"}
    names |= {"transitions"} if template.has_transitions else set()
    _require(set(file.keys()) == names, f"its tensors should be {', '.join(sorted(names))}")
    dictionary = _read_dictionary(file)
    weights = {"weight": _read(file, "state_weights", "F32", [len(dictionary), len(labels)])}
    if template.has_transitions:
        weights["transitions"] = _read(file, "transitions", "F32", [len(labels), len(labels)])
    _require(all(map(_is_finite, weights.values())), "some weights are not finite")

    crf = SparseCRF(len(dictionary), len(labels), transitions=template.has_transitions)
    for name, array in weights.items():
        getattr(crf, name).data = torch.from_numpy(array)
    settings = _entry(description, "settings", dict)
    return Pipeline(template, columns, dictionary, labels, crf, settings)


def _read_dictionary(file: Any) -> Dictionary:
    data = _read(file, "attribute_bytes", "U8")
    offsets = _read(file, "attribute_offsets", "I64")
    _require(
        len(offsets) > 1
        and offsets[0] == 0
        and offsets[-1] == len(data)
        and bool((offsets[1:] > offsets[:-1]).all()),
        "attribute_offsets don't rise from 0 to the number of bytes",
    )
    data.tobytes().decode("utf-8", "surrogatepass")  # raises a ValueError
    _require(not (data[offsets[:-1]] >> 6 == 0b10).any(), "an attribute starts inside a character")
    return Dictionary(torch.from_numpy(data), torch.from_numpy(offsets))


def _read(file: Any, name: str, dtype: str, shape: list[int] | None = None) -> NDArray[Any]:
    """Without `shape`, a vector of any length."""
    header = file.get_slice(name)
    found = f"{name} is {header.get_dtype()} {header.get_shape()}"
    fits = len(header.get_shape()) == 1 if shape is None else header.get_shape() == shape
    _require(fits and header.get_dtype() == dtype, f"{found}, not {dtype} {shape or '[N]'}")
    return file.get_tensor(name)


def _entry(description: dict[str, Any], key: str, kind: type) -> Any:
    _require(type(description.get(key)) is kind, f"its {key} is missing or has the wrong type")
    return description[key]


def _is_finite(array: NDArray[np.float32]) -> bool:
    return bool(np.isfinite(array).all())


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
