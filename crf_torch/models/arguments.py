"""Checks of the numbers that a model's methods take."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from crf_torch.chain.inputs import checked_count


def checked_whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    number = checked_count(name, value)
    if not least <= number <= most:
        wanted = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {wanted}, got {number}")
    return number


def checked_amount(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")
    return float(value)
