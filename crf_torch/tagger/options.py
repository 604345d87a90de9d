"""The choices that shape a tagger's model, apart from its template."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from crf_torch.chain.schemes import SCHEMES, scheme_name
from crf_torch.data.formats import FORMATS

CHOICES = {"format": tuple(FORMATS), "weights": ("all", "observed")}

_LARGEST_WEIGHT = 1e6  # sums of weights must stay far inside float32


@dataclass(frozen=True)
class ModelOptions:
    format: str = "columns"
    weights: str = "all"  # or only the combinations that are "observed" in training
    edges: bool = False  # in an attribute format: each attribute gets edge weights too
    min_frequency: int = 1  # attributes that training has fewer times are dropped
    init_weight: float = 0.0
    constraints: str | None = None  # the scheme that every labelling keeps to

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be {' or '.join(choices)}, got {value!r}")
        if not isinstance(self.edges, bool | np.bool_):
            raise TypeError(f"edges must be True or False, got {self.edges!r}")
        if self.edges and self.has_template:
            raise ValueError(
                f"edges is for the attributes format; with {self.format}, the template's B lines "
                "give edge weights, as in B1:%x[0,0]"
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
        for name, kind in (("edges", bool), ("min_frequency", int), ("init_weight", float)):
            object.__setattr__(self, name, kind(getattr(self, name)))  # so that JSON can hold it

    @property
    def has_template(self) -> bool:
        return FORMATS[self.format].has_template
