"""The joint marginals of neighbouring labels."""

from __future__ import annotations

import torch
from torch import Tensor

from crf_torch.chain import posterior, posterior_reference
from crf_torch.chain.inputs import Chain, checked
from crf_torch.chain.portable import TOKENS, portable


def pair_marginals(chain: Chain) -> Tensor:
    """[B, T - 1, from, to]; [T - 1, B, from, to] if time-major; [N, from, to] if packed.

    Entry t - 1 is the joint of live position t and the live position before it. The rest is 0.
    """
    return _pair_marginals(checked(chain))


def _empty_pairs(chain: Chain) -> Tensor:
    *steps, labels = chain.emissions.shape
    if chain.offsets is None:
        time = int(not chain.time_major)
        steps[time] = torch.sym_max(steps[time] - 1, 0)
    return chain.transitions.new_empty((*steps, labels, labels))


@portable("pair_marginals() -> Tensor", _empty_pairs, [TOKENS])
def _pair_marginals(chain: Chain) -> Tensor:
    return posterior.evaluate("pairs", posterior_reference.pair_marginals, chain)
