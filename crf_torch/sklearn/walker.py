"""Feature dicts to a batch, by the native walker where there is one."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crf_torch import _native
from crf_torch.data.batch import SparseBatch
from crf_torch.data.dictionary import Dictionary
from crf_torch.sklearn import features

# A batch's attributes, token_offsets, sequence_offsets and values.
Packed = tuple[Tensor, Tensor, Tensor, Tensor | None]

_NUMBER_TYPES = frozenset({int, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
# The walker reads an object's type from its head, which is longer where Python has no GIL.
_IS_WALKABLE = sys.implementation.name == "cpython" and object.__basicsize__ == 16


def collect(rows: Any, name: str) -> tuple[SparseBatch, Dictionary]:
    """Every attribute of X, numbered in the order of first appearance."""
    sequences = features.each_list(rows, name, "tokens")
    walk = _native_walk(_native.operators("text", "cpu"))
    if walk is None:
        return features.collect(sequences, partial(features.spell, name, 0))
    arrays = walk(sequences, partial(_spell_in_utf8, name, 0), _NUMBER_TYPES, np.ndarray, None)
    names = Dictionary(_tensor(arrays[4], torch.uint8), _tensor(arrays[5], torch.int64))
    return SparseBatch(*_packed(arrays)), names


class Finder:
    """Finds the attributes that a dictionary has. Entries whose value is 0 are left out."""

    def __init__(self, dictionary: Dictionary) -> None:
        self._dictionary = dictionary
        operators = _native.operators("text", "cpu")
        self._walk = _native_walk(operators)
        if self._walk is not None:
            table = dictionary.hash_table(operators)
            # Copies: `share_memory_` would move a tensor's elements from under their address.
            self._arrays = [each.clone() for each in (dictionary.data, dictionary.offsets, table)]
            fields = [*map(Tensor.data_ptr, self._arrays), *map(len, self._arrays)]
            self._known = (ctypes.c_size_t * len(fields))(*fields)

    def find(self, sequences: Iterator[list[Any]], name: str, first: int = 0) -> Packed:
        """`first` is the number of the first sequence, for messages."""
        if self._walk is None:
            spell = partial(features.spell, name, first)
            batch = features.find(sequences, spell, self._dictionary)
            return batch.attributes, batch.token_offsets, batch.sequence_offsets, batch.values
        in_utf8 = partial(_spell_in_utf8, name, first)
        return _packed(self._walk(sequences, in_utf8, _NUMBER_TYPES, np.ndarray, self._known))


@cache
def _native_walk(operators: _native.Operators | None) -> Callable[..., Any] | None:
    """`walk` of csrc/text/features.cpp."""
    address = operators.walker_address() if operators is not None and _IS_WALKABLE else 0
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.py_object] * 4, ctypes.c_void_p)
    return signature(address) if address else None


def _spell_in_utf8(*arguments: Any) -> list[tuple[bytes, float]]:
    entries = features.spell(*arguments)
    return [(name.encode("utf-8", "surrogatepass"), value) for name, value in entries]


def _packed(arrays: tuple[bytearray, ...]) -> Packed:
    return (
        _tensor(arrays[0], torch.int32),
        torch.frombuffer(arrays[1], dtype=torch.int64),
        torch.frombuffer(arrays[2], dtype=torch.int64),
        torch.frombuffer(arrays[3], dtype=torch.float32) if arrays[3] else None,
    )


def _tensor(array: bytearray, dtype: torch.dtype) -> Tensor:
    if not array:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(array, dtype=dtype)
