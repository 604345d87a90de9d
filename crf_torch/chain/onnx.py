"""The decoder as ONNX export records it."""

from __future__ import annotations

import torch

from crf_torch.chain import reference
from crf_torch.chain.inputs import Chain, Paths


def is_exporting() -> bool:
    return torch._C._is_tracing() and torch.onnx.is_in_onnx_export()


def viterbi(chain: Chain) -> Paths:
    return reference.viterbi(chain)
