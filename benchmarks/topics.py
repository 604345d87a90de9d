"""Measures the topic models: beside tomotopy, over folds, in parallel, and sweep by sweep.

    python benchmarks/topics.py DATA [--plot FILE]

DATA holds kos and nips-pruned, each with docword.txt.gz. A tenth of each document is held out, and
every perplexity is crf_torch.topics.perplexity of the final sample's tables. Our time beside
tomotopy is a whole `fit`; its time is `train` alone, under the quicker of its parallel schemes.
Its HDP leaves the prior out of a document's topics, so it is scored with the prior added, as ours
is, and as it comes. With several --seeds, times are medians and the other figures are means.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

import click
import measure
import tomotopy_peer
import topic_fits
from measure import format_ratio, format_seconds, print_table
from scipy import sparse
from topic_fits import History, Settings, Split

from crf_torch.topics import HDP, LDA, perplexity

CORPORA = {"peer": "kos", "folds": "kos", "parallel": "nips-pruned", "curves": "kos"}
MODELS = {"HDP": HDP, "LDA": LDA}
PEER_TOPICS = 55
FOLD_TOPICS = (10, 25, 50, 100)
MEMORY_SWEEPS = 5
MERGES: dict[str, Settings] = {
    "copies": {"merge": "copies"},
    "changes every 5": {"merge": "changes", "merge_every": 5},
    "changes every 20": {"merge": "changes", "merge_every": 20},
}
TIMED_MERGES = ("copies", "changes every 5")
STARTS = {"1 topic": 1, "64 topics": 64, "200 topics": 200, "seated from the model": None}


class Result(NamedTuple):
    seconds: float
    topics: float
    perplexity: float
    unsmoothed: float | None = None  # the perplexity of tomotopy's HDP without the prior


def summary(results: list[Result]) -> Result:
    seconds, *figures = zip(*results, strict=True)
    return Result(median(seconds), *(None if None in each else fmean(each) for each in figures))


def our_result(kind: str, settings: Settings, split: Split) -> Result:
    (kept, held), model = split, MODELS[kind](**settings)
    seconds = measure.seconds_per_call(partial(model.fit, kept))
    score = perplexity(model.document_topics_, model.components_, held)
    return Result(seconds, model.n_components_, score)


def their_result(
    kind: str, settings: Settings, split: Split, sweeps: int, threads: int, scheme: str
) -> Result:
    kept, held = split
    model = tomotopy_peer.loaded(kind, kept, **settings)
    seconds = measure.seconds_per_call(partial(tomotopy_peer.train, model, sweeps, threads, scheme))
    words = tomotopy_peer.topic_words(model, kept.shape[1])
    smoothed, unsmoothed = (
        perplexity(tomotopy_peer.document_topics(model, add_prior=add_prior), words, held)
        for add_prior in (True, False)
    )
    return Result(seconds, len(words), smoothed, unsmoothed if kind == "HDP" else None)


def compare(
    kind: str,
    ours: dict[str, Settings],
    theirs: dict[str, Settings],
    split: Split,
    sweeps: int,
    seeds: int,
    threads: int,
) -> None:
    """Prints one table. Speeds are against each of `theirs`."""
    results = {}
    for name, settings in ours.items():
        settings = settings | {"sweeps": sweeps, "n_jobs": threads}
        runs = [our_result(kind, settings | {"random_state": s}, split) for s in range(seeds)]
        results[f"crf_torch, {name}"] = summary(runs)
    for name, settings in theirs.items():
        # The first seed tries every scheme, and the quickest goes on.
        schemes = tomotopy_peer.SCHEMES[kind] if threads > 1 else ("NONE",)
        runs = []
        for seed in range(seeds):
            run = partial(their_result, kind, settings | {"seed": seed}, split, sweeps, threads)
            tried = {scheme: run(scheme) for scheme in schemes}
            schemes = (min(tried, key=lambda scheme: tried[scheme].seconds),)
            runs.append(tried[schemes[0]])
        results[f"tomotopy, {name}" + f" ({schemes[0].lower()})" * (threads > 1)] = summary(runs)
    baselines = list(results.values())[len(ours) :]
    rows = [
        [
            name,
            f"{result.topics:.0f}",
            f"{result.perplexity:,.0f}",
            "-" if result.unsmoothed is None else f"{result.unsmoothed:,.0f}",
            format_seconds(result.seconds),
            *(format_ratio(baseline.seconds / result.seconds) for baseline in baselines),
        ]
        for name, result in results.items()
    ]
    print(f"\n## KOS, {kind}, {threads} thread{'s' * (threads > 1)}\n")
    speeds = [f"speed, against {name}" for name in theirs]
    print_table(["model", "topics", "perplexity", "without the prior", "time", *speeds], rows)


def peer(folder: Path, sweeps: int, seeds: int) -> None:
    problem, hdp, lda = (topic_fits.fixed_split(folder), sweeps, seeds), HDP(), LDA()
    print(f"\ntomotopy {version('tomotopy')}")
    same = {
        "initial_k": hdp.initial_topics,
        "alpha": hdp.alpha,
        "gamma": hdp.gamma,
        "eta": hdp.beta,
    }
    for threads in (1, 2):
        ours = {"defaults": {}, "beta 0.5": {"beta": 0.5}}
        compare("HDP", ours, {"our settings": same, "defaults": {}}, *problem, threads)
    size = {"k": PEER_TOPICS}
    theirs = {"our settings": size | {"alpha": lda.alpha, "eta": lda.beta}, "defaults": size}
    compare("LDA", {"defaults": {"n_components": PEER_TOPICS}}, theirs, *problem, 2)


def with_error(values: list[float]) -> str:
    return f"{fmean(values):,.0f} ± {stdev(values) / len(values) ** 0.5:.1f}"


def cross_validate(folder: Path, sweeps: int, folds: int) -> None:
    splits = list(topic_fits.folds_of(topic_fits.read_counts(folder), folds))
    shared = {"sweeps": sweeps, "beta": HDP().beta}
    models = [("HDP", shared), *(("LDA", shared | {"n_components": k}) for k in FOLD_TOPICS)]
    rows, of_hdp = [], []
    with ThreadPoolExecutor(2) as pool:  # The sampler releases the GIL.
        for kind, settings in models:
            seeded = [settings | {"random_state": fold} for fold in range(folds)]
            results = list(pool.map(partial(our_result, kind), seeded, splits))
            scores = [each.perplexity for each in results]
            of_hdp = of_hdp or scores
            gaps = [own - other for own, other in zip(scores, of_hdp, strict=True)]
            rows.append([kind, f"{summary(results).topics:.1f}", *map(with_error, (scores, gaps))])
    print(f"\n## KOS, {folds} folds, beta {shared['beta']}\n")
    print_table(["model", "topics", "perplexity ± standard error", "less the HDP's, by fold"], rows)


def on_two_workers(folder: Path, settings: Settings, merges: tuple[str, ...]) -> dict[str, History]:
    runs = [settings | MERGES[merge] for merge in merges]
    found = {
        "threads": [topic_fits.history_of(folder, run | {"n_jobs": 2}) for run in runs],
        "processes": topic_fits.histories_on_processes(folder, runs),
    }
    return {
        f"2 {workers}, {merge}": history
        for workers, histories in found.items()
        for merge, history in zip(merges, histories, strict=True)
    }


def parallel(folder: Path, sweeps: int, seeds: int) -> None:
    runs: dict[str, list[Result]] = {}
    for seed in range(seeds):
        settings = {"sweeps": sweeps, "random_state": seed}
        histories = {"1 worker": topic_fits.history_of(folder, settings)}
        for name, (*_, end) in (histories | on_two_workers(folder, settings, TIMED_MERGES)).items():
            result = Result(end["seconds"], end["topics"], end["perplexity"])
            runs.setdefault(name, []).append(result)
    results = {name: summary(each) for name, each in runs.items()}
    alone = results["1 worker"]
    rows = [
        [
            name,
            format_seconds(result.seconds),
            format_ratio(alone.seconds / result.seconds),
            f"{result.topics:.0f}",
            f"{result.perplexity:,.0f}",
            f"{100 * (result.perplexity / alone.perplexity - 1):+.2f} %",
        ]
        for name, result in results.items()
    ]
    print("\n## nips-pruned, HDP\n")
    print_table(["workers", "sampling", "speed", "topics", "perplexity", "difference"], rows)


def memory(folder: Path) -> None:
    counts = topic_fits.read_counts(folder)
    corpora = {"1/4": counts[::4], "1/2": counts[::2], "all": counts}
    corpora["all, twice"] = sparse.vstack([counts, counts], "csr")
    rows, last_tokens, last_peak = [], 0, None
    for name, corpus in corpora.items():
        tokens = int(corpus.sum())
        peak = measure.peak_host_bytes(partial(topic_fits.prepare_fit, corpus, MEMORY_SWEEPS))
        each = "-" if peak is None else f"{peak / tokens:.1f}"
        # The slope leaves out the topics' counts, whose size doesn't depend on the tokens.
        slope = "-" if last_peak is None else f"{(peak - last_peak) / (tokens - last_tokens):.1f}"
        rows.append([name, f"{tokens:,}", measure.format_bytes(peak), each, slope])
        last_tokens, last_peak = tokens, peak
    print(f"\n## nips-pruned, the memory that a fit of {MEMORY_SWEEPS} sweeps adds\n")
    print_table(["documents", "tokens", "peak", "bytes a token", "bytes a further token"], rows)


def curves(folder: Path, sweeps: int, picture: Path | None) -> None:
    settings = {"sweeps": sweeps, "random_state": 0, "evaluate_every": 5}
    topic_fits.fixed_split(folder)  # Read once, before the threads ask for it.
    with ThreadPoolExecutor(2) as pool:
        runs = [settings | {"initial_topics": topics} for topics in STARTS.values()]
        histories = pool.map(partial(topic_fits.history_of, folder), runs)
        starts = dict(zip(STARTS, histories, strict=True))
    forms = {"1 worker": starts["64 topics"]}
    forms |= on_two_workers(folder, settings | {"initial_topics": 64}, tuple(MERGES))
    panels = {"starts": starts, "parallel forms, from 64 topics": forms}
    for title, panel in panels.items():
        ends = {name: history[-1] for name, history in panel.items()}
        rows = [[name, str(e["topics"]), f"{e['perplexity']:,.0f}"] for name, e in ends.items()]
        print(f"\n## KOS, {title}\n")
        print_table(["run", "topics", "perplexity"], rows)
    if picture:
        plot(panels, picture)


def plot(panels: dict[str, dict[str, History]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.8), layout="constrained")
    columns = figure.subplots(2, len(panels), sharex=True).T
    for column, (title, panel) in zip(columns, panels.items(), strict=True):
        for axes, key in zip(column, ("perplexity", "topics"), strict=True):
            for name, history in panel.items():
                points = [(record["sweep"], record[key]) for record in history if key in record]
                style = "--" if "processes" in name else "-"  # They may lie on the threads' lines.
                axes.plot(*zip(*points, strict=True), style, label=name)
            axes.set_ylabel(key)
            axes.grid(alpha=0.3)
        column[0].set_title(f"KOS, {title}")
        column[0].legend(fontsize="small")
        column[1].set_xlabel("sweep")
    figure.savefig(path, dpi=80)


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--part", "parts", type=click.Choice([*CORPORA]), multiple=True, default=[*CORPORA])
@click.option("--sweeps", type=click.IntRange(1), default=200, show_default=True)
@click.option("--folds", type=click.IntRange(2), default=10, show_default=True)
@click.option(
    "--seeds", type=click.IntRange(1), default=1, show_default=True, help="For peer and parallel."
)
@click.option("--plot", "picture", type=click.Path(dir_okay=False, path_type=Path))
def main(
    data: Path, parts: list[str], sweeps: int, folds: int, seeds: int, picture: Path | None
) -> None:
    folders = {part: data / CORPORA[part] for part in parts}
    for folder in folders.values():
        if not (path := folder / "docword.txt.gz").is_file():
            raise click.UsageError(f"there is no {path}")
    if "peer" in parts and not find_spec("tomotopy"):
        raise click.UsageError("--part peer needs tomotopy, which the benchmark extra installs")
    if picture and "curves" not in parts:
        raise click.UsageError("--plot needs --part curves")
    if picture and not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib, which the benchmark extra installs")
    if picture and not picture.parent.is_dir():
        raise click.UsageError(f"there is no folder {picture.parent}")
    print(f"{measure.describe_machine()}\n{sweeps} sweeps, {seeds} seed{'s' * (seeds > 1)}")
    topic_fits.warm_up()
    if "peer" in parts:
        peer(folders["peer"], sweeps, seeds)
    if "folds" in parts:
        cross_validate(folders["folds"], sweeps, folds)
    if "parallel" in parts:
        parallel(folders["parallel"], sweeps, seeds)
        memory(folders["parallel"])
    if "curves" in parts:
        curves(folders["curves"], sweeps, picture)


if __name__ == "__main__":
    main()
