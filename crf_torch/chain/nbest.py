"""The k best paths, on whichever backend serves the inputs' device."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from crf_torch.chain import nbest_reference
from crf_torch.chain.inputs import Chain, Paths, checked
from crf_torch.chain.portable import SEQUENCES, TOKENS, empty_tags, empty_values, portable

MAX_PATHS = 65536
_SURELY_FITS = 2**28  # bytes; asking how much memory is free takes longer than a small search


def topk(chain: Chain, k: int) -> Paths:
    """Tags [k, *token shape] and scores [k, B], best first.

    Among equal scores the lowest last tag comes first, then the lowest before it, and so on. Past
    a sequence's last possible path, scores are -inf and tags are -100.
    """
    scores, tags = _topk(checked(chain), _checked_count(k))
    return Paths(tags, scores)


@portable(
    "topk(int k) -> (Tensor, Tensor)",
    lambda chain, k: (empty_values(chain, k), empty_tags(chain, k)),
    [SEQUENCES.after(1), TOKENS.after(1)],
)
def _topk(chain: Chain, k: int) -> tuple[Tensor, Tensor]:
    """Scores, then tags: opcheck cannot differentiate results that begin with integers."""
    _require_memory(nbest_reference.bytes_needed(chain, k), chain.emissions.device, k)
    tags, scores = nbest_reference.topk(chain, k)
    return scores, tags


def _checked_count(k: int) -> int:
    if isinstance(k, bool) or not (isinstance(k, int) or hasattr(k, "__index__")):
        raise TypeError(f"k must be an integer, got {type(k).__name__}")
    k = operator.index(k)
    if not 1 <= k <= MAX_PATHS:
        raise ValueError(f"k must be from 1 to {MAX_PATHS}, got {k}")
    return k


def _require_memory(needed: int, device: torch.device, k: int) -> None:
    if needed > _SURELY_FITS:
        from crf_torch.memory import require_memory  # psutil is slow to import

        require_memory(needed, device, f"the {k:,} best paths", "lower k or the batch size")
