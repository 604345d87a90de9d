import gzip
import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file

from crf_torch import Tagger


def test_train_gives_the_taggers_model_from_a_file_gzip_or_standard_input(run):
    data = Path("train.txt").read_bytes()
    Path("train.gz").write_bytes(gzip.compress(data.decode().encode("utf-16")))
    for source in ("train.txt", "train.gz --encoding utf-16", "-"):
        result = run(f"train {source} -o new", input=data)
        assert (result.exit_code, result.stdout) == (0, "")
        assert "100 sequences" in result.stderr and "saved new" in result.stderr
        assert Path("new").read_bytes() == Path("model").read_bytes()


def test_train_passes_on_every_option(run):
    Path("template").write_text("U:%x[0,0]\nB\n")
    options = "--epochs 2 --batch-size 3 --lr 0.05 --l2 0.5 --seed 4 --threads 1"
    run(f"train train.txt -o new --template template {options}")
    assert torch.get_num_threads() == 1
    tagger = Tagger("template", epochs=2, batch_size=3, lr=0.05, l2=0.5, seed=4)
    tagger.fit("train.txt").save("model")
    assert Path("new").read_bytes() == Path("model").read_bytes()


def test_the_objective_is_that_of_the_saved_model(run):
    Path("template").write_text("U:%x[0,0]\n")
    result = run("train - -o new --template template --epochs 7 --l2 0.5 --json", "a X\nb Y\n")
    weights = load_file("new")["state_weights"].tolist()  # rows a and b, columns X and Y
    loss = sum(math.log(sum(map(math.exp, row))) - row[i] for i, row in enumerate(weights))
    penalty = 0.5 * sum(w * w for row in weights for w in row)
    report = json.loads(result.stdout)
    assert report.pop("seconds") > 0
    assert report == {"epochs": 7, "objective": pytest.approx(loss + penalty, rel=1e-5)}


def test_dev_scores_each_epoch_and_saves_the_best(run):
    result = run("train train.txt -o new --dev test.txt --epochs 3 --json")
    report = json.loads(result.stdout)
    assert result.stderr.count("dev F1") == 3
    assert f"keeping epoch {report['best_epoch']}" in result.stderr
    assert report["dev"] == json.loads(run("eval new test.txt --json").stdout)


def test_tag_prints_the_columns_and_the_label(run):
    expected = Tagger.load("model").tag([["Kaluville", "#"], ["é"]])
    (a, b), (c,) = expected
    result = run("tag model -", "Kaluville\n#\n\n\né")
    assert result.stdout == f"Kaluville\t{a}\n#\t{b}\n\né\t{c}\n\n"
    result = run("tag model - --encoding cp1252", "é  NEW\r\n".encode("cp1252"))
    assert result.stdout == f"é\tNEW\t{c}\n\n"
    assert run("tag model -", "").stdout == ""


def test_a_pipe_gets_control_characters_unchanged(run):
    assert run("tag model -", "\x1b[31mred\n").stdout.startswith("\x1b[31mred\t")


def test_eval_agrees_with_tag(run):
    rows = [line.split("\t") for line in run("tag model test.txt").stdout.split("\n") if line]
    report = json.loads(run("eval model test.txt --json").stdout)
    assert report["accuracy"] == sum(gold == found for _, gold, found in rows) / len(rows)
    assert report["labels"]["PER"]["support"] == sum(gold == "B-PER" for _, gold, _ in rows)
    assert set(report) == {"accuracy", "precision", "recall", "f1", "unit", "tokens", "labels"}
    assert f"{100 * report['f1']:.2f}" in run("eval model test.txt").stdout


def test_each_device_trains_tags_and_scores(run, device):
    data = "a X\nb Y\n\nb Y\n"
    Path("small.txt").write_text(data)
    Path("template").write_text("U:%x[0,0]\nB\n")
    options = f"--template template --epochs 2 --dev small.txt --json --device {device}"
    assert json.loads(run(f"train small.txt -o new {options}").stdout)["dev"]["f1"] == 1
    assert run(f"tag new - --device {device}", "b\na\n").stdout == "b\tY\na\tX\n\n"


