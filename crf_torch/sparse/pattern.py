"""Which weights each attribute owns, in a model that is not a plain table of state weights."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Pattern:
    """Attribute a owns weights `offsets[a]:offsets[a + 1]`, whose columns rise.

    With K labels, column j < K scores label j, and column K + i * K + j scores label j after i.
    """

    offsets: Tensor  # int64 [attributes + 1]
    columns: Tensor  # int32 [weights]
    labels: int
