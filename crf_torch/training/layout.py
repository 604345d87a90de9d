"""What the engines do alike to the corpus and the state that they are given."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from crf_torch.chain.inputs import IGNORED_TAG
from crf_torch.data.batch import SparseBatch
from crf_torch.training.engine import State, Task


def live_tokens(task: Task) -> tuple[SparseBatch, Tensor]:
    """The corpus and its labels without the tokens labelled -100. Sequences keep their numbers."""
    corpus, live = task.corpus, task.labels != IGNORED_TAG
    values = None if corpus.values is None else corpus.values.detach()
    if live.all():
        offsets = corpus.token_offsets, corpus.sequence_offsets
        return SparseBatch(corpus.attributes, *offsets, values), task.labels
    sizes, zero = corpus.token_offsets.diff(), corpus.token_offsets[:1]
    kept = live.repeat_interleave(sizes)
    shorter = SparseBatch(
        corpus.attributes[kept],
        torch.cat([zero, sizes[live].cumsum(0)]),
        torch.cat([zero, live.cumsum(0)])[corpus.sequence_offsets],
        None if values is None else values[kept],
    )
    return shorter, task.labels[live]


def runs_of_sequences(corpus: SparseBatch, size: int) -> list[range]:
    """Cuts the corpus into runs of whole sequences, of about `size` tokens plus entries each."""
    first_tokens = corpus.sequence_offsets[:-1]
    runs = (first_tokens + corpus.token_offsets[first_tokens]) // max(size, 1)
    ends = runs.unique_consecutive(return_counts=True)[1].cumsum(0)
    return [range(begin, end) for begin, end in pairwise([0, *ends.tolist()])]


@torch.no_grad()
def copy_state(source: State, target: State) -> None:
    """Copies the parts that both have."""
    for sources, targets in zip(source, target, strict=True):
        if sources is not None and targets is not None:
            targets.weight.copy_(sources.weight)
            targets.transitions.copy_(sources.transitions)
