import json

import pytest
from click.testing import CliRunner

from crf_torch import Tagger
from crf_torch.cli import main

ODD_WORD, ODD_LABEL = "\x1b[2J\u202e", "名\x9b"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "words.txt").write_text(
        f"-DOCSTART- X\n\nrain N\nfell V\n\n{ODD_WORD} {ODD_LABEL}\nrain V\n", encoding="utf-8"
    )
    (folder / "values.txt").write_text("X\ta:2\tb\nY\ta:-0.5\n")
    Tagger("U\x07:%x[0,0]\nB1:%x[0,0]\nB\n", l2=0.5).fit(folder / "words.txt").save(
        folder / "words"
    )
    Tagger(format="crfsuite", epochs=3).fit(folder / "values.txt").save(folder / "values")
    return folder


@pytest.fixture
def inspect(models, monkeypatch):
    monkeypatch.chdir(models)
    monkeypatch.setenv("COLUMNS", "100")

    def invoke(line, input=None):
        return CliRunner().invoke(main, f"inspect {line}", input, catch_exceptions=False)

    return invoke


def test_the_counts_settings_and_template(inspect):
    report = json.loads(inspect("words --json --top 1").stdout)
    # 3 words have state weights, and the 2 that follow another have edge weights.
    assert [report[key] for key in ("labels", "attributes", "weights")] == [3, 5, 9 + 18 + 9]
    assert (report["settings"]["l2"], report["options"]["format"]) == (0.5, "columns")
    assert report["template"] == Tagger.load("words").template
    assert [each["attribute"] for each in report["strongest"]["N"]["positive"]] == ["U\x07:rain"]
    text = inspect("words").stdout
    assert text.startswith("3 labels, 5 attributes, 36 weights\n9 state, 18 edge and 9 transition")
    assert all(part in text for part in ("\nB1:%x[0,0]\n", "B1:fell  after N", "Transitions, from"))
    assert "strongest" not in inspect("words --top 0").stdout
    assert "Template" not in inspect("values").stdout


def test_control_characters_are_spelled_out(inspect):
    for line in ("words", "words words.txt --line 6"):
        text = inspect(line).stdout
        assert "\\x1b[2J\\u202e" in text and "名\\x9b" in text
        assert text.replace("\n", "").isprintable()
        assert inspect(f"{line} --json").stdout.isascii()


def test_a_token_is_explained_with_or_without_its_label(inspect):
    labelled = json.loads(inspect("words words.txt --line 4 --json").stdout)
    assert [labelled[key] for key in ("token", "predicted", "file_label")] == ["fell", "V", "V"]
    expected = Tagger.load("words").marginals([["rain", "fell"]])[0][1]["V"]
    assert labelled["probability"] == pytest.approx(expected)
    bare = json.loads(inspect("words - --line 2 --json", "rain\nfell\n").stdout)
    assert bare["file_label"] is None and bare["terms"] == labelled["terms"]


def test_the_rows_add_up_to_the_total_whatever_is_folded(inspect):
    data = "Y\ta:3\tb:0.5\tnew\n_\ta\n"
    behind = json.loads(inspect("values - --line 1 --json", data).stdout)["candidates"][1]["behind"]
    for top, rows in (("", 2), ("--top 1", 2), ("--top 0", 1)):
        text = inspect(f"values - --line 1 {top}", data).stdout
        _, verdict, _, terms, unknown = text.split("\n\n")
        header, *parts, total = terms.splitlines()
        assert header.split() == ["value", "X", "Y", "over", "Y"]
        assert sum(part.startswith("state") for part in parts) == rows
        assert sum(float(part.split()[-1]) for part in parts) == pytest.approx(behind, abs=3e-3)
        assert total.endswith(f"+{behind:.3f}") and "runner-up, and the file's  Y" in verdict
        assert unknown.startswith("The model lacks 1 of")


@pytest.mark.parametrize(
    ("line", "input", "message"),
    [
        ("words --line 1", "", "Missing argument 'FILE'"),
        ("words words.txt", "", "Missing option '--line'"),
        ("words.txt", "", "words.txt is not a crf-torch model"),
        ("words words.txt --line 1", "", "line 1: no token is there; the first is on line 3"),
        ("words words.txt --line 5", "", "the nearest are on lines 4 and 6"),
        (f"words words.txt --line {10**30}", "", "the last is on line 7"),
        ("words - --line 1", "\n", "standard input has no tokens"),
        ("words - --line 1", "a b c\n", "3 columns, but the model was trained on 1"),
        ("words --top -1", "", "--top"),
    ],
)
def test_a_mistake_ends_in_one_line(inspect, line, input, message):
    result = inspect(line, input)
    assert result.exit_code != 0 and result.stdout == ""
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert message in result.stderr
