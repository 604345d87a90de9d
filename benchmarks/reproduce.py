"""Reproduces the published results and draws the trainer's plots, beside python-crfsuite.

    python benchmarks/reproduce.py DATA [--device cuda] [--parts PART ...] [--out FOLDER]

DATA holds conll2000 and jnlpba, each with train.txt and test.txt. Each part prints Markdown tables,
and writes PART.json and any PART.png. A part that fails doesn't stop the others.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
import traceback
from importlib.util import find_spec
from pathlib import Path

import torch
from measure import describe_machine
from reproduction import accuracy, batches, curves, lbfgs, published, streams
from reproduction.bench import Bench

# Each has run(bench) -> figures and show(figures); some have draw(figures) -> a matplotlib figure.
PARTS = {
    "published": published,
    "lbfgs": lbfgs,
    "curves": curves,
    "batches": batches,
    "stream": streams,
    "accuracy": accuracy,
}


def record(name: str, bench: Bench, folder: Path) -> None:
    began = time.perf_counter()
    figures = PARTS[name].run(bench)
    result = {
        "machine": describe_machine(bench.device),
        "sample": bench.sample,
        "seconds": time.perf_counter() - began,
        "figures": figures,
    }
    (folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


def present(name: str, folder: Path) -> None:
    """Reads only the part's JSON file, so that every table and plot can be made again from it."""
    part, result = PARTS[name], json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))
    setting = result["machine"]
    if result["sample"]:
        setting += f"; a rehearsal on {result['sample']:,} sequences"
    print(f"{setting}. Measured in {result['seconds']:.0f} s.\n")
    part.show(result["figures"])
    if not hasattr(part, "draw"):
        return
    if find_spec("matplotlib") is None:
        print("\nNo plot: install matplotlib, then run with --redraw.")
        return
    figure = part.draw(result["figures"])
    figure.supxlabel(setting, fontsize="x-small", color="gray")
    figure.savefig(folder / f"{name}.png", dpi=120)
    print(f"\nThe plot is {folder / name}.png")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument(
        "--sample", type=int, metavar="N", help="rehearse on the first N sequences of each file"
    )
    parser.add_argument(
        "--redraw", action="store_true", help="measure nothing; use the JSON files in FOLDER"
    )
    options = parser.parse_args()
    if options.redraw:
        saved = [name for name in PARTS if (options.out / f"{name}.json").is_file()]
        options.parts = options.parts or saved or list(PARTS)
        if missing := [name for name in options.parts if name not in saved]:
            parser.error(f"{options.out} has no {missing[0]}.json; name the results with --out")
        return options

    options.parts = options.parts or list(PARTS)
    if options.data is None:
        parser.error("give DATA, or --redraw")
    for corpus in sorted({corpus for name in options.parts for corpus in PARTS[name].CORPORA}):
        for file in ("train.txt", "test.txt"):
            if not (options.data / corpus / file).is_file():
                parser.error(f"{options.data} has no {corpus}/{file}")
    if options.sample is not None and options.sample < 100:
        parser.error("--sample must be at least 100")
    if find_spec("pycrfsuite") is None:
        parser.error('python-crfsuite is missing; run pip install ".[benchmark]"')
    return options


def main() -> None:
    options, failed = parse_options(), []
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.data, options.device, Path(scratch), options.sample)
        if not options.redraw:
            bench.warm_up()
        for name in options.parts:
            print(f"\n## {name}\n", flush=True)
            try:
                if not options.redraw:
                    record(name, bench, options.out)
                present(name, options.out)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            sys.stdout.flush()
    if failed := failed + bench.failures:
        sys.exit(f"\nfailed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
