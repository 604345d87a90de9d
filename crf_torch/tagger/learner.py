"""Learns from one corpus after another, in one pass each, while the model grows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crf_torch.data.corpus import Column, Corpus
from crf_torch.data.files import FilePath
from crf_torch.data.presets import PRESETS, word_columns
from crf_torch.data.room import with_room
from crf_torch.models.tally import Tally
from crf_torch.tagger import building
from crf_torch.tagger.checks import check_training_data
from crf_torch.tagger.growing import GrowingModel, Part
from crf_torch.tagger.options import ModelOptions
from crf_torch.tagger.pipeline import Pipeline
from crf_torch.tagger.signals import uninterrupted
from crf_torch.training import Settings, health, rates
from crf_torch.training.engine import Sgd, Smd, State, Task, Weights, make_engine
from crf_torch.training.merging import per_weight
from crf_torch.training.settings import Plan

_CPU = torch.device("cpu")
_FLOPS_A_CALL = 1e10  # Python sees Ctrl-C only between calls
_SETTLING_COUNT = 20.0
_LEAST_SHARE = 0.1  # so that a frequent attribute can still follow a stream that drifts


class Learner:
    """One pass of SGD or SMD over everything that `learn` is given, in that order.

    It goes on from `start`, if there is one, and never changes it. `options` are fields of
    `Settings`; those that need a whole corpus give way to the defaults.
    """

    def __init__(
        self,
        template: FilePath | None,
        model_options: ModelOptions,
        options: dict[str, Any],
        device: torch.device,
        start: Pipeline | None = None,
    ) -> None:
        self._template, self._options, self._device = template, dict(options), device
        self.model_options = model_options if start is None else start.options
        self._settings = _one_pass_settings(options)
        self._planes = 3 if self._settings.optimizer == "smd" else 1
        self._model = None if start is None else GrowingModel.of(start, self._planes)
        self._whole: Pipeline | None = None
        self._seen_before = 0 if start is None else start.sequences_seen
        self._old_rows, self._old_labels = self.attributes, len(self.labels)
        self.sequences = self.tokens = 0
        self.loss = 0.0  # each sequence's negative log-likelihood just before its step, summed
        self.tally = Tally()
        self.flops_a_token = 0.0  # in the last corpus
        self._decay = 0.0  # summed over the steps so far
        self._rows = np.zeros((2, 1))  # each one's count, and the decay that it has had
        self._label_counts = torch.zeros(0, dtype=torch.float64, device=_CPU)

    @property
    def is_empty(self) -> bool:
        return self.attributes == 0

    @property
    def attributes(self) -> int:
        return 0 if self._model is None else len(self._model.dictionary)

    @property
    def labels(self) -> list[str]:
        return [] if self._model is None else list(self._model.labels)

    @property
    def plan(self) -> Plan:
        return self._settings.plan(self._device)

    @property
    def device(self) -> torch.device:
        return self._device

    @device.setter
    def device(self, device: torch.device) -> None:
        self._device, self._whole = device, None

    @property
    def adapts_template(self) -> bool:
        """Whether the first corpus will decide how a preset reads the columns."""
        preset = PRESETS.get(str(self._template or "default"))
        if preset is None or self._model is not None or not self.model_options.has_template:
            return False
        return preset(2, [0]).text() != preset(2, [0, 1]).text()

    def check_columns(self, corpus: Corpus) -> None:
        if self._model is not None:
            self._model.check_columns(corpus)

    def learn(self, corpus: Corpus) -> Tally:
        """Gives this corpus's tally. If it fails or is interrupted, nothing has changed."""
        if corpus.tokens == 0:
            check_training_data(corpus)  # refuses it
        model, plan = self._model or self._new_model(corpus), self.plan
        part = model.part(corpus)
        schedule = self._schedule(corpus.sequences, plan)
        self._rows = with_room(self._rows, len(model.dictionary) + len(part.rows), axis=1)
        counts, decayed = self._rows.take(part.rows, axis=1)
        decayed[part.rows >= len(model.dictionary)] = self._decay
        of_tokens = rates.token_weights(part.batch, corpus.sequence_weights())
        totals = rates.row_totals(part.batch, len(part.rows), of_tokens)
        known = part.tags.numpy()[part.tags.numpy() >= 0]
        label_totals = torch.from_numpy(np.bincount(known, minlength=len(part.labels)))
        counts += totals[0].numpy()
        label_counts = label_totals.double()
        if of_tokens is not None:
            label_totals = rates.label_totals(part.tags, len(part.labels), of_tokens)
        label_counts[: len(self._label_counts)] += self._label_counts

        rows, pairs = torch.ones_like(totals[0]), torch.ones_like(part.transition_mask)
        if plan.damping:
            earlier = self._seen_before / (self.sequences + corpus.sequences)
            old_rows = torch.from_numpy(part.rows < self._old_rows)
            old_labels = torch.arange(len(part.labels), device=_CPU) < self._old_labels
            rows = rates.shares_of_totals(totals, len(schedule), plan.lr)
            rows *= _settling(torch.from_numpy(counts), earlier * old_rows)
            labels = _settling(label_counts, earlier * old_labels)
            pairs = rates.shares(rates.pair_totals(label_totals) / len(schedule), plan.lr)
            pairs *= torch.maximum(labels[:, None], labels)
        shares = Weights(rows.float(), pairs.float())
        owed, tokens = self._decay - decayed, label_totals.sum().item()
        loss, tally = self._train(part, shares, owed, schedule, corpus, tokens, plan)

        with uninterrupted():
            model.absorb(part)
            self._model, self._whole, self._label_counts = model, None, label_counts
            self._decay += float(schedule[:, 1].sum())
            self._rows[0, part.rows], self._rows[1, part.rows] = counts, self._decay
            self.sequences += corpus.sequences
            self.tokens += corpus.tokens
            self.loss += loss
            self.tally += tally
            self.flops_a_token = _flops(part) / corpus.tokens
        return tally

    def pipeline(self) -> Pipeline:
        """A copy of the model, which later learning leaves alone."""
        if self._whole is None:
            self._whole = replace(
                self._learnt().pipeline(self._device),
                settings=self._options,
                sequences_seen=self._seen_before + self.sequences,
            )
        return self._whole

    def pipeline_for(self, corpus: Corpus) -> Pipeline:
        """It treats `corpus` as the model would, and is made in time that follows the corpus."""
        if self._whole is not None or 4 * corpus.tokens >= self.attributes:
            return self.pipeline()
        return self._learnt().pipeline_for(corpus, self._device)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_whole": None}

    def _learnt(self) -> GrowingModel:
        if self._model is not None and not self.is_empty:
            return self._model
        if (frequency := self.model_options.min_frequency) > 1:
            raise ValueError(
                f"no attribute has occurred {frequency:,} times; "
                "give more data, or lower the minimum frequency"
            )
        raise ValueError("no line of the template has matched any token")

    def _new_model(self, corpus: Corpus) -> GrowingModel:
        if len(corpus.columns) < 1 + self.model_options.has_template:
            check_training_data(corpus)  # refuses it
        inputs = corpus.columns[:-1]
        template = building.choose_template(
            corpus, self._template, self.model_options, _likely_words(inputs)
        )
        return GrowingModel(template, len(inputs), self.model_options, self._planes)

    def _schedule(self, sequences: int, plan: Plan) -> Tensor:
        """[steps, 2]. The penalty takes one step for each run of steps, in the middle of it."""
        firsts = np.arange(0, sequences, min(plan.batch_size, sequences))
        elapsed = (firsts + float(self._seen_before + self.sequences)) / rates.STREAM_EPOCH
        schedule = np.zeros((len(firsts), 2))
        schedule[:, 0] = rates.rates_at(plan.schedule, plan.lr, torch.from_numpy(elapsed))
        epochs = np.diff(firsts, append=sequences) / rates.STREAM_EPOCH
        runs = np.arange(0, len(firsts), max(1, rates.STREAM_EPOCH // plan.batch_size))
        middles = runs + np.diff(runs, append=len(firsts)) // 2
        schedule[middles, 1] = np.add.reduceat(2 * plan.l2 * schedule[:, 0] * epochs, runs)
        return torch.from_numpy(schedule)

    def _train(
        self,
        part: Part,
        shares: Weights,
        owed: NDArray[np.float64],
        schedule: Tensor,
        corpus: Corpus,
        weighted_tokens: float,
        plan: Plan,
    ) -> tuple[float, Tally]:
        """Trains the part in place, and gives the loss. `owed` is each row's missed decay."""
        planes = zip(*map(torch.from_numpy, (part.weights, part.transitions)), strict=True)
        on_host = [Weights(*plane) for plane in planes]
        factors = per_weight(shares.weight, part.pattern)
        if plan.optimizer == "smd":  # a gain of 0 is one that hasn't been set
            for gains, share in zip(on_host[1], (factors, shares.transitions), strict=True):
                torch.where(gains == 0, share, gains, out=gains)
            factors = on_host[1].weight
        if owed.any():  # in NumPy, because waking PyTorch's threads can take longer than this
            missed = per_weight(torch.from_numpy(owed.astype(np.float32)), part.pattern)
            part.weights[::2] *= np.exp(-missed.numpy() * factors.numpy())  # weights and traces

        def placed(weights: Weights) -> Weights:
            return Weights(*(tensor.to(self._device) for tensor in weights))

        on_device = list(map(placed, on_host))
        state = State(*on_device)
        smd = Smd(plan.meta_lr, plan.trace_decay)
        shape = part.pattern, part.transition_mask, part.constraints
        task = Task(
            part.batch, part.tags, *shape, corpus.sequence_weights(), self.model_options.propagation
        )
        engine = make_engine(task, state, smd if plan.optimizer == "smd" else Sgd(*placed(shares)))
        labels, batch_size = len(part.labels), min(plan.batch_size, corpus.sequences)
        steps = max(1, min(len(schedule), int(len(schedule) * _FLOPS_A_CALL / _flops(part))))
        order = torch.arange(corpus.sequences, device=_CPU).split(steps * batch_size)
        calls = zip(order, schedule.split(steps), strict=True)
        likelihoods = [engine.steps(chosen, batch_size, rows) for chosen, rows in calls]
        engine.store(state)
        tally = task.tally.take()
        # A loss is from before its step, so only one more, at a rate of 0, shows the last's harm.
        afterwards = engine.steps(order[-1][-batch_size:], batch_size, schedule.new_zeros(1, 2))

        loss = -torch.cat(likelihoods).sum(dtype=torch.float64).item()
        where = f"before {corpus.locate(corpus.tokens - 1)}"
        for each in (loss, -afterwards.sum(dtype=torch.float64).item()):
            health.check_loss(each, weighted_tokens, labels, plan, where)
        for plane, trained in zip(on_host, on_device, strict=True):
            health.check_weights(trained, plan, where)
            for tensor, source in zip(plane, trained, strict=True):
                tensor.copy_(source)
        return loss, tally


def _one_pass_settings(options: dict[str, Any]) -> Settings:
    needs_corpus = {"optimizer": "lbfgs", "schedule": "linear"}
    return Settings(
        **{
            name: value
            for name, value in options.items()
            if name not in ("epochs", "l1") and value != needs_corpus.get(name)
        }
    )


def _flops(part: Part) -> int:
    labels = len(part.labels)
    return labels * (6 * labels * part.batch.num_tokens + 4 * len(part.batch.attributes))


def _settling(counts: Tensor, earlier: Tensor) -> Tensor:
    """One pass can't end at a low rate, so each weight's falls as its own evidence grows.

    A model file holds no counts. They are guessed for a model that had seen `earlier` times as much
    data as was counted, leaving out the one occurrence that even the rarest attribute has here.
    """
    counts = counts + earlier * (counts - 1).clamp_(min=0)
    return (1 + counts / _SETTLING_COUNT).rsqrt_().clamp_(min=_LEAST_SHARE)


def _likely_words(columns: list[Column]) -> list[int]:
    """The columns that would have many distinct cells in a long corpus, judged from its start.

    Tags soon repeat. Words don't: the share of cells seen once estimates the chance of a new one.
    """
    words = set(word_columns(columns))
    for number, (values, cells) in enumerate(columns):
        seen_once = np.count_nonzero(np.bincount(cells) == 1)
        keeps_growing = len(values) > 50 and seen_once > 0.2 * len(cells)
        if keeps_growing or len(values) > max(16, 0.85 * len(columns[0].values)) < 2 * seen_once:
            words.add(number)
    return sorted(words)
