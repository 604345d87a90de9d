"""--model, --states and --unknown-label."""

import json
from pathlib import Path

import pytest

from crf_torch import Tagger
from crf_torch.data.sample import generate_sentences
from tests.tagger.files import write_columns
from tests.tagger.test_hmm_tagger import hidden


@pytest.mark.parametrize("model", ["hmm", "memm"])
def test_every_command_takes_the_model(run, model):
    trained = run(f"train train.txt -o new --model {model} --dev test.txt --json")
    assert json.loads(trained.stdout)["objective"] > 0
    accuracy = json.loads(run("eval new test.txt --json").stdout)["accuracy"]
    assert accuracy > 0.9
    assert (
        json.loads(run("eval - --json", run("tag new test.txt").stdout).stdout)["accuracy"]
        == accuracy
    )
    assert run("tag new test.txt --marginals").stdout.startswith("# 0.")
    assert "\n# 1 " in run("tag new test.txt --nbest 2").stdout
    assert json.loads(run("inspect new --json").stdout)["model"] == model
    assert "runner-up" in run("inspect new test.txt --line 2").stdout
    piped = run(f"train - -o piped --model {model} --dev test.txt", Path("train.txt").read_text())
    assert "reading all of standard input first" in piped.stderr
    assert Path("piped").read_bytes() == Path("new").read_bytes()


def test_an_hmm_is_shown_as_probabilities(run):
    Path("data").write_text("the D\ndog N\n\nthe D\ncat N\n\nthe D\ncat N\n")
    Path("template").write_text("U:%x[0,0]\n")
    trained = run("train data -o new --model hmm --template template --states 1 --smoothing 1e-9")
    assert "2 labels in 2 states" in trained.stderr
    report = json.loads(run("inspect new --json").stdout)
    assert report["states"]["D"] == {"label": "D", "start": pytest.approx(0, abs=1e-6)}
    text = run("inspect new --top 1").stdout
    assert "D: the most telling symbols\n  1.000  U:the\n" in text
    assert "N: the most telling symbols\n  0.500  U:cat\n" in text
    assert "\nD  0.000  1.000\n" in text


def test_states_by_label_and_without_labels(run):
    assert run("train train.txt -o new --model hmm --states O=3 --states B-PER=2").exit_code == 0
    states = json.loads(run("inspect new --json").stdout)["states"]
    assert {"O/3", "B-PER/2", "I-PER"} <= set(states) and len(states) == 10
    Path("words").write_text("a\nb\n\nb\na\n")
    assert run("train words -o new --model hmm --states 11").exit_code == 0
    assert Tagger.load("new").labels == [f"{n:02}" for n in range(11)]


@pytest.mark.parametrize("states", ["x", "=2", "O=", "2 --states O=2", "O=2 --states O=3"])
def test_bad_states_are_a_usage_error(run, states):
    result = run(f"train train.txt -o new --model hmm --states {states}")
    assert result.exit_code == 2 and "--states" in result.stderr


@pytest.mark.parametrize("source", ["some.txt", "-", "some.txt --model hmm"])
def test_partly_labelled_files(run, source):
    sentences = generate_sentences(700, seed=1)
    text = write_columns(
        Path("some.txt"), hidden(sentences[:400], 0) + hidden(sentences[400:], 0.5)
    )
    assert run(f"train {source} -o new --unknown-label ?", text.read_text()).exit_code == 0
    assert json.loads(run("eval new test.txt --json").stdout)["accuracy"] > 0.88
    assert "?" not in Tagger.load("new").labels


def test_eval_leaves_out_unknown_labels(run):
    Path("tagged").write_text("a X X\nb ? Y\nc Y X\n")
    assert json.loads(run("eval tagged --unknown-label ? --json").stdout)["accuracy"] == 0.5
    Path("some").write_text("On O\nMonday O\n\nOn -\n")
    result = run("eval model some --unknown-label - --json")
    assert json.loads(result.stdout)["tokens"] == 2 and "2 of 3 tokens" in result.stderr


def test_a_marker_is_no_attribute(run):
    Path("data").write_text("X a\n? b\nY c\n")
    run("train data -o new --format attributes --unknown-label ?")
    report = json.loads(run("inspect new data --line 2 --json").stdout)
    assert (report["token"], report["file_label"]) == ("b", None)