def test_demo_says_that_it_is_generated_and_writes_nothing(run, folder):
    before = set(folder.iterdir())
    result = run("demo")
    assert result.exit_code == 0 and set(folder.iterdir()) == before
    assert all(text in result.stdout for text in ("generated", "all chunks", "/B-"))


@pytest.mark.parametrize(
    ("line", "input", "message"),
    [
        ("train absent.txt -o model", "", "absent.txt: No such file"),
        ("train . -o model", "", ".: Is a directory"),
        ("train - -o model", "", "standard input has no tokens"),
        ("train - -o model", "a,X\nb,Y\n", "line 1: 1 column, but training needs"),
        ("train - -o model", "a X\nb\nc Y\n", "standard input, line 2: 1 column"),
        ("train - -o model", b"\xe9 X\n", "line 1: byte 0xe9 is not utf-8 text; pass its --enc"),
        ("train - -o model --dev -", "", "Only one input"),
        ("train train.txt -o model --dev -", "a b X\n", "3 columns, but scoring needs 2"),
        ("train train.txt -o model --template -", "\x1b]0;x\n", "not '\\x1b]0;x'"),
        ("train train.txt -o model --template -", "U\nB:%x[0,0]", "line 2: B lines with macros"),
        ("train train.txt -o model --template nope", "", "the presets are default and conll2000"),
        ("train train.txt -o model --device cuda:99", "", "cuda:99 isn't available"),
        ("train train.txt -o model --l2 -1", "", "l2"),
        ("train train.txt -o model --lr 1e38 --l2 0", "", "training diverged"),
        ("train train.txt -o model --epochs 0", "", "See 'crf-torch train --help'"),
        ("train train.txt", "", "Missing option '-o'"),
        ("train absent.txt -o nowhere/model", "", "nowhere/model: can't write in the folder"),
        ("train train.txt -o .", "", "regular file"),
        ("train train.txt -o -", "", "regular file"),
        ("train train.txt -o ./train.txt", "", "is also an input"),
        ("train train.txt -o test.txt --dev test.txt", "", "is also an input"),
        ("train train.txt -o test.txt --template test.txt", "", "is also an input"),
        ("train train.txt -o test.txt", "", "test.txt exists and is not a crf-torch model"),
        ("train - -o model", "a " * 700, "700 columns, over the limit of 256; a line holds one"),
        ("train - -o model", "It rains .\nWe stay at home .\n", "a line holds one token"),
        ("tag model -", "We stay at home .\n", "a line holds one token"),
        ("eval model -", "We stay at home .\n", "a line holds one token"),
        ("tag model a.conllu", "", "a.conllu: CoNLL-U is not supported; make a column file"),
        ("train a.CoNLLU.gz -o model", "", "CoNLL-U is not supported"),
        ("tag - test.txt", "", "-: a model must be read from a regular file"),
        ("tag test.txt model", "", "test.txt is not a crf-torch model"),
        ("tag model '\x1b[2J'", "", "\\x1b[2J: No such file"),
        ("eval model -", "a\n", "1 column, but scoring needs 2"),
        ("trian", "", "No such command"),
    ],
)
def test_a_mistake_ends_in_one_line_and_changes_no_file(run, folder, line, input, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run(line, input)
    *progress, last = result.stderr.splitlines()
    assert result.exit_code != 0 and result.stdout == ""
    assert last.startswith("error: ") and message in last
    assert not progress or "--lr" in line
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_warning_is_one_line(run):
    result = run("train - -o new --epochs 1", "a X\n" * 1001)
    assert result.stderr.startswith("warning: standard input is one sequence of 1,001 tokens")


def test_scoring_o_by_token_warns_once(run):
    Path("plain.txt").write_text("Ada PER\nsings O\n")
    for line in ("train plain.txt -o new --dev plain.txt --epochs 3", "eval new plain.txt"):
        assert run(line).stderr.count("F1 counts tokens, O included") == 1
    assert run("eval model test.txt").stderr == ""


def test_tag_warns_of_labels_in_the_place_of_a_feature(run):
    run("train - -o new --epochs 1", "Ada NNP B-PER\nsings VBZ O\n")
    assert "looks like labels" in run("tag new -", "Ada B-PER\n" * 19 + "Oslo B-LOC\n").stderr
    for data in ("Ada NNP\nsings O\n", "Ada NNP B-PER\n"):
        assert run("tag new -", data).stderr == ""
