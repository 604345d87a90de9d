import random

import pytest
from seqeval.metrics import classification_report as chunk_report
from sklearn.metrics import classification_report as label_report

from crf_torch.data.lists import from_lists
from crf_torch.tagger.scoring import Scorer, are_chunk_labels


def score(gold, predicted, known=None):
    gold, predicted = from_lists(gold), from_lists(predicted).columns[0]
    return Scorer(gold.columns[0], gold.sequence_offsets, known or predicted.values).score(
        predicted
    )


def random_labels(seed, labels):
    generator = random.Random(seed)
    gold = [generator.choices(labels, k=generator.randint(0, 9)) for _ in range(60)]
    noisy = [[x if generator.random() < 0.7 else generator.choice(labels) for x in s] for s in gold]
    return gold, noisy


def assert_matches(scores, row):
    expected = (row["precision"], row["recall"], row["f1-score"])
    assert (scores.precision, scores.recall, scores.f1) == pytest.approx(expected)


@pytest.mark.parametrize("marks", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(3))
def test_chunks_match_seqeval(seed, marks):
    labels = ["O", *(f"{mark}-{kind}" for mark in marks for kind in ("PER", "creative-work"))]
    gold, predicted = random_labels(seed, labels)
    scores, expected = score(gold, predicted), chunk_report(gold, predicted, output_dict=True)
    assert (scores.unit, list(scores.labels)) == ("chunk", ["PER", "creative-work"])
    assert_matches(scores, expected["micro avg"])
    for kind, row in scores.labels.items():
        assert_matches(row, expected[kind])
        assert row.support == expected[kind]["support"]


def test_plain_labels_match_scikit_learn():
    gold, predicted = random_labels(0, ["author", "container-title", "O", ":"])
    expected = label_report(sum(gold, []), sum(predicted, []), output_dict=True)
    with pytest.warns(UserWarning, match="F1 counts tokens, O included.*B-PER"):
        scores = score(gold, predicted)
    assert scores.unit == "token"
    assert scores.accuracy == scores.f1 == pytest.approx(expected["accuracy"])
    for label in ("author", "container-title", "O", ":"):
        assert_matches(scores.labels[label], expected[label])


@pytest.mark.parametrize("marks", ["BIES", "BILU", "BMES"])
@pytest.mark.parametrize("kind", ["-X", "_X", ""])
def test_other_schemes(marks, kind):
    b, i, e, s = (mark + kind for mark in marks)
    scores = score([[b, i, e, s, s]], [[b, i, e, b, e]])
    assert (scores.precision, scores.recall) == (1 / 2, 1 / 3)


def test_a_chunk_ends_with_its_sequence():
    assert score([["B-X"], ["I-X"]], [["B-X"], ["O"]]).recall == 1 / 2


@pytest.mark.parametrize(("unseen", "kind"), [("I-LST", "LST"), ("odd", "odd")])
def test_an_unseen_label_is_a_miss(unseen, kind):
    scores = score([["B-X", unseen]], [["B-X", "O"]])
    assert (scores.accuracy, scores.precision, scores.recall) == (0.5, 1, 0.5)
    assert (scores.labels[kind].f1, scores.labels[kind].support) == (0, 1)


def test_no_chunks_at_all():
    scores = score([["O"]], [["O"]], known=["O", "B-X"])
    assert (scores.accuracy, scores.f1, scores.labels) == (1, 0, {})
    assert "100.00 %" in str(scores)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-X I-X O", True),
        ("B_PER I_PER O", True),
        ("B I O", True),
        ("I-X O", True),
        ("B-X I-X X O", True),
        ("NN VB IN", False),
        ("S M L", False),
        ("A B E I", False),
        ("e-mail S-mode name", False),
        ("O", False),
    ],
)
def test_which_labels_are_chunks(labels, expected):
    assert are_chunk_labels(labels.split()) == expected


def test_the_table_spells_out_control_characters():
    table = str(score([["\x1b[2Jx"]], [["\x1b[2Jx"]]))
    assert "\\x1b[2Jx" in table and "\x1b" not in table
