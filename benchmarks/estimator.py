"""Times and scores crf_torch.sklearn.CRF, with sklearn-crfsuite in the same run.

    python benchmarks/estimator.py DATA_FOLDER [--device cuda] [--cases CASE ...]

DATA_FOLDER holds ud-ewt, with train.conllu.gz and test.conllu.gz. Both estimators get the same
arguments and the same feature dicts, and every time includes reading the dicts. All cases take
about six minutes, nearly all of it sklearn-crfsuite's.
"""

from __future__ import annotations

import argparse
import gzip
from functools import partial
from pathlib import Path
from typing import Any

import measure
import sklearn_crfsuite
import torch
from measure import format_ratio, format_seconds, percent, print_table

CASES: dict[str, dict[str, Any]] = {
    "usual": {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "all_possible_transitions": True},
    "lbfgs": {"algorithm": "lbfgs"},
    "l2sgd": {"algorithm": "l2sgd"},
    "ap": {"algorithm": "ap"},
    "pa": {"algorithm": "pa"},
}

Features = list[list[dict[str, Any]]]


def features_of(words: list[str], at: int) -> dict[str, Any]:
    word = words[at]
    features = {
        "bias": 1.0,
        "word": word.lower(),
        "prefix2": word[:2],
        "suffix3": word[-3:],
        "suffix2": word[-2:],
        "upper": word.isupper(),
        "title": word.istitle(),
        "digit": word.isdigit(),
    }
    if at > 0:
        before = words[at - 1]
        features["-1:word"] = before.lower()
        features["-1:title"] = before.istitle()
        features["-1:upper"] = before.isupper()
    else:
        features["BOS"] = True
    if at + 1 < len(words):
        after = words[at + 1]
        features["+1:word"] = after.lower()
        features["+1:title"] = after.istitle()
        features["+1:upper"] = after.isupper()
    else:
        features["EOS"] = True
    return features


def read_treebank(path: Path) -> tuple[Features, list[list[str]]]:
    """Each word's features, and its universal part of speech."""
    X, y = [], []
    for block in gzip.decompress(path.read_bytes()).decode().strip().split("\n\n"):
        lines = (line.split("\t") for line in block.split("\n"))
        rows = [cells for cells in lines if cells[0].isdigit()]
        words = [cells[1] for cells in rows]
        X.append([features_of(words, at) for at in range(len(words))])
        y.append([cells[3] for cells in rows])
    return X, y


def one_at_a_time(crf: Any, X: Features) -> list[list[str]]:
    return [crf.predict_single(sequence) for sequence in X]


def main() -> None:
    from crf_torch.sklearn import CRF

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    X, y = read_treebank(arguments.data / "ud-ewt" / "train.conllu.gz")
    X_test, y_test = read_treebank(arguments.data / "ud-ewt" / "test.conllu.gz")
    print(measure.describe_machine(arguments.device))
    print(f"{sum(map(len, y)):,} tokens to fit, {sum(map(len, y_test)):,} to predict\n")

    def compared(seconds: dict[str, float]) -> list[str]:
        theirs, ours = seconds["theirs"], seconds["ours"]
        return [format_seconds(theirs), format_seconds(ours), format_ratio(theirs / ours)]

    fits, predictions = [], []
    for case in arguments.cases:
        models = {
            "theirs": sklearn_crfsuite.CRF(**CASES[case]),
            "ours": CRF(**CASES[case], device=arguments.device),
        }
        models["ours"].fit(X[:100], y[:100])  # loads the kernels
        calls = {name: partial(crf.fit, X, y) for name, crf in models.items()}
        seconds = measure.median_seconds(calls, rounds=3, budget=5, warm_up=False)
        accuracies = [percent(crf.score(X_test, y_test)) for crf in models.values()]
        passes = [str(len(crf.training_log_.iterations)) for crf in models.values()]
        fits.append([case, *accuracies, " / ".join(passes), *compared(seconds)])
        methods = {"predict": lambda crf, X: crf.predict(X)}
        if case == arguments.cases[0]:
            methods["predict_single"] = one_at_a_time
            methods["predict_marginals"] = lambda crf, X: crf.predict_marginals(X)
        for method, call in methods.items():
            calls = {name: partial(call, crf, X_test) for name, crf in models.items()}
            predictions.append([f"{method}, {case}", *compared(measure.median_seconds(calls))])

    times = ["sklearn-crfsuite", "crf_torch", "ratio"]
    print_table(["fit", "their accuracy", "ours", "iterations", *times], fits)
    print()
    print_table(["method", *times], predictions)


if __name__ == "__main__":
    main()
