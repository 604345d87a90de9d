"""benchmarks/reproduce.py, from end to end on a little generated data."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from crf_torch.data.sample import generate_sentences
from tests.tagger.files import write_columns

pytestmark = pytest.mark.slow


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    pytest.importorskip("pycrfsuite")
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    for corpus in ("conll2000", "jnlpba"):
        Path("data", corpus).mkdir(parents=True)
    for seed, name in enumerate(["train.txt", "test.txt"]):
        sentences = generate_sentences(100, seed)
        write_columns(Path("data/jnlpba", name), sentences)
        tagged = [[(word, word[-2:], label) for word, label in each] for each in sentences]
        write_columns(Path("data/conll2000", name), tagged)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["reproduce.py", *line.split()])
        importlib.import_module("reproduce").main()

    return run


def figures(part):
    return json.loads(Path("results", f"{part}.json").read_text())["figures"]


def test_every_part_runs_and_can_be_shown_again(reproduce, capsys):
    reproduce("data --sample 100")
    one, two, peer = map(figures("lbfgs").get, ["one", "two", "peer"])
    for ours in (one, two):
        assert ours["weights"] == peer["weights"]
        assert ours["objective"] == pytest.approx(peer["objective"], rel=1e-3)
        assert ours["f1"] == pytest.approx(peer["f1"], abs=0.02)
    assert figures("curves")["CRFsuite lbfgs"][-1] == peer  # one run, with one time
    assert [run["epochs"] for run in figures("curves")["CRFsuite l2sgd"][:3]] == [1, 2, 4]
    runs = [run for runs in figures("accuracy").values() for run in runs]
    assert all(run["f1"] > 0.5 for run in runs if "published recipe" not in run["name"])

    printed = capsys.readouterr().out
    for name in ("curves", "batches"):
        Path("results", f"{name}.png").unlink()
    reproduce("--redraw")
    assert capsys.readouterr().out == printed
    assert [path.read_bytes()[1:4] for path in Path("results").glob("*.png")] == [b"PNG"] * 2


def test_failures_leave_the_other_results(reproduce, monkeypatch):
    published, lbfgs = (
        importlib.import_module(f"reproduction.{n}") for n in ("published", "lbfgs")
    )
    monkeypatch.setattr(lbfgs, "run", lambda bench: 1 / 0)
    monkeypatch.setattr(published, "PUBLISHED_SGD", published.PUBLISHED_SGD | {"lr": 1e30})
    with pytest.raises(SystemExit, match="failed: lbfgs$"):
        reproduce("data --parts lbfgs published")
    assert figures("published")["sgd"]["diverged"]
    assert figures("published")["smd"]["f1"] > 0.5
    assert not Path("results/lbfgs.json").exists()
