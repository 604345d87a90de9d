"""Any layout of a chain as one padded, batch-first batch, for the reference's loops over time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from crf_torch.chain.inputs import Chain, check_offsets


class Padded:
    """Holds no NaN and no +inf: what is masked or invalid is 0, and `invalid` marks the rows.

    There is at least one position, so the loops need no case for an empty batch.
    """

    def __init__(self, chain: Chain, tags: Tensor | None = None) -> None:
        self._chain = chain
        self.dtype = chain.transitions.dtype
        emissions = chain.emissions
        working = torch.float32 if emissions.device.type == "mps" else torch.float64
        if chain.offsets is not None:
            self._occupied = _occupied(chain.offsets, len(emissions))

        every = emissions.new_ones(emissions.shape[:-1], dtype=torch.bool)
        self.live = self.pad(every if chain.mask is None else chain.mask)  # [B, T]
        self.length = int(self.live.shape[1])
        # A trace unrolls the loops over time; this makes it refuse any other length.
        self.live = self.live.reshape(self.live.shape[0], self.length)
        rank = self.live.cumsum(1)
        self.follows = self.live & (rank > 1)  # live, and not the first to be

        self._emissions = self.pad(emissions).to(working)
        states = self._emissions  # [B, T, K], with start and end added where they apply
        for scores, place in ((chain.start, 1), (chain.end, rank[:, -1:])):
            if scores is not None:
                states = states + torch.where((rank == place)[:, :, None], scores.to(working), 0)
        usable = states < math.inf
        self.invalid = (self.live & ~usable.all(2)).any(1)  # [B]
        self.states = torch.where(self.live[:, :, None] & usable, _with_constant_bars(states), 0)

        transitions = chain.transitions.to(working)
        if transitions.ndim == 3:  # packed: matrix t enters token t
            transitions = self.pad(transitions)[:, 1:]
        usable = transitions < math.inf
        self.invalid = self.invalid | (self.follows[:, 1:] & ~usable.all(-1).all(-1)).any(1)
        self.transitions = torch.where(usable, _with_constant_bars(transitions), 0)
        self.states = self.states + transitions[..., :0].sum()  # a gradient even at length 1

        if tags is not None:
            tags = self.pad(tags)
            self.tags = tags.clamp(0, emissions.shape[-1] - 1)
            self.invalid = self.invalid | (self.live & (self.tags != tags)).any(1)

    def matrix_into(self, t: int) -> Tensor:
        return self.transitions if self.transitions.ndim == 2 else self.transitions[:, t - 1]

    def advance(self, t: int, previous: Tensor, incoming: Tensor) -> Tensor:
        """One step of a recursion over [B, K]. It stays 0 until the first live position."""
        return torch.where(self.follows[:, t, None], incoming, previous) + self.states[:, t]

    def values(self, values: Tensor) -> Tensor:
        """[B] results. A -inf has no gradient; an invalid row is NaN, as is its emissions' own."""
        values = torch.where((values > -math.inf) & ~self.invalid, values, -math.inf)
        spoiled = torch.where((self.live & self.invalid[:, None])[:, :, None], self._emissions, 0)
        poison = spoiled.sum((1, 2)) * torch.where(self.invalid, math.nan, 0)
        return (values + poison).to(self.dtype)

    def unpad(self, padded: Tensor) -> Tensor:
        """[B, T, ...] in the layout of the chain."""
        chain = self._chain
        if chain.offsets is not None:
            return padded[self._occupied]
        padded = padded[:, : chain.emissions.shape[int(not chain.time_major)]]
        return (padded.transpose(0, 1) if chain.time_major else padded).contiguous()

    def pad(self, per_token: Tensor) -> Tensor:
        """The inverse of `unpad`."""
        if self._chain.offsets is not None:
            padded = per_token.new_zeros(self._occupied.shape + per_token.shape[1:])
            return padded.index_put((self._occupied,), per_token)
        padded = per_token.transpose(0, 1) if self._chain.time_major else per_token
        if padded.shape[1] > 0:
            return padded
        return torch.cat([padded, padded.new_zeros(len(padded), 1, *padded.shape[2:])], 1)


def _with_constant_bars(scores: Tensor) -> Tensor:
    """A score of -inf loses its tangent, which for log p at p = 0 is not finite."""
    return torch.where(scores == -math.inf, -math.inf, scores)


def _occupied(offsets: Tensor, tokens: int) -> Tensor:
    """[B, T]: the places that hold a token."""
    check_offsets(offsets, tokens, "offsets")
    lengths = offsets.diff()
    longest = max([1, *lengths.tolist()])
    return torch.arange(longest, device=offsets.device) < lengths[:, None]
