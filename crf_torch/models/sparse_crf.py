"""A linear-chain CRF over sparse attributes."""

from __future__ import annotations

from operator import index

import torch
from torch import Tensor, nn

from crf_torch.chain import inference
from crf_torch.chain.inputs import MAX_LABELS, Chain, Paths
from crf_torch.data.batch import MAX_ATTRIBUTES, SparseBatch
from crf_torch.models.memory import format_bytes, require_memory
from crf_torch.sparse.rows import bag_sum

_MEND = "use fewer attributes or labels, and check that the labels aren't the words"


class SparseCRF(nn.Module):
    """Each attribute owns one weight for each label, and a token scores the sum of its attributes'.

    `weight` is [attributes, labels] and `transitions` is [from, to]; both start at 0. There are no
    start or end weights: attributes of the first and last token do that job. With `sparse`, the
    gradient of `weight` holds only the batch's rows, as in `nn.Embedding`. Without `transitions`,
    they stay 0, so tokens are labelled independently.

    Results for tokens are packed like the batch; `batch.split` cuts them into sequences. A label
    of -100 removes its token.
    """

    transitions: Tensor

    def __init__(
        self,
        num_attributes: int,
        num_labels: int,
        *,
        sparse: bool = False,
        transitions: bool = True,
    ) -> None:
        super().__init__()
        self.num_attributes, self.num_labels = index(num_attributes), index(num_labels)
        self.sparse = sparse
        _check_size(self.num_attributes, self.num_labels)
        self.weight = nn.Parameter(torch.zeros(num_attributes, num_labels))
        if transitions:
            self.transitions = nn.Parameter(torch.zeros(num_labels, num_labels))
        else:
            self.register_buffer("transitions", torch.zeros(num_labels, num_labels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.transitions)

    def extra_repr(self) -> str:
        options = ", sparse=True" * self.sparse
        options += ", transitions=False" * (not isinstance(self.transitions, nn.Parameter))
        return f"num_attributes={self.num_attributes}, num_labels={self.num_labels}{options}"

    def forward(self, batch: SparseBatch, labels: Tensor, reduction: str = "sum") -> Tensor:
        """The log-likelihood of the labels [N].

        `reduction` is "none" (one value a sequence), "sum", "mean" (over sequences) or
        "token_mean".
        """
        return inference.log_likelihood(
            self._chain(batch), checked_labels(batch, labels), reduction
        )

    def loss(self, batch: SparseBatch, labels: Tensor, reduction: str = "mean") -> Tensor:
        """The negative log-likelihood of the labels [N], with the reductions of `forward`."""
        chain = self._chain(batch)
        return inference.log_likelihood(
            chain, checked_labels(batch, labels), reduction, negate=True
        )

    def emissions(self, batch: SparseBatch) -> Tensor:
        """Each token's score for each label: [N, K]."""
        return bag_sum(self.weight, batch, sparse=self.sparse)

    def log_partition(self, batch: SparseBatch) -> Tensor:
        """log Z of each sequence: [B]."""
        return inference.log_partition(self._chain(batch))

    def marginals(self, batch: SparseBatch) -> Tensor:
        """Each token's probability of each label: [N, K]."""
        return inference.marginals(self._chain(batch))

    def viterbi(self, batch: SparseBatch) -> Paths:
        """The best labels [N], and each sequence's unnormalised score [B]."""
        return inference.viterbi(self._chain(batch))

    @torch.no_grad()
    def decode(self, batch: SparseBatch) -> list[list[int]]:
        """The best labels, as one list for each sequence."""
        tags = self.viterbi(batch).tags.cpu()
        return [row.tolist() for row in batch.split(tags)]

    def _chain(self, batch: SparseBatch) -> Chain:
        return Chain(self.emissions(batch), self.transitions, offsets=batch.sequence_offsets)


def checked_labels(batch: SparseBatch, labels: Tensor) -> Tensor:
    """The labels as int64 [N]. Their values are not read."""
    if not isinstance(labels, Tensor):
        raise TypeError(
            f"labels must be a tensor, got {type(labels).__name__}; "
            "batch.pack_labels makes one from lists"
        )
    if labels.shape != (batch.num_tokens,) or labels.is_floating_point():
        raise ValueError(
            f"labels must hold an integer for each of the {batch.num_tokens} tokens, "
            f"got {labels.dtype} of shape {tuple(labels.shape)}"
        )
    return labels.long()


def _check_size(attributes: int, labels: int) -> None:
    if not 1 <= attributes <= MAX_ATTRIBUTES:
        raise ValueError(f"num_attributes must be from 1 to {MAX_ATTRIBUTES}, got {attributes}")
    if labels < 1:
        raise ValueError(f"num_labels must be at least 1, got {labels}")
    what = f"a model of {attributes:,} attributes x {labels:,} labels"
    needed = (attributes + labels) * labels * torch.get_default_dtype().itemsize
    if labels > MAX_LABELS:
        raise ValueError(
            f"{what} is over the limit of {MAX_LABELS:,} labels, and would need about "
            f"{format_bytes(needed)}; {_MEND}"
        )
    device = torch.empty(0).device
    if device.type in ("cpu", "cuda"):
        require_memory(needed, device, what, _MEND)
