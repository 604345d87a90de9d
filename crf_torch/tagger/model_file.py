"""The model file: safetensors, with the description as JSON. docs/model-file.md has the format."""

import json
import os
from dataclasses import asdict
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray

from crf_torch.chain.constraints import Constraints
from crf_torch.chain.inputs import MAX_LABELS
from crf_torch.chain.schemes import SCHEMES
from crf_torch.data.columns import MAX_COLUMNS
from crf_torch.data.dictionary import Dictionary
from crf_torch.data.files import FilePath
from crf_torch.data.printing import printable_line
from crf_torch.data.template import parse_template
from crf_torch.models import SparseCRF
from crf_torch.sparse.pattern import Pattern
from crf_torch.tagger.building import make_model
from crf_torch.tagger.checkpoint_file import CHECKPOINT_KEY
from crf_torch.tagger.hidden_states import HiddenStates
from crf_torch.tagger.kinds import KINDS
from crf_torch.tagger.options import CHOICES, FLOODING_DEFAULTS, GRAPH_CHOICES, ModelOptions
from crf_torch.tagger.output import replacing
from crf_torch.tagger.pipeline import Pipeline
from crf_torch.tagger.schemes import constraints_of
from crf_torch.tagger.symbols import Symbols

FORMAT_VERSION = 5

# One key, because safetensors writes several in an order that changes from run to run.
_METADATA_KEY = "crf_torch"
_ADDED_IN_VERSION_2 = {"edges": False, "min_frequency": 1, "init_weight": 0.0, "sequences_seen": 0}

Tensors = dict[str, NDArray[Any]]


class _NotReadable(ValueError):
    """The file isn't damaged, but this version can't use it."""


def save_model(pipeline: Pipeline, path: FilePath) -> None:
    """A model that was trained with `l1` is saved without its zero weights."""
    tensors = _weight_tensors(pipeline)
    if not all(_is_finite(array) for array in tensors.values() if array.dtype == np.float32):
        raise ValueError("some weights are not finite, so nothing was saved; train at a lower lr")
    dictionary = pipeline.dictionary
    if pipeline.settings.get("l1"):
        dictionary = dictionary.keep(torch.from_numpy(_drop_zeros(tensors)))
    tensors["attribute_bytes"] = dictionary.data.numpy()
    tensors["attribute_offsets"] = dictionary.offsets.numpy()
    options = pipeline.options
    description = {
        "format_version": (version := _oldest_version(options)),
        **(asdict(options) if version >= 4 else options.recorded()),
        "columns": pipeline.columns,
        "labels": pipeline.labels,
        "template": None if pipeline.template is None else pipeline.template.text,
        "settings": pipeline.settings,
        "sequences_seen": pipeline.sequences_seen,
    }
    if pipeline.more_columns:
        description["more_columns"] = True
    description["kind"] = description.pop("model", "crf")
    for key in ("label_column", "feature_columns", "states", "unknown_label"):
        if description.get(key) is None:
            description.pop(key, None)
    if version == 2:
        del description["constraints"]
    metadata = {_METADATA_KEY: json.dumps(description, sort_keys=True)}
    try:
        with replacing(path) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{os.fspath(path)}: the model couldn't be saved ({error})") from None


def _oldest_version(options: ModelOptions) -> int:
    """That holds the model, so that older readers can open it."""
    if options.model != "crf":
        return 5
    return 4 if not options.is_plain else 2 if options.constraints is None else 3


def _weight_tensors(pipeline: Pipeline) -> Tensors:
    crf = pipeline.crf
    pattern = crf._pattern
    if pattern is None:
        tensors: dict[str, torch.Tensor] = {"state_weights": crf.weight.float()}
    else:
        tensors = {
            "weights": crf.weight.float(),
            "weight_offsets": pattern.offsets,
            "weight_columns": pattern.columns,
        }
    if pipeline.options.has_transitions(pipeline.template):
        tensors["transitions"] = crf.transitions.float()
        if pattern is not None:
            tensors["transition_mask"] = crf._transition_mask.to(torch.uint8)
    return {name: t.detach().cpu().contiguous().numpy() for name, t in tensors.items()}


