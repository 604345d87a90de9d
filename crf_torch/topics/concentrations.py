"""Draws a concentration from its posterior under a Gamma prior, by auxiliary variables.

If restaurants of n_j guests have m tables in all, the likelihood of c is c^m prod Gamma(c) /
Gamma(c + n_j). Up to a constant, each factor is the integral over w of
w^c (1 - w)^(n_j - 1) (1 + n_j / c). Given each w_j, and a choice between the last two terms, c is
Gamma (Teh, Jordan, Beal and Blei, 2006).
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

LEAST, MOST = 1e-6, 1e6


def resampled(
    concentration: float,
    prior: tuple[float, float],
    guests: NDArray[np.int64],
    tables: int,
    generator: np.random.Generator,
) -> float:
    """`prior` is a shape and a rate. No restaurant may be empty."""
    shape, rate = prior
    shares = generator.beta(concentration + 1, guests)
    choices = np.count_nonzero(generator.random(len(guests)) * (guests + concentration) < guests)
    drawn = generator.gamma(shape + tables - choices) / (rate - np.log(shares).sum())
    return min(max(float(drawn), LEAST), MOST)
