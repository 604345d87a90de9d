"""Many strings in two tensors: the form in which they reach native code and model files."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

# Python strings may hold lone surrogates; they must survive the round trip.
_CODEC = ("utf-8", "surrogatepass")

Kind = TypeVar("Kind", bound="Strings")


def offsets_of(groups: Sequence[Sized]) -> NDArray[np.int64]:
    """Where each group starts when they are laid end to end, and where the last one stops."""
    return np.fromiter(accumulate(map(len, groups), initial=0), np.int64, len(groups) + 1)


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

    def keep(self: Kind, kept: torch.Tensor) -> Kind:
        """The strings for which `kept` (bool [strings]) is true."""
        sizes, chosen = np.diff(self.offsets.numpy()), kept.numpy()
        data = self.data.numpy()[np.repeat(chosen, sizes)]
        offsets = np.append(0, np.cumsum(sizes[chosen]))
        return type(self)(torch.from_numpy(data), torch.from_numpy(offsets))

    def at(self, number: int) -> str:
        """One string of millions, without unpacking the others."""
        offsets = self.offsets[number : number + 2]
        return Strings(self.data[offsets[0] : offsets[1]], offsets - offsets[0]).tolist()[0]

    def tolist(self) -> list[str]:
        data = self.data.numpy().tobytes()
        return [data[begin:end].decode(*_CODEC) for begin, end in pairwise(self.offsets.tolist())]
