"""Many strings in two tensors: the form in which they reach native code and model files."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch

from crf_torch.data.corpus import offsets_of

# Python strings may hold lone surrogates; they must survive the round trip.
_CODEC = ("utf-8", "surrogatepass")

Kind = TypeVar("Kind", bound="Strings")


def byte_tensor(text: str) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(text, *_CODEC), dtype=np.uint8))


@dataclass(frozen=True, eq=False)
class Strings:
    """String i is the UTF-8 in `data[offsets[i] : offsets[i + 1]]`."""

    data: torch.Tensor  # uint8 [bytes]
    offsets: torch.Tensor  # int64 [strings + 1]

    @classmethod
    def pack(cls: type[Kind], strings: Sequence[str]) -> Kind:
        joined = "".join(strings)
        sized = strings if joined.isascii() else [string.encode(*_CODEC) for string in strings]
        return cls(byte_tensor(joined), torch.from_numpy(offsets_of(sized)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def tolist(self) -> list[str]:
        data = self.data.numpy().tobytes()
        return [data[begin:end].decode(*_CODEC) for begin, end in pairwise(self.offsets.tolist())]
