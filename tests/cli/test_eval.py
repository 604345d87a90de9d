import gzip
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from crf_torch.cli import main

# conlleval: 8 tokens with 4 phrases; found: 5 phrases; correct: 3; accuracy: 62.50%.
PREDICTIONS = """\
-DOCSTART- -X- O O

a DT B-NP I-NP
b NN I-NP I-NP
c VB B-VP B-VP
d NN B-NP B-NP
-X- -X- I-NP I-NP
e NN I-NP B-NP
f NN I-NP B-NP

# # O O
"""


def evaluate(line, input=None):
    return CliRunner().invoke(main, f"eval {line}", input, catch_exceptions=False)


def report(text, options=""):
    return json.loads(evaluate(f"- --json {options}", text).stdout)


def test_a_file_of_predictions_gets_conllevals_numbers():
    scores = report(PREDICTIONS)
    assert (scores["tokens"], scores["accuracy"]) == (8, 5 / 8)
    assert (scores["precision"], scores["recall"]) == (3 / 5, 3 / 4)
    assert scores["labels"]["NP"] == {
        "precision": 2 / 4,
        "recall": 2 / 3,
        "f1": 4 / 7,
        "support": 3,
        "found": 4,
    }


def test_it_reads_the_same_however_it_was_saved(tmp_path):
    messy = "\ufeff" + PREDICTIONS.replace(" ", " \t").replace("\n", "\t \r\n").rstrip()
    short_boundary = PREDICTIONS.replace("-X- -X- I-NP I-NP", "-X-")
    assert report(messy.encode()) == report(short_boundary) == report(PREDICTIONS)
    (tmp_path / "out.gz").write_bytes(gzip.compress(PREDICTIONS.encode("utf-16")))
    from_file = evaluate(f"'{tmp_path}/out.gz' --encoding utf-16 --json").stdout
    assert json.loads(from_file) == report(PREDICTIONS)


def test_a_document_start_without_a_prediction_is_no_token():
    assert report("-DOCSTART- O\na B-X B-X\n-DOCSTART- O\nb I-X I-X\n")["tokens"] == 2


def test_two_columns_are_enough_and_a_tagger_may_find_nothing():
    assert report("B-X B-X\nO B-X\n")["precision"] == 0.5
    scores = report("a B-X O\nb I-X O\n")
    assert (scores["unit"], scores["f1"], scores["labels"]["X"]["support"]) == ("chunk", 0, 1)


def test_the_mode_and_the_scheme_are_named():
    text = "a B-X I-X\nb I-X I-X\n"
    modes = [report(text, options) for options in ("", "--strict")]
    assert [(m["f1"], m["strict"], m["scheme"]) for m in modes] == [
        (1, False, "BIO"),
        (0, True, "BIO"),
    ]
    assert "the CoNLL rules; scheme BIO" in evaluate("-", text).stdout
    result = evaluate("- --strict --scheme iob1", text)
    assert "strict rules; scheme IOB1" in result.stdout
    assert result.stderr.startswith("warning: the true labels break IOB1")


def test_the_confusion_is_given_on_request():
    text = "a NN NN\nb NN \x1b[2J\nc VB NN\nd VB VB\n"
    assert "confusion" not in report(text)
    expected = {"NN": {"\x1b[2J": 1, "NN": 1}, "VB": {"NN": 1, "VB": 1}}
    assert report(text, "--confusion")["confusion"] == expected
    shown = evaluate("- --confusion", text).stdout
    assert "\nNN        1   1   .\n" in shown and "\x1b" not in shown and "all tokens" in shown


def test_what_tag_prints_scores_as_the_model_does(run):
    Path("hard.txt").write_text(
        "\n".join(
            " ".join([*map(str.lower, cells[:1]), *cells[1:]])
            for cells in map(str.split, Path("test.txt").read_text().split("\n"))
        )
    )
    tagged = run("tag model hard.txt").stdout
    for options in ("", "--strict --confusion", "--scheme BIO --confusion --json"):
        direct = run(f"eval model hard.txt {options}")
        assert direct.exit_code == 0 and direct.stdout == run(f"eval - {options}", tagged).stdout
    assert 0 < json.loads(direct.stdout)["f1"] < 1
    for line, message in (("model", "Missing argument 'FILE'"), ("test.txt", "name the model")):
        result = run(f"eval {line}")
        assert result.exit_code != 0 and message in result.stderr


def test_words_in_the_place_of_plain_labels_get_a_warning():
    assert "may not be true labels" in evaluate("-", "Rain NN\nfell VBD\n. .\n").stderr


@pytest.mark.parametrize(
    ("line", "input", "message"),
    [
        ("", "", "Missing argument 'FILE'"),
        ("a b c", "", "Got 3 files"),
        ("absent.txt", "", "absent.txt: No such file"),
        ("a.conllu.gz", "", "Missing argument 'MODEL'"),
        ("- --format crfsuite", "", "Missing argument 'MODEL'"),
        ("-", "\n-X- O O\n-DOCSTART- O O\n", "standard input has no tokens"),
        ("-", "\na,O,O\n", "line 2: 1 column, but without a model"),
        ("-", "a O\nb O O\nc O O\n", "line 1: 2 columns, but line 2 has 3"),
        ("-", "Rain NN B-NP\n", "has cells such as 'NN'"),
        ("- --strict", "a NN NN\n", "don't mark chunks"),
        ("- --strict", "a O B-X\n", "needs a scheme"),
        ("- --scheme BIX", "a B-X B-X\n", "unknown scheme 'BIX'; use one of BIO"),
        ("- --scheme BIO", "a B-X S-X\n", "'S-X' is not BIO"),
    ],
)
def test_a_mistake_ends_in_one_line(line, input, message):
    result = evaluate(line, input)
    assert result.exit_code != 0 and result.stdout == ""
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert message in result.stderr