def _drop_zeros(tensors: Tensors) -> NDArray[np.bool_]:
    """Rewrites `tensors` as a pattern of the other weights, and says which attributes remain."""
    if "state_weights" in tensors:
        weights = tensors.pop("state_weights")
        kept = np.flatnonzero(weights)
        offsets = np.arange(len(weights) + 1) * weights.shape[1]
        columns = (kept % weights.shape[1]).astype(np.int32)
    else:
        weights, offsets = tensors["weights"], tensors["weight_offsets"]
        kept = np.flatnonzero(weights)
        columns = tensors["weight_columns"][kept]
    offsets = np.searchsorted(kept, offsets)
    remaining = np.diff(offsets) > 0
    remaining[0] |= len(kept) == 0  # a model has at least one attribute
    tensors["weights"], tensors["weight_columns"] = weights.ravel()[kept], columns
    tensors["weight_offsets"] = np.append(0, offsets[1:][remaining])
    if "transitions" in tensors:
        tensors["transition_mask"] = (tensors["transitions"] != 0).astype(np.uint8)
    return remaining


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
        reason = printable_line(str(error))[:200]  # it may quote the file
        raise ValueError(
            f"{name} is not a crf-torch model, or is cut short ({reason}); give a file that "
            "training saved, or `crf-torch convert` a model of CRFsuite or CRF++"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged ({error}); copy it again, or train again") from None
    pipeline.crf.to(device, torch.float32)
    return pipeline


def _read_description(metadata: dict[str, str] | None) -> dict[str, Any]:
    if metadata and CHECKPOINT_KEY in metadata:
        raise _NotReadable(
            "a checkpoint, not a model; finish its training with the same command and --resume"
        )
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
    choices = {"kind": tuple(KINDS) if version >= 5 else ("crf",), **CHOICES}
    if version >= 4:
        choices |= GRAPH_CHOICES
    if version == 3 or (version >= 4 and description.get("constraints") is not None):
        choices["constraints"] = tuple(SCHEMES)
    else:
        description["constraints"] = None
    for key, known in choices.items():
        if (value := _entry(description, key, str)) not in known:
            raise _NotReadable(
                f"this crf-torch doesn't know its {key} {value[:40]!r}; upgrade crf-torch"
            )
    return _ADDED_IN_VERSION_2 | description if version == 1 else description


def _assemble(description: dict[str, Any], file: Any) -> Pipeline:
    labels = _entry(description, "labels", list)
    _require(all(isinstance(label, str) for label in labels), "a label is not a string")
    _require(len(set(labels)) == len(labels), "a label is repeated")
    _require(1 <= len(labels) <= MAX_LABELS, f"it has {len(labels)} labels")
    fields = ("label_column", "feature_columns") if description["format"] == "conllu" else ()
    options = ModelOptions(
        description["format"],
        description["weights"],
        _entry(description, "edges", bool),
        _entry(description, "min_frequency", int),
        _entry(description, "init_weight", int, float),
        description["constraints"],
        **{key: _entry(description, key, str) for key in fields},
        **_graph_options(description),
        model=description["kind"],
        states=description.get("states"),
        unknown_label=description.get("unknown_label"),
    )
    settings = _entry(description, "settings", dict)
    seen = _entry(description, "sequences_seen", int)
    _require(0 <= seen < 2**63, f"it has seen {seen} sequences")
    columns, template = _entry(description, "columns", int), None
    if options.has_template:
        template = parse_template(_entry(description, "template", str), "its template")
        template.require_graph(options.is_grid)
        _require(columns <= MAX_COLUMNS, f"it has {columns} columns")
        _require(columns >= template.columns, "its template reads a column that it lacks")
        _require(not fields or columns == len(options.fields) - 1, "its columns aren't its fields")
    else:
        _require(columns == 0, f"it has columns, which the {options.format} format lacks")

    has_pattern = "state_weights" not in file.keys()  # noqa: SIM118
    names = {"attribute_bytes", "attribute_offsets"}
    names |= {"weights", "weight_offsets", "weight_columns"} if has_pattern else {"state_weights"}
    if options.has_transitions(template):
        names |= {"transitions", "transition_mask"} if has_pattern else {"transitions"}
    _require(set(file.keys()) == names, f"its tensors should be {', '.join(sorted(names))}")
    dictionary = _read_dictionary(file)
    constraints, states = constraints_of(labels, options.constraints), len(labels)
    if options.model == "hmm":
        _require(not has_pattern, "an HMM must have state_weights")
        Symbols.of(template, dictionary)  # checks the attributes' order
        hidden = HiddenStates.of(labels, options.states)
        constraints, states = hidden.constraints, len(hidden.names)
    crf = _read_crf(file, names, len(dictionary), states, constraints, options)
    more = "more_columns" in description and _entry(description, "more_columns", bool)
    return Pipeline(template, columns, dictionary, labels, crf, settings, options, seen, more)


def _graph_options(description: dict[str, Any]) -> dict[str, Any]:
    if description["format_version"] < 4:
        return {}
    options = {key: description[key] for key in GRAPH_CHOICES}
    if options["inference"] == "flooding":
        options |= {key: _entry(description, key, int, float) for key in FLOODING_DEFAULTS}
    return options | {"untied": _entry(description, "untied", bool)}


def _read_crf(
    file: Any,
    names: set[str],
    attributes: int,
    labels: int,
    constraints: Constraints | None,
    options: ModelOptions,
) -> SparseCRF:
    shape = options.transitions_shape(labels)
    pattern, mask = None, np.full(shape, "transitions" in names, np.uint8)
    if "state_weights" in names:
        weights = {"weight": _read(file, "state_weights", "F32", [attributes, labels])}
    else:
        offsets = _read(file, "weight_offsets", "I64", [attributes + 1])
        columns = _read(file, "weight_columns", "I32")
        pattern = Pattern(torch.from_numpy(offsets), torch.from_numpy(columns), labels)
        weights = {"weight": _read(file, "weights", "F32", [len(columns)])}
        if "transition_mask" in names:
            mask = _read(file, "transition_mask", "U8", list(shape))
        _require(mask.max() <= 1, "transition_mask holds more than 0 and 1")
    free = torch.from_numpy(mask == 1)
    crf = make_model(attributes, pattern, free, constraints, options, free.device)  # checks it
    if "transitions" in names:
        weights["transitions"] = _read(file, "transitions", "F32", list(shape))
    _require(all(map(_is_finite, weights.values())), "some weights are not finite")
    for name, array in weights.items():
        getattr(crf, name).data = torch.from_numpy(array)
    _require(not crf.transitions[~crf._transition_mask].any(), "a masked transition isn't 0")
    return crf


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


def _entry(description: dict[str, Any], key: str, *kinds: type) -> Any:
    _require(type(description.get(key)) in kinds, f"its {key} is missing or has the wrong type")
    return description[key]


def _is_finite(array: NDArray[np.float32]) -> bool:
    return bool(np.isfinite(array).all())


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
