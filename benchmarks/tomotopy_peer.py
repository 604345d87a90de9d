"""Trains tomotopy on a count matrix, and reads its tables in that matrix's word order."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Table = NDArray[np.float64]

# Its HDP has one parallel scheme, and aborts the process if it is asked for the other.
SCHEMES = {"HDP": ("COPY_MERGE",), "LDA": ("PARTITION", "COPY_MERGE")}


def loaded(kind: str, counts: sparse.csr_array, **settings: Any) -> Any:
    """An untrained "HDP" or "LDA" model that has the documents. A word's name is its column."""
    import tomotopy

    model = getattr(tomotopy, f"{kind}Model")(**settings)
    for first, stop in zip(counts.indptr[:-1], counts.indptr[1:], strict=True):
        words = np.repeat(counts.indices[first:stop], counts.data[first:stop])
        # Skipping an empty document would shift the later ones' rows, so it is an error.
        model.add_doc(list(map(str, words.tolist())), ignore_empty_words=False)
    return model


def train(model: Any, sweeps: int, threads: int, scheme: str) -> None:
    import tomotopy

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The training result may differ")
        model.train(sweeps, threads, tomotopy.ParallelScheme[scheme], callback_interval=0)


def live_topics(model: Any) -> list[int]:
    return [topic for topic in range(model.k) if not _is_hdp(model) or model.is_live_topic(topic)]


def topic_words(model: Any, words: int) -> Table:
    """[live topics, words]. A word that it never saw gets the smoothing alone, as in ours."""
    topics = live_topics(model)
    table = np.full((len(topics), words), model.eta)
    columns = [int(word) for word in model.used_vocabs]
    # Its raw values are the counts plus eta.
    table[:, columns] = [model.get_topic_word_dist(topic, normalize=False) for topic in topics]
    return table / table.sum(1, keepdims=True)


def document_topics(model: Any, *, add_prior: bool = True) -> Table:
    """[documents, live topics]. Its LDA's table has the prior already, and its HDP's has none.

    Ours has one, so `add_prior` shares alpha among the HDP's topics. They should get it by their
    numbers of tables, which tomotopy doesn't give; the documents that use each one stand in.
    """
    rows = [document.get_topic_dist(normalize=False) for document in model.docs]
    table = np.array(rows, np.float64)[:, live_topics(model)]
    if add_prior and _is_hdp(model):
        users = (table > 0).sum(0)
        table += model.alpha * users / users.sum()
    return table / table.sum(1, keepdims=True)


def _is_hdp(model: Any) -> bool:
    return hasattr(model, "is_live_topic")
