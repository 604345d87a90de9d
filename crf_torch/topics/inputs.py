"""The arguments of an estimator's methods, as counts over the model's vocabulary."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from scipy import sparse

from crf_torch.topics import documents
from crf_torch.topics.documents import Matrix
from crf_torch.topics.evaluation import require_tokens


def for_training(
    X: Any, y: Any, vocabulary: Any, held_out: Any
) -> tuple[Matrix, Matrix | None, list[str] | None]:
    """The corpus, its held-out words, and the vocabulary. That of lists covers both."""
    given = documents.as_documents(X)
    held = None if held_out is None else documents.as_documents(held_out, "held_out")
    vocabulary = documents.column_names(X) if vocabulary is None else vocabulary
    words = None if vocabulary is None else documents.checked_vocabulary(vocabulary)
    if isinstance(given, list):
        if words is None:
            words = documents.vocabulary_of([*given, *(held if isinstance(held, list) else ())])
        given = documents.counted_words(given, words, "X") if words else None
    elif words is not None and len(words) != given.shape[1]:
        raise ValueError(f"X has {given.shape[1]:,} columns, but there are {len(words):,} words")
    if given is None or given.nnz == 0:
        raise ValueError("the documents have no words to learn from")
    _check_targets(y, given.shape[0])
    if held is not None:
        _check_names(held_out, "held_out", words)
        held = for_model(held, "held_out", given.shape[1], words)
        check_same_documents(given, held, "held_out")
        require_tokens(held)
    return given, held, words


def for_model(given: Any, name: str, columns: int, vocabulary: list[str] | None) -> Matrix:
    _check_names(given, name, vocabulary)
    found = documents.as_documents(given, name)
    if not isinstance(found, list):
        if found.shape[1] != columns:
            raise ValueError(
                f"{name} has {found.shape[1]:,} columns, but the model has {columns:,} words; "
                "count both with the same vocabulary"
            )
        return found
    if vocabulary is None:
        raise ValueError(
            f"{name} is lists of words, but the model was fitted to a matrix without a "
            "vocabulary; pass a matrix, or give fit the vocabulary"
        )
    return documents.counted_words(found, vocabulary, name)


def check_same_documents(counts: Matrix, other: Matrix, name: str) -> None:
    if counts.shape[0] != other.shape[0]:
        raise ValueError(
            f"X has {counts.shape[0]:,} documents, but {name} has {other.shape[0]:,}; it holds "
            "other words of the same documents, as hold_out gives them"
        )


def _check_names(given: Any, name: str, vocabulary: list[str] | None) -> None:
    if vocabulary and documents.column_names(given) not in (None, vocabulary):
        raise ValueError(f"the columns of {name} aren't the model's vocabulary, in its order")


def _check_targets(y: Any, count: int) -> None:
    """A pipeline may pass a label for each document. Anything else was meant as a keyword."""
    rows = y if isinstance(y, list) else ()
    are_documents = any(isinstance(row, list) and str in map(type, row) for row in rows)
    has_length = isinstance(y, Sized) and getattr(y, "ndim", 1) > 0
    if sparse.issparse(y) or are_documents or (has_length and len(y) != count):
        raise TypeError("fit ignores its second argument; pass vocabulary= or held_out= by name")
