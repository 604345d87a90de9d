"""As sklearn_crfsuite.utils."""

from collections.abc import Iterable
from typing import Any

__all__ = ["flatten"]


def flatten(y: Iterable[Iterable[Any]]) -> list[Any]:
    """The sequences' items, end to end."""
    return [item for sequence in y for item in sequence]
