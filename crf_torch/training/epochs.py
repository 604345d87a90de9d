"""The training loop, the checks before it, and the objective that it minimises."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from crf_torch.chain.inputs import IGNORED_TAG
from crf_torch.data.batch import SparseBatch
from crf_torch.models import SparseCRF
from crf_torch.models.memory import require_memory
from crf_torch.models.sparse_crf import checked_labels
from crf_torch.sparse import reference
from crf_torch.sparse.rows import NATIVE_DTYPES
from crf_torch.training.run import Run, padded_width
from crf_torch.training.settings import Settings

_SCORES_AT_ONCE = 2**20  # tokens x labels, while the objective is summed


@dataclass(frozen=True)
class Epoch:
    number: int  # from 1
    total: int
    loss: float  # the summed negative log-likelihood, of each sequence just before its step
    seconds: float


def train_epochs(
    model: SparseCRF, batch: SparseBatch, labels: Tensor, settings: Settings | None = None
) -> Iterator[Epoch]:
    """Trains `model` from its present weights, an epoch for each item taken from the result.

    At each item the model holds that epoch's weights. It moves to `settings.device`, and the data
    may be on any device. If training diverges, this raises and puts the first weights back.
    """
    settings = settings or Settings()
    if not isinstance(batch, SparseBatch):
        raise TypeError(f"expected a SparseBatch, got {type(batch).__name__}")
    if model.weight.dtype not in NATIVE_DTYPES:
        raise ValueError(f"training needs a float32 or float64 model, got {model.weight.dtype}")
    corpus, labels = batch.to("cpu"), checked_labels(batch, labels).cpu()
    _check_corpus(model, corpus, labels)
    if settings.device is not None:
        model.to(settings.device)
    _check_memory(model)
    return _epochs(model, Run(model, corpus, labels, settings), settings)


def _epochs(model: SparseCRF, run: Run, settings: Settings) -> Iterator[Epoch]:
    # Between epochs the model is a view of the working copy, which saves copying it each time.
    pairs = [(model.weight, run.weight), (model.transitions, run.transitions)]
    originals = [tensor.data for tensor, _ in pairs]

    def hand_back(keep: bool) -> None:
        for (tensor, trained), original in zip(pairs, originals, strict=True):
            tensor.data = original.copy_(trained) if keep else original

    for tensor, trained in pairs:
        tensor.data = trained
    # Scanning the weights takes a tenth of an epoch. Damped steps move a score by about lr, so at
    # ordinary rates one scan, before the weights are handed back, is enough.
    may_overflow = not settings.damping or settings.lr > 10
    try:
        for number in range(1, run.epochs + 1):
            began = time.perf_counter()
            loss = run.queue_epoch(number - 1).item()
            torch.autograd.graph.increment_version([tensor for tensor, _ in pairs])
            scans = may_overflow or number == run.epochs
            if not math.isfinite(loss) or (scans and not run.is_finite()):
                hand_back(keep=False)
                raise FloatingPointError(_divergence(number, loss, settings))
            epoch = Epoch(number, run.epochs, loss, time.perf_counter() - began)
            if number == run.epochs:
                hand_back(keep=True)
            yield epoch
    finally:
        if model.weight.data_ptr() == run.weight.data_ptr():  # stopped early
            hand_back(keep=run.is_finite())


def _divergence(number: int, loss: float, settings: Settings) -> str:
    symptom = "a weight overflowed" if math.isfinite(loss) else f"the loss is {loss}"
    return (
        f"training diverged in epoch {number}: {symptom}; "
        f"use a learning rate below {settings.lr:g}, or smaller attribute values"
    )


def _check_corpus(model: SparseCRF, corpus: SparseBatch, labels: Tensor) -> None:
    """A GPU reports bad data only as NaN, so it is checked here, once."""
    reference.check_offsets(corpus.sequence_offsets, corpus.num_tokens, "sequence_offsets")
    reference.check_entries(corpus, model.num_attributes)
    live = labels != IGNORED_TAG
    if not live.any():
        raise ValueError("the training set has no labelled tokens")
    outside = live & ((labels < 0) | (labels >= model.num_labels))
    if outside.any():
        token = int(outside.nonzero()[0])
        raise ValueError(
            f"label {int(labels[token])} of token {token} is outside 0 to {model.num_labels - 1}"
        )
    if corpus.values is not None:
        values = corpus.values.detach().to(model.weight.dtype)
        if not values.isfinite().all():
            entry = (~values.isfinite()).nonzero()[0, 0]
            raise ValueError(
                f"attribute {int(corpus.attributes[entry])} of token "
                f"{reference.token_of(corpus, entry)} has the value {float(values[entry])}"
            )


def _check_memory(model: SparseCRF) -> None:
    weight, (attributes, labels) = model.weight, model.weight.shape
    if weight.device.type in ("cpu", "cuda"):
        require_memory(
            training_bytes(attributes, labels, weight.dtype) - weight.nbytes,
            weight.device,
            f"training {attributes:,} attributes x {labels:,} labels",
            "use fewer attributes or labels",
        )


def training_bytes(attributes: int, labels: int, dtype: torch.dtype = torch.float32) -> int:
    """About what a model and its training need, apart from the corpus."""
    matrices = 20  # shaped like the transitions: copies, exponentials and partial gradients
    numbers = attributes * (labels + padded_width(labels)) + matrices * labels**2
    return numbers * dtype.itemsize


@torch.no_grad()
def objective(model: SparseCRF, batch: SparseBatch, labels: Tensor, l2: float) -> float:
    """The summed negative log-likelihood + l2 * ||w||^2."""
    labels, device = checked_labels(batch, labels), model.weight.device
    total = 0.0
    for part, tokens in _parts(batch, max(1, _SCORES_AT_ONCE // model.num_labels)):
        losses = model.loss(part.to(device), labels[tokens].to(device), "none")
        total += losses.cpu().double().sum().item()
    for parameter in model.parameters() if l2 else ():
        total += (
            l2 * torch.linalg.vector_norm(parameter, dim=1).cpu().double().square().sum().item()
        )
    return total


def _parts(batch: SparseBatch, tokens: int) -> Iterator[tuple[SparseBatch, slice]]:
    """Runs of whole sequences, of about this many tokens each, as views."""
    boundaries = batch.sequence_offsets.cpu()
    reference.check_offsets(boundaries, batch.num_tokens, "sequence_offsets")
    first = 0
    for count in (boundaries[:-1] // tokens).unique_consecutive(return_counts=True)[1].tolist():
        sequences = batch.sequence_offsets[first : first + count + 1]
        begin, end = int(boundaries[first]), int(boundaries[first + count])
        offsets = batch.token_offsets[begin : end + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        values = None if batch.values is None else batch.values[entries]
        part = SparseBatch(
            batch.attributes[entries], offsets - entries.start, sequences - begin, values
        )
        yield part, slice(begin, end)
        first += count
