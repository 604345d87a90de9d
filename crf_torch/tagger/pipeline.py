"""A trained tagger's parts, and the way from tokens through them to labels."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from crf_torch.data.batch import SparseBatch
from crf_torch.data.columns import ONE_TOKEN_A_LINE, count_columns
from crf_torch.data.corpus import Column, Corpus
from crf_torch.data.dictionary import Dictionary
from crf_torch.data.expansion import find_attributes
from crf_torch.data.template import Template
from crf_torch.models import SparseCRF
from crf_torch.tagger.scoring import Scorer, Scores

# Tagging works on parts of a corpus that have about this many scores and attributes together.
_PART_SIZE = 2**25


@dataclass(frozen=True, eq=False)
class Pipeline:
    template: Template
    columns: int  # of the training data, without the label
    dictionary: Dictionary
    labels: list[str]
    crf: SparseCRF
    settings: dict[str, Any] = field(default_factory=dict)  # as given for training

    def tag(self, corpus: Corpus) -> Column:
        if corpus.tokens == 0:
            return Column(self.labels, np.empty(0, dtype=np.int32))
        fewest, most = self.template.columns, self.columns + 1
        if not fewest <= len(corpus.columns) <= most:
            raise ValueError(
                f"{corpus.locate(0)}: {count_columns(len(corpus.columns))}, but the model was "
                f"trained on {self.columns} and a label; give the same columns, with or without "
                f"the label{_layout_advice(corpus, most)}"
            )
        if len(corpus.columns) < most and self._ends_in_labels(corpus):
            warnings.warn(
                f"{corpus.name}: the last column looks like labels, but is taken as a feature, "
                f"because the model was trained on {count_columns(self.columns)} and a label; "
                "check that no column is missing",
                stacklevel=2,
            )
        return self.decode(map(self.index, self.parts(corpus)))

    def evaluate(self, corpus: Corpus) -> Scores:
        scorer = self.scorer(corpus)
        return scorer.score(self.tag(corpus))

    def scorer(self, corpus: Corpus) -> Scorer:
        if corpus.tokens == 0:
            raise ValueError(f"{corpus.name} has no tokens to score")
        if len(corpus.columns) != self.columns + 1:
            raise ValueError(
                f"{corpus.locate(0)}: {count_columns(len(corpus.columns))}, but scoring needs "
                f"{self.columns + 1}: the {self.columns} of the training data, then the true label"
                f"{_layout_advice(corpus, self.columns + 1)}"
            )
        return Scorer(corpus.columns[-1], corpus.sequence_offsets, self.labels)

    def parts(self, corpus: Corpus) -> list[Corpus]:
        return corpus.parts(1 + _PART_SIZE // (len(self.labels) + len(self.template.rules)))

    def index(self, corpus: Corpus) -> SparseBatch:
        """The corpus's attributes, on the model's device."""
        batch = find_attributes(self.template, corpus, self.dictionary)
        device = self.crf.weight.device
        return batch if batch.device == device else batch.to(device)

    def decode(self, batches: Iterable[SparseBatch]) -> Column:
        with torch.no_grad():
            tags = [self.crf.viterbi(batch)[0] for batch in batches]
        return Column(self.labels, torch.cat(tags).to("cpu", torch.int32).numpy())

    def _ends_in_labels(self, corpus: Corpus) -> bool:
        if corpus.lines is None and len(corpus.columns) == 1:
            return False  # plain strings are words, even those such as "." that are labels too
        last, labels = corpus.columns[-1], set(self.labels)
        return np.array([value in labels for value in last.values])[last.numbers].mean() >= 0.9


def _layout_advice(corpus: Corpus, most: int) -> str:
    too_wide = corpus.lines is not None and len(corpus.columns) > most
    return f"; {ONE_TOKEN_A_LINE}" if too_wide else ""
