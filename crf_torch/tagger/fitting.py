"""From a labelled corpus to a trained pipeline, keeping the epoch that is best on dev data."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from crf_torch.data.corpus import Corpus
from crf_torch.data.expansion import collect_attributes
from crf_torch.data.files import FilePath
from crf_torch.data.presets import resolve_template, word_columns
from crf_torch.models import SparseCRF
from crf_torch.models.memory import require_memory
from crf_torch.tagger.checks import check_training_data
from crf_torch.tagger.pipeline import Pipeline
from crf_torch.tagger.scoring import Scores
from crf_torch.training import Settings, objective, train_epochs, training_bytes

OPTIONS = {"epochs": int, "batch_size": int, "lr": float, "l2": float, "seed": int}

_CPU = torch.device("cpu")


def training_options(**options: Any) -> dict[str, Any]:
    """The options that were given, checked, as plain numbers that JSON can hold."""
    given = {name: value for name, value in options.items() if value is not None}
    Settings(**given)
    return {name: OPTIONS[name](value) for name, value in given.items()}


@dataclass(frozen=True)
class EpochRecord:
    number: int  # from 1
    loss: float
    seconds: float
    dev: Scores | None


class Fitting:
    """Checks and indexes the data when made; `run` then trains `pipeline`.

    `options` are fields of `Settings`, and those left out keep the device's defaults.
    """

    def __init__(
        self,
        corpus: Corpus,
        dev: Corpus | None,
        template: FilePath,
        options: dict[str, Any],
        device: torch.device,
    ) -> None:
        self._settings = Settings(**options, device=device)
        self.history: list[EpochRecord] = []
        self.best: EpochRecord | None = None  # only with dev data

        check_training_data(corpus)
        columns = len(corpus.columns) - 1
        rules = resolve_template(template, columns, word_columns(corpus.columns[:-1]))
        rules.require_columns(columns, corpus.name)
        require_memory(
            4 * corpus.tokens * (len(rules.rules) + len(rules.fields)),
            _CPU,
            f"{corpus.name}: {corpus.tokens:,} tokens under {len(rules.rules):,} U lines",
            "use a smaller template or less data",
        )
        batch, dictionary = collect_attributes(rules, corpus)
        if len(dictionary) == 0:
            raise ValueError(f"{rules.name}: no line matches any token of {corpus.name}")
        labels, tags = corpus.columns[-1].map(str.__str__).sorted()  # as str, not NumPy's subclass
        _require_room_for_weights(
            corpus.name, len(dictionary), len(labels), dev is not None, device
        )

        crf = SparseCRF(len(dictionary), len(labels), transitions=rules.has_transitions)
        crf.to(device, torch.float32)
        self.pipeline = Pipeline(rules, columns, dictionary, labels, crf, options)
        self._batch, self._tags = batch, torch.from_numpy(tags).long()  # the trainer moves them
        self._scorer = None if dev is None else self.pipeline.scorer(dev)
        self._dev = [] if dev is None else list(map(self.pipeline.index, self.pipeline.parts(dev)))

    def run(self, progress: bool) -> None:
        epochs = self._epochs()
        for _ in _with_progress(epochs) if progress else epochs:
            pass

    def objective(self) -> float:
        return objective(self.pipeline.crf, self._batch, self._tags, self._settings.l2)

    def _epochs(self) -> Iterator[tuple[EpochRecord, int]]:
        """Each epoch's record, and how many epochs there will be."""
        crf = self.pipeline.crf
        best_f1 = -1.0
        best_weights: dict[str, torch.Tensor] = {}
        for epoch in train_epochs(crf, self._batch, self._tags, self._settings):
            scores = self._scorer.score(self.pipeline.decode(self._dev)) if self._scorer else None
            self.history.append(EpochRecord(epoch.number, epoch.loss, epoch.seconds, scores))
            if scores and scores.f1 >= best_f1:  # of equals, the one trained longest
                self.best, best_f1 = self.history[-1], scores.f1
                best_weights.clear()  # before the next copy is made
                best_weights.update({name: w.clone() for name, w in crf.state_dict().items()})
            yield self.history[-1], epoch.total
        if best_weights:
            crf.load_state_dict(best_weights)


def _require_room_for_weights(
    name: str, attributes: int, labels: int, keeps_best: bool, device: torch.device
) -> None:
    best_copy = keeps_best * 4 * attributes * labels
    require_memory(
        training_bytes(attributes, labels) + best_copy,
        device,
        f"{name}: training {attributes:,} attributes x {labels:,} labels",
        "check that the last column is the label, or use a smaller template",
    )


def _with_progress(epochs: Iterator[tuple[EpochRecord, int]]) -> Iterator[EpochRecord]:
    """A bar on a terminal; a line an epoch in logs and notebooks, and whenever there are scores."""
    from tqdm import tqdm

    with tqdm(unit="epoch", leave=False, disable=None, file=sys.stderr) as bar:
        for record, total in epochs:
            line = f"epoch {record.number}/{total}: loss {record.loss:,.1f}"
            if record.dev:
                line += f", dev F1 {100 * record.dev.f1:.2f}"
                line += f", accuracy {100 * record.dev.accuracy:.2f}"
            if record.dev or bar.disable:
                bar.write(line, file=sys.stderr)
            bar.total = total
            bar.set_postfix_str(f"loss {record.loss:,.1f}", refresh=False)
            bar.update()
            yield record
