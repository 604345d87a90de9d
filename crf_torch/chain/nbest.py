"""The k best paths, on whichever backend serves the inputs' device."""

from __future__ import annotations

import operator

import torch

from crf_torch.chain import nbest_reference
from crf_torch.chain.inputs import Chain, Paths, checked

MAX_PATHS = 65536
_SURELY_FITS = 2**28  # bytes; asking how much memory is free takes longer than a small search


def topk(chain: Chain, k: int) -> Paths:
    """Tags [k, *token shape] and scores [k, B], best first.

    Among equal scores the lowest last tag comes first, then the lowest before it, and so on. Past
    a sequence's last possible path, scores are -inf and tags are -100.
    """
    chain, k = checked(chain), _checked_count(k)
    _require_memory(nbest_reference.bytes_needed(chain, k), chain.emissions.device, k)
    return nbest_reference.topk(chain, k)


def _checked_count(k: int) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, got {type(k).__name__}")
    k = operator.index(k)
    if not 1 <= k <= MAX_PATHS:
        raise ValueError(f"k must be from 1 to {MAX_PATHS}, got {k}")
    return k


def _require_memory(needed: int, device: torch.device, k: int) -> None:
    if needed > _SURELY_FITS and device.type != "meta":
        from crf_torch.models.memory import require_memory

        require_memory(needed, device, f"the {k:,} best paths", "lower k or the batch size")
