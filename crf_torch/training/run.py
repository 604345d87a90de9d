"""One run of SGD: the corpus and a working copy of the weights, on the device that trains."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from crf_torch import _native
from crf_torch.data.batch import SparseBatch
from crf_torch.models import SparseCRF
from crf_torch.training import rates, reference
from crf_torch.training.settings import Settings

_FLOPS_A_CALL = 2e10  # some tenths of a second


def _calls_an_epoch(corpus: SparseBatch, labels: int) -> int:
    """Python sees Ctrl-C only between calls, so a slow epoch on the CPU is cut into several.

    Each call checks the whole corpus, which bounds how many pay.
    """
    entries = len(corpus.attributes)
    flops = labels * (6 * labels * corpus.num_tokens + 3 * entries)
    return max(1, int(flops / max(_FLOPS_A_CALL, 200 * entries)))


def padded_width(labels: int) -> int:
    """Room for the share of the rate, in whole vectors, so that a row spans few cache lines."""
    return 4 if labels < 4 else (labels + 8) // 8 * 8


class Run:
    """`corpus` and `labels` must be on the CPU, and checked."""

    def __init__(
        self, model: SparseCRF, corpus: SparseBatch, labels: Tensor, settings: Settings
    ) -> None:
        weight = model.weight.detach()
        device, (rows, columns) = weight.device, weight.shape
        self.epochs, self._batch_size = settings.epochs_and_batch_size(device, corpus.num_sequences)
        self._steps = -(-corpus.num_sequences // self._batch_size)
        calls = _calls_an_epoch(corpus, columns) if device.type == "cpu" else 1
        self._steps_a_call = -(-self._steps // calls)
        self._settings = settings
        self._generator = torch.Generator().manual_seed(int(settings.seed))
        self._operators = _native.operators("sparse", device)

        self._table = weight.new_zeros(rows, padded_width(columns))
        self.weight = self._table[:, :columns].copy_(weight)
        self.transitions = model.transitions.detach().clone(memory_format=torch.contiguous_format)
        row_shares = self._table[:, columns].fill_(1)
        self._transition_shares = torch.ones_like(self.transitions)
        if settings.damping:
            row_shares.copy_(rates.row_shares(corpus, rows, self._steps))
            self._transition_shares.copy_(rates.transition_shares(labels, columns, self._steps))
        row_shares *= model.weight.requires_grad
        self._transition_shares *= model.transitions.requires_grad

        # The host keeps each sequence's counts of tokens and entries, which size the launches.
        boundaries = corpus.sequence_offsets
        self._sizes = torch.stack([boundaries, corpus.token_offsets[boundaries]]).diff().numpy()
        values = None if corpus.values is None else corpus.values.detach().to(weight.dtype)
        self._corpus, self._labels = replace(corpus, values=values).to(device), labels.to(device)

    def queue_epoch(self, epoch: int) -> Tensor:
        """Returns the epoch's loss, without waiting for the device."""
        settings = self._settings
        order = torch.randperm(self._corpus.num_sequences, generator=self._generator, device="cpu")
        schedule = rates.schedule(epoch, self.epochs, self._steps, settings.lr, settings.l2)
        steps = self._steps_a_call
        if steps >= self._steps:
            return 0.0 - self._train(order, schedule).sum()
        calls = map(self._train, order.split(steps * self._batch_size), schedule.split(steps))
        return 0.0 - torch.cat(list(calls)).sum()

    def _train(self, order: Tensor, schedule: Tensor) -> Tensor:
        """Takes these steps, and returns the likelihood of each sequence in `order`."""
        corpus, weights = self._corpus, (self._table, self.transitions, self._transition_shares)
        if self._operators is None:
            return reference.train_steps(
                *weights, corpus, self._labels, order, self._batch_size, schedule
            )
        return self._operators.train_steps.default(
            *weights,
            corpus.attributes,
            corpus.token_offsets,
            corpus.values,
            corpus.sequence_offsets,
            self._labels,
            self._plan(order.numpy()),
            self._batch_size,
            schedule,
        )

    def is_finite(self) -> bool:
        """Whether all weights are, apart from transitions that are barred by -inf."""
        return bool((self._table.sum() + self.transitions.max()).isfinite())

    def _plan(self, order: np.ndarray) -> Tensor:
        """The order, and the tokens and the entries before each of its sequences: [3, B + 1]."""
        pinned = self._table.is_cuda  # so that the copy to the device needn't wait
        plan = torch.empty(3, len(order) + 1, dtype=torch.int64, device="cpu", pin_memory=pinned)
        rows = plan.numpy()
        rows[0, :-1], rows[0, -1], rows[1:, 0] = order, 0, 0
        self._sizes.take(order, axis=1).cumsum(axis=1, out=rows[1:, 1:])
        return plan
