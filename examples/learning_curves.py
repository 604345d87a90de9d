"""Error against labels for several strategies, as a plot and as tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Table = tuple[list[str], list[list[str]]]  # the header and the rows

STYLES = {"random": "C0--", "margin": "C1-", "entropy": "C2-.", "largest-margin": "C3:"}


def standard_error(runs: np.ndarray) -> np.ndarray:
    """Of the mean over the first dimension."""
    return runs.std(0, ddof=1) / np.sqrt(len(runs))


def labels_needed(counts: Sequence[int], errors: np.ndarray, target: float) -> float | None:
    """Where the line through the points first comes down to `target`, or None if it never does."""
    reached = np.flatnonzero(errors <= target)
    if len(reached) == 0:
        return None
    if (at := reached[0]) == 0:
        return float(counts[0])
    return float(np.interp(target, errors[[at, at - 1]], [counts[at], counts[at - 1]]))


@dataclass(frozen=True)
class Curves:
    counts: list[int]  # of labels
    errors: dict[str, np.ndarray]  # for each strategy, [seeds, counts]

    def draw(self, axes: Axes, title: str, floor: float | None = None) -> None:
        """Each mean, in a band of one standard error either way."""
        for strategy, runs in self.errors.items():
            mean, band = 100 * runs.mean(0), 100 * standard_error(runs)
            (line,) = axes.plot(self.counts, mean, STYLES[strategy], label=strategy)
            colour = line.get_color()
            axes.fill_between(self.counts, mean - band, mean + band, color=colour, alpha=0.2, lw=0)
        if floor is not None:
            axes.axhline(100 * floor, color="grey", lw=1, label="the generating HMM")
        axes.set(title=title, xlabel="labels", ylabel="error, %", ylim=(0, None))

    def error_table(self, budgets: Sequence[int]) -> Table:
        """Means in per cent, with standard errors. The last column pairs the runs of each seed."""
        columns = {**self.errors, "margin - random": self.errors["margin"] - self.errors["random"]}
        rows = []
        for budget in budgets:
            values = (100 * runs[:, self.counts.index(budget)] for runs in columns.values())
            cells = (f"{each.mean():.1f} ± {standard_error(each):.1f}" for each in values)
            rows.append([f"{budget:,}", *cells])
        return ["labels", *columns], rows

    def needs_table(self, budgets: Sequence[int]) -> Table:
        """The labels with which each mean curve first reaches random's error at each budget."""
        means = {strategy: runs.mean(0) for strategy, runs in self.errors.items()}
        rows = []
        for budget in budgets:
            target = means["random"][self.counts.index(budget)]
            needs = {name: labels_needed(self.counts, means[name], target) for name in means}
            cells = [
                f"over {self.counts[-1]:,}" if n is None else f"{n:,.0f}" for n in needs.values()
            ]
            margin, random = needs["margin"], needs["random"]
            ratio = f"{margin / random:.2f}" if margin is not None and random else "-"
            rows.append([f"{100 * target:.1f}", *cells, ratio])
        return ["error, %", *means, "margin / random"], rows


def markdown(table: Table) -> str:
    header, rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---:"] * len(header), *rows])
