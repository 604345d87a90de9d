"""A trained tagger's parts, and the way from tokens through them to labels."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from crf_torch.data.attributes import UNKNOWN_LABEL, find_bags
from crf_torch.data.batch import SparseBatch
from crf_torch.data.columns import NO_COMMAS, ONE_TOKEN_A_LINE, count_columns
from crf_torch.data.corpus import Column, Corpus
from crf_torch.data.dictionary import Dictionary
from crf_torch.data.expansion import find_attributes
from crf_torch.data.files import FilePath
from crf_torch.data.strings import Strings
from crf_torch.data.template import Template
from crf_torch.models import SparseCRF
from crf_torch.tagger.options import ModelOptions
from crf_torch.tagger.scoring import Scorer, Scores

# Tagging works on parts of a corpus that have about this many scores and attributes together.
_PART_SIZE = 2**25


@dataclass(frozen=True, eq=False)
class Pipeline:
    template: Template | None  # None in an attribute format
    columns: int  # of the training data, without the label; 0 in an attribute format
    dictionary: Dictionary
    labels: list[str]
    crf: SparseCRF
    settings: dict[str, Any] = field(default_factory=dict)  # as given for training
    options: ModelOptions = field(default_factory=ModelOptions)
    sequences_seen: int = 0  # in training, each counted once: the t of a stream's 1/t rate
    more_columns: bool = False  # whether the training data may have had more than `columns`

    def read(self, path: FilePath, encoding: str = "utf-8", labelled: bool = False) -> Corpus:
        """Unless the file is known to be `labelled`, a line of attributes may lack its label."""
        return self.options.read(path, encoding, None if labelled else self.labels)

    def tag(self, corpus: Corpus) -> Column:
        if corpus.tokens == 0:
            return Column(self.labels, np.empty(0, dtype=np.int32))
        self.check(corpus)
        return self.decode(map(self.index, corpus.each_part(self.tokens_a_part)))

    def check(self, corpus: Corpus) -> None:
        """That a corpus with tokens is laid out as the training data was."""
        if self.template is not None:
            self._check_columns(corpus, self.template.columns)

    def evaluate(self, corpus: Corpus, **options: Any) -> Scores:
        scorer = self.scorer(corpus, **options)
        return scorer.score(self.tag(corpus))

    def scorer(self, corpus: Corpus, **options: Any) -> Scorer:
        if corpus.tokens == 0:
            raise ValueError(f"{corpus.name} has no tokens to score")
        if not corpus.columns:
            raise ValueError(f"{corpus.name} has no labels to score against; pass them as well")
        if not fits_columns(corpus, self.columns, self.more_columns):
            raise ValueError(
                f"{corpus.locate(0)}: {count_columns(len(corpus.columns))}, but scoring needs "
                f"{self.columns + 1}: the {self.columns} of the training data, then the true label"
                f"{_layout_advice(corpus, self.columns + 1)}"
            )
        if corpus.columns[-1].values == [UNKNOWN_LABEL] and UNKNOWN_LABEL not in self.labels:
            raise ValueError(f"{corpus.name}: every label is _; scoring needs the true labels")
        if self.template is None:
            self._check_first_cells(corpus)
        return Scorer(corpus.columns[-1], corpus.sequence_offsets, self.labels, **options)

    def parts(self, corpus: Corpus) -> list[Corpus]:
        return corpus.parts(self.tokens_a_part)

    @property
    def tokens_a_part(self) -> int:
        scores, pattern = len(self.labels), self.crf._pattern
        if pattern is not None and pattern.has_edges:
            scores += len(self.labels) ** 2
        attributes = 0 if self.template is None else len(self.template.rules)
        return 1 + _PART_SIZE // (scores + attributes)

    def index(self, corpus: Corpus) -> SparseBatch:
        """The corpus's attributes, on the model's device."""
        if self.template is None:
            batch = find_bags(corpus, self.dictionary)
        else:
            batch = find_attributes(self.template, corpus, self.dictionary)
        device = self.crf.weight.device
        return batch if batch.device == device else batch.to(device)

    def decode(self, batches: Iterable[SparseBatch]) -> Column:
        with torch.no_grad():
            tags, scores = zip(*map(self.crf.viterbi, batches), strict=True)
        self.warn_if_impossible(torch.cat(scores))
        return Column(self.labels, torch.cat(tags).to("cpu", torch.int32).numpy())

    def warn_if_impossible(self, scores: torch.Tensor) -> None:
        """A sequence's best score may be -inf in a model without O or a label for lone tokens."""
        if (scheme := self.options.constraints) and scores.isneginf().any():
            warnings.warn(
                f"some sequences have no labelling that keeps to {scheme} with the model's labels, "
                "so their results mean nothing; train on data that has short sequences too",
                stacklevel=4,
            )

    def _check_first_cells(self, corpus: Corpus) -> None:
        """A file without labels would be scored against each token's first attribute."""
        cells, labels = corpus.columns[0], set(self.labels)
        misplaced = self.dictionary.look_up(Strings.pack(cells.values)).numpy() >= 0
        misplaced &= [value not in labels and value != UNKNOWN_LABEL for value in cells.values]
        if misplaced[cells.numbers].mean() >= 0.5:
            warnings.warn(
                f"{corpus.name}: the lines seem to start with an attribute, but the first cell is "
                "taken as the label; scoring needs the true label there",
                stacklevel=4,
            )

    def _check_columns(self, corpus: Corpus, fewest: int) -> None:
        most = self.columns + 1
        if len(corpus.columns) == 1 and corpus.lines is not None and not corpus.is_continuation:
            self._check_separators(corpus)
        if len(corpus.columns) < fewest or (len(corpus.columns) > most and not self.more_columns):
            raise ValueError(
                f"{corpus.locate(0)}: {count_columns(len(corpus.columns))}, but the model was "
                f"trained on {self.columns} and a label; give the same columns, with or without "
                f"the label{_layout_advice(corpus, most)}"
            )
        # A later chunk may be too short to judge.
        if (
            len(corpus.columns) < most
            and not corpus.is_continuation
            and self._ends_in_labels(corpus)
        ):
            warnings.warn(
                f"{corpus.name}: the last column looks like labels, but is taken as a feature, "
                f"because the model was trained on {count_columns(self.columns)} and a label; "
                "check that no column is missing",
                stacklevel=4,
            )

    def _check_separators(self, corpus: Corpus) -> None:
        """Labelled rows with commas would each read as one word."""
        values, numbers = corpus.columns[0]
        ends = tuple(f"{mark}{label}" for mark in ",;" for label in self.labels)
        is_row = np.array([value.endswith(ends) for value in values])[numbers]
        if is_row.mean() >= 0.9:
            raise ValueError(
                f"{corpus.locate(int(is_row.argmax()))}: a single cell that ends in a label; "
                f"put spaces or tabs between the columns {NO_COMMAS}"
            )

    def _ends_in_labels(self, corpus: Corpus) -> bool:
        if corpus.lines is None and len(corpus.columns) == 1:
            return False  # plain strings are words, even those such as "." that are labels too
        last, labels = corpus.columns[-1], set(self.labels)
        return np.array([value in labels for value in last.values])[last.numbers].mean() >= 0.9


def fits_columns(corpus: Corpus, columns: int, more_columns: bool) -> bool:
    """Whether it has a model's columns, and then the label."""
    extra = len(corpus.columns) - columns - 1
    return extra == 0 or (more_columns and extra > 0)


def _layout_advice(corpus: Corpus, most: int) -> str:
    if corpus.lines is None:
        return ""
    if len(corpus.columns) > most:
        return f"; {ONE_TOKEN_A_LINE}"
    return f" {NO_COMMAS}" if len(corpus.columns) == 1 else ""
