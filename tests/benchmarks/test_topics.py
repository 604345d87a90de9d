"""benchmarks/topics.py deals every token into one fold, and reads tomotopy's tables rightly."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse


@pytest.fixture(autouse=True)
def benchmarks_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


@pytest.fixture
def counts():
    """Later words are commoner, so that tomotopy reorders them. Word 0 never occurs."""
    return sparse.csr_array(np.random.default_rng(0).poisson(np.arange(12) / 3, (30, 12)))


def test_the_folds_partition_each_document_evenly(counts):
    splits = list(importlib.import_module("topic_fits").folds_of(counts, 4))

    kept, held = (np.array([part.toarray() for part in side]) for side in zip(*splits, strict=True))
    assert (held.sum(0) == counts.toarray()).all()
    assert (kept + held == counts.toarray()).all()
    assert np.ptp(held.sum(2), axis=0).max() <= 1


@pytest.mark.parametrize(("kind", "settings"), [("HDP", {"initial_k": 20}), ("LDA", {"k": 3})])
def test_tomotopys_tables_equal_a_recount_in_our_word_order(counts, kind, settings):
    pytest.importorskip("tomotopy")
    peer = importlib.import_module("tomotopy_peer")
    model = peer.loaded(kind, counts, eta=0.25, seed=0, **settings)
    peer.train(model, 20, 1, "NONE")

    recount = np.zeros((*counts.shape, model.k))
    for row, document in enumerate(model.docs):
        for word, topic in zip(document.words, document.topics, strict=True):
            recount[row, int(model.vocabs[word]), topic] += 1
    assert (recount.sum(2) == counts.toarray()).all()
    if kind == "HDP":
        recount = recount[..., recount.any((0, 1))]
    words = recount.sum(0).T + 0.25
    topics = recount.sum(1) + (model.alpha if kind == "LDA" else 0)

    for found, expected in (
        (peer.topic_words(model, 12), words),
        (peer.document_topics(model, add_prior=False), topics),
    ):
        np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), rtol=1e-5)
    assert peer.document_topics(model).all()
