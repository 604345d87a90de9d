"""The choices that shape a tagger's model, apart from its template."""

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from crf_torch.chain.schemes import SCHEMES, scheme_name
from crf_torch.data.conllu import chosen_fields
from crf_torch.data.corpus import Corpus
from crf_torch.data.files import FilePath
from crf_torch.data.formats import FORMATS, WITH_TEMPLATE, parse_corpus, read_corpus

CHOICES = {"format": FORMATS, "weights": ("all", "observed")}

_LARGEST_WEIGHT = 1e6  # sums of weights must stay far inside float32


@dataclass(frozen=True)
class ModelOptions:
    format: str = "columns"
    weights: str = "all"  # or only the combinations that are "observed" in training
    edges: bool = False  # in an attribute format: each attribute gets edge weights too
    min_frequency: int = 1  # attributes that training has fewer times are dropped
    init_weight: float = 0.0
    constraints: str | None = None  # the scheme that every labelling keeps to
    label_column: str | None = None  # a field of CoNLL-U
    feature_columns: str | None = None  # the fields that are the template's columns, with commas

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        if not isinstance(self.edges, bool | np.bool_):
            raise TypeError(f"edges must be True or False, got {self.edges!r}")
        if self.edges and self.has_template:
            raise ValueError(
                f"edges is for the attributes format and CRFsuite's; with {self.format}, the "
                "template's B lines give edge weights, as in B1:%x[0,0]"
            )
        frequency, weight = self.min_frequency, self.init_weight
        if not isinstance(frequency, Integral) or not 1 <= frequency < 2**63:
            raise ValueError(f"min_frequency must be a whole number from 1, got {frequency!r}")
        if not isinstance(weight, Real) or not abs(weight) <= _LARGEST_WEIGHT:
            raise ValueError(
                f"init_weight must be a number within {_LARGEST_WEIGHT:,.0f} of 0, got {weight!r}"
            )
        if self.constraints is not None:
            if not isinstance(self.constraints, str):
                raise TypeError(
                    f"constraints must be the name of a scheme ({', '.join(SCHEMES)}), "
                    f"got {type(self.constraints).__name__}"
                )
            object.__setattr__(self, "constraints", scheme_name(self.constraints))
        if self.format == "conllu":
            *features, label = self.fields
            object.__setattr__(self, "feature_columns", ",".join(features))
            object.__setattr__(self, "label_column", label)
        elif self.label_column is not None or self.feature_columns is not None:
            raise ValueError(
                "label_column and feature_columns (--label-column, --feature-columns) choose "
                f"fields of CoNLL-U; leave them out in the {self.format} format"
            )
        for name, kind in (("edges", bool), ("min_frequency", int), ("init_weight", float)):
            object.__setattr__(self, name, kind(getattr(self, name)))  # so that JSON can hold it

    @property
    def has_template(self) -> bool:
        return self.format in WITH_TEMPLATE

    @property
    def fields(self) -> list[str]:
        return chosen_fields(self.feature_columns, self.label_column)

    def read(self, path: FilePath, encoding: str, labels: Collection[str] | None = None) -> Corpus:
        return read_corpus(path, self.format, encoding, self.fields, labels)

    def parse(
        self, text: str, name: str, first_line: int, labels: Collection[str] | None = None
    ) -> Corpus:
        return parse_corpus(text, name, self.format, first_line, self.fields, labels)
