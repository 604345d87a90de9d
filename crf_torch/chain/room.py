"""Refuses a result that would not fit in memory, at no cost to the calls that are small."""

from __future__ import annotations

import torch

_SURELY_FITS = 2**28  # bytes; asking how much memory is free takes longer than a small call


def require_room(needed: int, device: torch.device, what: str, mend: str) -> None:
    if needed > _SURELY_FITS:
        from crf_torch.memory import require_memory  # psutil is slow to import

        require_memory(needed, device, what, mend)
