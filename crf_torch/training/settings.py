"""The trainer's options and their defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch

#                 epochs, batch size
_CPU_DEFAULTS = (15, 32)
_GPU_DEFAULTS = (30, 128)
# A small corpus gets smaller batches than the default, so that an epoch has this many steps.
_FEWEST_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to minimise the summed negative log-likelihood + l2 * ||w||^2.

    The rate falls linearly from `lr` to 0, and applies to the gradient summed over `batch_size`
    sequences. `damping` lowers it for weights that a step hits many times, or with large values.
    Left as None, `device` is the model's, and `epochs` and `batch_size` suit the device.
    """

    epochs: int | None = None
    batch_size: int | None = None
    lr: float = 0.2
    l2: float = 0.15
    damping: bool = True
    seed: int = 0
    device: torch.device | str | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
                raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
        if not (isinstance(self.lr, Real) and 0 < self.lr < math.inf):
            raise ValueError(f"lr must be a finite number above 0, got {self.lr!r}")
        if not (isinstance(self.l2, Real) and 0 <= self.l2 < math.inf):
            raise ValueError(f"l2 must be a finite number of at least 0, got {self.l2!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**64):
            raise ValueError(f"seed must be a whole number from 0 to 2**64 - 1, got {self.seed!r}")

    def epochs_and_batch_size(self, device: torch.device, sequences: int) -> tuple[int, int]:
        epochs, batch_size = _CPU_DEFAULTS if device.type == "cpu" else _GPU_DEFAULTS
        batch_size = self.batch_size or min(batch_size, max(1, sequences // _FEWEST_STEPS))
        return int(self.epochs or epochs), min(int(batch_size), sequences)
