"""`crf-torch topics`, and its readers."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from crf_torch.cli import main
from crf_torch.topics import HDP, LDA, hold_out, read_uci

UCI = "3\n4\n4\n1 1 9\n1 2 11\n3 3 12\n3 4 8\n"
VOCAB = "cat\ndog\ntax\nvote\n"
COUNTS = [[9, 11, 0, 0], [0, 0, 0, 0], [0, 0, 12, 8]]


@pytest.fixture
def topics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docword").write_text(UCI)
    Path("vocab").write_text(VOCAB)

    def invoke(line, input=None):
        return CliRunner().invoke(main, f"topics {line}", input, catch_exceptions=False)

    return invoke


@pytest.mark.parametrize(
    "resave",
    [
        str.encode,
        lambda text: ("\ufeff" + text.replace("\n", " \r\n") + "\r\n").encode(),
        lambda text: text.replace(" ", "\t").rstrip().encode(),
        lambda text: text.replace("4\n1 1 9", "6\n\n2 1 0\n1 1 4\n1 1 5").encode(),
    ],
)
def test_uci_files_as_people_save_them(tmp_path, resave):
    (tmp_path / "docword.gz").write_bytes(gzip.compress(resave(UCI)))
    (tmp_path / "vocab").write_bytes(resave(VOCAB))
    counts, words = read_uci(tmp_path / "docword.gz", tmp_path / "vocab")
    assert (counts.toarray().tolist(), words) == (COUNTS, VOCAB.split())


@pytest.mark.parametrize(("kind", "option"), [(HDP, ""), (LDA, "--model lda")])
def test_it_reports_what_the_class_finds(topics, kind, option):
    line = f"docword --vocab vocab --topics 2 --sweeps 30 --top 2 --seed 3 --holdout 0.2 {option}"
    result = topics(f"{line} --json -o model")
    report, (kept, held) = json.loads(result.stdout), hold_out(COUNTS, 0.2, random_state=3)
    model = kind(2, sweeps=30, random_state=3).fit(kept, vocabulary=VOCAB.split(), held_out=held)
    assert report["perplexity"] == model.perplexity_ and report["seconds"] > 0
    listed = [list(zip(t["words"], t["probabilities"], strict=True)) for t in report["top_words"]]
    assert listed == model.top_words(2) and report["topics"] == len(listed)
    assert kind.load("model").top_words() == model.top_words()
    assert "3 documents, 4 words, 40 tokens (8 held out)" in result.stderr
    assert f"sweep 30/30: {model.n_components_} topics, perplexity" in result.stderr
    first, *_, last = topics(line).stdout.splitlines()
    assert first.split() == [
        "0",
        f"{100 * model.topic_shares_[0]:.1f}",
        "%",
        *report["top_words"][0]["words"],
    ]
    assert last.startswith(f"{model.n_components_} topics; perplexity {model.perplexity_:.1f} on")


def test_text_has_a_document_on_each_line(topics):
    def words(options):
        text = "The Cat, the DOG... - a\x1b[2Jb\n\n(cat) हिंदी\n"
        result = topics(f"- --holdout 0 --sweeps 2 -o model {options}", text)
        assert "3 documents" in result.stderr and "\x1b" not in result.stdout
        assert "perplexity" not in result.stdout
        return HDP.load("model").vocabulary_

    assert words("") == ["a\x1b[2jb", "cat", "dog", "the", "हिंदी"]
    assert words("--min-frequency 2 --stop-words english") == ["cat"]
    Path("stop").write_text("# हिंदी\nCAT | an animal\nthe,dog\n")
    assert words("--stop-words stop --topics 0 --threads 2 --merge changes") == [
        "a\x1b[2jb",
        "हिंदी",
    ]


def test_spellings_of_one_word_are_one_word(topics):
    topics("- --holdout 0 --sweeps 1 -o model", "cafe\u0301—café don\u2019t,don't 1,000 👨\u200d💻")
    assert HDP.load("model").vocabulary_ == ["1,000", "café", "don't"]


def test_only_a_comma_between_digits_joins(topics):
    topics("- --holdout 0 --sweeps 1 -o model", "a,2 b;3 4,c 5;6 d\uff0ce\uff1bf 7,000")
    assert HDP.load("model").vocabulary_ == [*"23456", "7,000", *"abcdef"]


def test_without_a_vocabulary_words_are_their_ids(topics):
    report = json.loads(topics("docword --sweeps 2 --json").stdout)
    assert {word for topic in report["top_words"] for word in topic["words"]} == set("1234")
    assert "7 documents" in topics("docword --sweeps 2 --format text").stderr


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (UCI.replace("1 2 11", "1 2"), "", "line 5: '1 2' isn't three whole numbers"),
        (UCI.replace("1 2 11", "1 2 1.5"), "", "line 5: '1 2 1.5' isn't"),
        (UCI.replace("1 2 11", f"1 2 {10**30}"), "", "line 5:"),
        (UCI.replace("1 2 11", "\n0 2 11"), "", "line 6: the document 0 is outside 1 to 3"),
        (UCI.replace("3 4 8", "3 5 8"), "", "line 7: the word 5 is outside 1 to 4"),
        (UCI.replace("3 4 8", "3 4 -8"), "", "line 7: the count -8 is outside"),
        (UCI.replace("3 4 8\n", ""), "", "has 3 entries, but its header says 4"),
        (UCI[2:], "", "holds mostly numbers, but doesn't start like a UCI file"),
        ("# a title\n" + UCI, "", "holds mostly numbers"),
        ("2 0:3 5:1\n1 2:2\n", "", "holds mostly numbers"),
        ("1\n2\n1\n1 1 2000000000\n", "", "document 0 has over 16,777,216 tokens"),
        (UCI, "--model lda --topics 0", "--topics must be a whole number from 1"),
        (UCI[2:], "--vocab vocab", "line 1: a UCI file starts with three lines"),
        (f"{10**12}\n4\n0\n", "", "documents, over the limit"),
        ("1\n1\n2\n" + "1 1 2000000000\n" * 2, "", "tokens, over the limit"),
        ("3\n4\n0\n", "", "has no words to learn from"),
        ("3\n5\n0\n", "--vocab vocab", "vocab has 4 words, but the header of"),
        ("1\n3\n0\n", "--vocab twice", "twice, line 3: the word of line 1 again"),
        ("", "", "has no words"),
        ("the a", "--stop-words english", "drop fewer"),
        (UCI, "--stop-words english", "give --vocab too"),
        (UCI, "--model lda --gamma 1", "LDA has no gamma"),
        (UCI, "--beta 0", "beta must be"),
        (UCI, "-o vocab", "is not a crf-torch model"),
    ],
)
def test_mistakes_get_one_line(topics, text, options, message):
    Path("twice").write_text("a\nb\na\n")
    result = topics(f"- {options}", text)
    assert result.exit_code == 1 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import crf_torch.cli; from crf_torch import *; CRF(2)", ["topics"]),
        ("from crf_torch.topics import HDP; HDP().fit([['a']])", ["chain", "tagger", "models"]),
    ],
)
def test_topics_and_crfs_dont_import_each_other(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    modules = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split()
    assert "crf_torch._native" in modules
    assert not {f"crf_torch.{name}" for name in absent} & set(modules)
