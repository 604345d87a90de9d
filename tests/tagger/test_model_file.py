import json
import os
import random
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from crf_torch import Tagger
from tests.tagger.files import write_columns

VERSION_1 = Path(__file__).with_name("version-1.safetensors")


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), json.loads(file.metadata()["crf_torch"])


def write(path, tensors, description):
    safetensors.numpy.save_file(tensors, path, {"crf_torch": json.dumps(description)})
    return path


def test_a_version_1_file_still_loads_and_tags():
    tagger = Tagger.load(VERSION_1)
    assert tagger.tag([["Zoë", "Karison", "left", "Port", "Nolu", "for", "Taburg", "."]]) == [
        ["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "O", "B-LOC", "O"]
    ]


def test_a_file_written_from_the_documented_format(tmp_path):
    tensors = {
        "attribute_bytes": np.frombuffer("U:éU:b".encode(), np.uint8),
        "attribute_offsets": np.array([0, 4, 7]),
        "state_weights": np.array([[0, 9], [9, 0]], np.float32),
        "transitions": np.array([[1, 0], [3, 4]], np.float32),
    }
    description = {
        "format_version": 1,
        "kind": "crf",
        "format": "columns",
        "weights": "all",
        "columns": 1,
        "labels": ["Y", "X"],
        "template": "U:%x[0,0]\nB\n",
        "settings": {},
        "a key from a later version": True,
    }
    tagger = Tagger.load(write(tmp_path / "model", tensors, description))
    assert tagger.tag([["é"], ["b", "?"], ["é", "?"]]) == [["X"], ["Y", "Y"], ["X", "X"]]


@pytest.mark.parametrize("template", ["U:%x[0,0]", "default"])
def test_saving_a_loaded_model_gives_the_same_bytes(training, tmp_path, template):
    Tagger(template, seed=np.int64(3), l2=np.float32(1)).fit(training).save(tmp_path / "a")
    Tagger.load(tmp_path / "a").save(tmp_path / "b")
    Tagger.load(tmp_path / "a").fit(training).save(tmp_path / "c")
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1
    assert ("transitions" in contents(tmp_path / "a")[0]) == (template == "default")


def test_a_loaded_model_does_not_depend_on_its_file(tagger, testing, tmp_path):
    tagger.save(tmp_path / "model")
    loaded = Tagger.load(tmp_path / "model")
    (tmp_path / "model").write_bytes(bytes((tmp_path / "model").stat().st_size))
    assert loaded.tag(testing) == tagger.tag(testing)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version is 2, .* upgrade"),
        ({"format_version": "1"}, "format_version is missing or has the wrong type"),
        ({"kind": "hmm"}, "doesn't know its kind 'hmm'; upgrade"),
        ({"weights": "observed"}, "doesn't know its weights 'observed'"),
        ({"labels": ["O"]}, "state_weights is F32"),
        ({"labels": ["O"] * 7}, "a label is repeated"),
        ({"labels": [[]]}, "a label is not a string"),
        ({"columns": 0}, "reads a column that it lacks"),
        ({"template": "U:%x[0,0]"}, "its tensors should be"),
        ({"template": "U:%y"}, "its template, line 1"),
        ({"transitions": lambda t: t * np.float32("nan")}, "not finite"),
        ({"state_weights": lambda t: t.astype(np.float64)}, "state_weights is F64"),
        ({"attribute_offsets": lambda t: t + 1}, "attribute_offsets don't rise"),
        ({"attribute_offsets": lambda t: t[:0]}, "attribute_offsets don't rise"),
        ({"attribute_bytes": lambda t: t | 0x80}, "can't decode"),
    ],
)
def test_damaged_and_newer_files_are_refused(tmp_path, change, message):
    tensors, description = contents(VERSION_1)
    for key, value in change.items():
        if key in tensors:
            tensors[key] = value(tensors[key])
        else:
            description[key] = value
    with pytest.raises(ValueError, match=f"model.*{message}"):
        Tagger.load(write(tmp_path / "model", tensors, description))


def test_files_that_are_not_models(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "model"
    for data in (b"", b"a X\nb Y\n", whole[:5], whole[:100], whole[:-1]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="model is not a crf-torch model, or is cut short"):
            Tagger.load(path)
    safetensors.numpy.save_file({"weight": np.zeros(1)}, path)
    with pytest.raises(ValueError, match="a safetensors file, but not a crf-torch model"):
        Tagger.load(path)
    with pytest.raises(FileNotFoundError):
        Tagger.load(tmp_path / "absent")


def test_changed_bytes_give_an_error_or_a_working_model(tmp_path):
    whole, generator, refused = VERSION_1.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(whole)
        data[generator.randrange(generator.choice([1000, len(data)]))] ^= 1 << generator.randrange(
            8
        )
        (tmp_path / "model").write_bytes(data)
        try:
            tagger = Tagger.load(tmp_path / "model")
        except ValueError as error:
            refused += 1
            assert "model" in str(error)
        else:
            assert set(tagger.tag([["Port", "Nolu"]])[0]) <= set(tagger.labels)
    assert 0 < refused < 300


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tagger, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    old = VERSION_1.read_bytes()
    (tmp_path / "model").write_bytes(old)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="couldn't be saved .No space left"):
        tagger.save(tmp_path / "model")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model": old}


def test_saving_keeps_links_and_permissions(tagger, tmp_path):
    (tmp_path / "plain").touch()
    tagger.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "plain").chmod(0o640)
    (tmp_path / "link").symlink_to("plain")
    tagger.save(tmp_path / "link")
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "model").read_bytes()
    assert stat.S_IMODE((tmp_path / "plain").stat().st_mode) == 0o640


def test_saving_never_replaces_an_input_or_a_special_file(training, tmp_path):
    file = write_columns(tmp_path / "train.txt", training)
    tagger = Tagger(epochs=1).fit(file)
    with pytest.raises(ValueError, match="is also an input"):
        tagger.save(file)
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="regular file"):
            tagger.save(path)


def test_saving_replaces_only_a_model_however_damaged(tagger, tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "model"
    for data in (b"", whole, whole[:5], whole[:20], whole[:-1], whole[:50] + bytes(999)):
        path.write_bytes(data)
        tagger.save(path)
        assert Tagger.load(path).labels == tagger.labels
    foreign = safetensors.numpy.save({"weight": np.zeros(1)}, {"format": "pt"})
    for data in (b"1\n", b"notes", b'{"__metadata__":{"crf_torch": 1}}', foreign):
        path.write_bytes(data)
        with pytest.raises(FileExistsError, match="is not a crf-torch model"):
            tagger.save(path)
        assert path.read_bytes() == data
