"""benchmarks/models.py hides the right labels, and answers `annotate` with the true ones."""

import importlib
from pathlib import Path

import pytest

from crf_torch import Tagger
from crf_torch.data.sample import generate_sentences
from tests.tagger.files import write_columns


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("models")


@pytest.fixture
def train(tmp_path):
    write_columns(tmp_path / "train.txt", generate_sentences(20, 0))
    return tmp_path / "train.txt"


def words(path):
    return [line.split()[:-1] for line in path.read_text(encoding="utf-8").split("\n")]


def known(benchmark, path):
    return {line: label for line, label in benchmark.labels_by_line(path).items() if label != "?"}


@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_a_share_of_the_labels_stays(benchmark, train, tmp_path, share):
    hidden = benchmark.hide_labels(train, tmp_path / "hidden.txt", share, 0)
    truth, kept = known(benchmark, train), known(benchmark, hidden)
    assert words(hidden) == words(train)
    assert kept.items() <= truth.items() and len(kept) == round(share * len(truth))


def test_the_peer_gets_the_attributes_of_the_template(benchmark, tmp_path):
    (path := tmp_path / "train.txt").write_text("a X\nb Y\n\na Y\n")
    tagger = Tagger("U0:%x[0,0]\nU1:%x[1,0]\n", epochs=1).fit(path)
    ((a, b), first), ((last,), second) = benchmark.peer_examples(tagger, path)
    assert (first, second) == (["X", "Y"], ["Y"])
    assert a[0] == last[0] != b[0] and b[1] == last[1] != a[1]


@pytest.mark.slow
def test_the_typist_gives_true_labels(benchmark, train, tmp_path, monkeypatch):
    pytest.importorskip("pexpect")
    monkeypatch.chdir(Path(__file__).parents[2])
    pool, truth = benchmark.hide_labels(train, tmp_path / "pool.txt", 0, 0), known(benchmark, train)
    waits = benchmark.typist.waits([str(pool), "-o", str(tmp_path / "model")], truth, 4)
    answers = known(benchmark, tmp_path / "model.answers")
    assert len(waits) == 5 and len(answers) == 4 and answers.items() <= truth.items()
