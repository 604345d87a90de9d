"""The CRF layer."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, nn

from crf_torch.chain import inference
from crf_torch.chain.breaks import check_gold
from crf_torch.chain.constraints import Constraints, check_constraints, constrained
from crf_torch.chain.inputs import IGNORED_TAG, Chain, Paths, check_label_count


class CRF(nn.Module):
    """A linear-chain conditional random field, with the calls and checkpoints of pytorch-crf.

    Emissions are ``[length, batch, num_tags]``, or ``[batch, length, num_tags]`` with
    ``batch_first``. Tags and masks are shaped like emissions without the last dimension. A position
    whose mask is 0, or whose tag is -100, is as if deleted.

    Args:
        num_tags: The number of tags, at most 8,192.
        batch_first: Whether the batch is the first dimension.
        constraints: The transitions, first tags and last tags that every method keeps to. They are
            no part of the ``state_dict``.
        validate: Raise on a GPU too if a gold tag is out of range or breaks the constraints, at the
            cost of waiting for the device. Without it, the likelihood is NaN or -inf there.

    Attributes:
        start_transitions: ``[num_tags]``, the score of each tag at the first live position.
        end_transitions: ``[num_tags]``, the same at the last.
        transitions: ``[num_tags, num_tags]``, indexed ``[from, to]``.
    """

    def __init__(
        self,
        num_tags: int,
        batch_first: bool = False,
        *,
        constraints: Constraints | None = None,
        validate: bool = False,
    ) -> None:
        num_tags = operator.index(num_tags)
        check_label_count(num_tags)
        super().__init__()
        self.num_tags = num_tags
        self.batch_first = batch_first
        self.constraints = constraints
        self.validate = validate
        self.start_transitions = nn.Parameter(torch.empty(num_tags))
        self.end_transitions = nn.Parameter(torch.empty(num_tags))
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags))
        self.reset_parameters()

    @property
    def constraints(self) -> Constraints | None:
        return self._constraints

    @constraints.setter
    def constraints(self, constraints: Constraints | None) -> None:
        check_constraints(constraints, self.num_tags)
        self._constraints = constraints

    def reset_parameters(self) -> None:
        """Draws the parameters uniformly from -0.1 to 0.1."""
        for parameter in (self.start_transitions, self.end_transitions, self.transitions):
            nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        constraints = "" if self._constraints is None else f", constraints={self._constraints}"
        return f"num_tags={self.num_tags}{constraints}"

    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum"
    ) -> Tensor:
        """The log-likelihood of the tags.

        ``reduction`` is ``"none"`` (one value a sequence), ``"sum"``, ``"mean"`` (over sequences)
        or ``"token_mean"`` (over live positions).
        """
        return self._likelihood(emissions, tags, mask, reduction, False)

    def loss(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "mean"
    ) -> Tensor:
        """The negative log-likelihood of the tags, with the reductions of `forward`."""
        return self._likelihood(emissions, tags, mask, reduction, True)

    def log_partition(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """``[batch]``: the logarithm of the summed exponentiated scores of all paths."""
        return inference.log_partition(self._chain(emissions, mask))

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Each tag's probability at each position: shaped like emissions, and 0 where masked."""
        return inference.marginals(self._chain(emissions, mask))

    def viterbi(self, emissions: Tensor, mask: Tensor | None = None) -> Paths:
        """The best paths: ``tags``, shaped like the mask with -100 where masked, and ``scores``.

        A score less `log_partition` is the path's log-probability.
        """
        return inference.viterbi(self._chain(emissions, mask))

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Each sequence's best path, as a list of the tags at its live positions."""
        rows = inference.best_tags(self._chain(emissions, mask)).numpy(force=True)
        if not self.batch_first:
            rows = rows.T
        if mask is None or rows.min(initial=0) == 0:
            return rows.tolist()
        live = rows != IGNORED_TAG
        flat, ends = rows[live].tolist(), live.sum(1).cumsum().tolist()
        return [flat[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]

    def _likelihood(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None, reduction: str, negate: bool
    ) -> Tensor:
        chain, validate = self._chain(emissions, mask), self.validate
        value = inference.log_likelihood(chain, tags, reduction, negate=negate, validate=validate)
        return check_gold(value, chain, tags, self._constraints, validate)

    def _chain(self, emissions: Tensor, mask: Tensor | None) -> Chain:
        shape: tuple[int, ...] = getattr(emissions, "shape", ())
        if len(shape) == 3 and shape[2] != self.num_tags:
            raise ValueError(
                f"the last dimension of emissions must be num_tags, {self.num_tags}, got {shape[2]}"
            )
        chain = Chain(
            emissions,
            self.transitions,
            self.start_transitions,
            self.end_transitions,
            mask,
            None,
            not self.batch_first,
        )
        return constrained(chain, self._constraints)
