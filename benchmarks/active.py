"""Counts the labels that each active learning strategy needs.

    python benchmarks/active.py DATA [--plot FILE]

DATA holds references, with train.txt and test.txt. The experiments are those of
examples/active_learning.ipynb, with more seeds; a full run takes about 9 minutes on one core.
Errors are per cent of test tokens, as a mean over seeds ± its standard error. The labels that a
strategy needs are interpolated on its mean curve, for the errors that random has at a few budgets.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click
from measure import print_table

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import conll
import generated_hmms
import oracle
from learning_curves import Curves

PARTS = ("generated", "restarts", "references")
GENERATED_BUDGETS = (20, 50, 100, 200, 300, 500)
REFERENCES_BUDGETS = (100, 200, 500, 1000, 2000)


class Panel(NamedTuple):
    title: str
    curves: Curves
    floor: float | None = None


def report(heading: str, curves: Curves, budgets: Sequence[int]) -> None:
    print(f"\n## {heading}\n")
    print_table(*curves.error_table(sorted({*budgets, curves.counts[-1]})))
    print("\nLabels needed:\n")
    print_table(*curves.needs_table(budgets))


def generated(seeds: int, restart: bool) -> Iterator[Panel]:
    for states in generated_hmms.SIZES:
        errors = generated_hmms.experiment(states, seeds, restart)
        test, pool = (Curves(generated_hmms.COUNTS, each) for each in (errors.test, errors.pool))
        title = f"{states} states{', with restarts' * restart}"
        report(f"{title}, {seeds} seeds", test, GENERATED_BUDGETS)
        print(f"\nThe generating HMMs' own error is {100 * errors.floor:.1f}.")
        print("\nLabels needed for the error on the pool, where a labelled token is right:\n")
        print_table(*pool.needs_table(GENERATED_BUDGETS))
        yield Panel(title, test, errors.floor)


def references(folder: Path, seeds: int) -> Iterator[Panel]:
    pool, test = conll.load(folder)
    for model in ("crf", "hmm"):
        curves = Curves(oracle.COUNTS, oracle.experiment(model, pool, test, seeds))
        title = f"references, {model.upper()}"
        report(f"{title}, {seeds} seeds", curves, REFERENCES_BUDGETS)
        yield Panel(title, curves)


def plot(rows: list[list[Panel]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.9 * len(rows)), layout="constrained")
    for row, panels in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True):
        for axes, panel in zip(row.subplots(1, len(panels)), panels, strict=True):
            panel.curves.draw(axes, panel.title, panel.floor)
            axes.grid(alpha=0.3)
        row.axes[-1].legend(fontsize="small")
    figure.savefig(path, dpi=90)


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--generated-seeds", type=click.IntRange(2), default=40, show_default=True)
@click.option("--references-seeds", type=click.IntRange(2), default=5, show_default=True)
@click.option("--plot", "picture", type=click.Path(dir_okay=False, path_type=Path))
def main(
    data: Path, parts: list[str], generated_seeds: int, references_seeds: int, picture: Path | None
) -> None:
    folder = data / "references"
    for path in (folder / "train.txt", folder / "test.txt"):
        if "references" in parts and not path.is_file():
            raise click.UsageError(f"there is no {path}")
    if picture and not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib, which the benchmark extra installs")
    if picture and not picture.parent.is_dir():
        raise click.UsageError(f"there is no folder {picture.parent}")
    runs = [generated(generated_seeds, restart) for restart in (False, True)]
    runs.append(references(folder, references_seeds))
    rows = [list(run) for part, run in zip(PARTS, runs, strict=True) if part in parts]
    if picture:
        plot(rows, picture)


if __name__ == "__main__":
    main()
