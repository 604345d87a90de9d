"""Exact samples of label paths: forward filtering, backward sampling."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from crf_torch.chain import posterior, posterior_reference
from crf_torch.chain.inputs import Chain, checked
from crf_torch.chain.portable import TOKENS, empty_tags, portable


def sample(chain: Chain, n: int, generator: torch.Generator | None = None) -> Tensor:
    """[n, *token shape]: -100 where masked, and throughout a sequence that has no path."""
    chain = checked(chain)
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, got {type(n).__name__}")
    if not isinstance(n, int | torch.SymInt):
        n = operator.index(n)
    if n < 0:
        raise ValueError(f"n must not be negative, got {n}")
    device = chain.emissions.device
    dtype = torch.float32 if device.type == "mps" else torch.float64
    shape = (n, *chain.emissions.shape[:-1])
    if generator is None:  # the overload that takes a generator takes no symbolic sizes
        return paths_at(chain, torch.rand(shape, dtype=dtype, device=device))
    return paths_at(chain, torch.rand(shape, generator=generator, dtype=dtype, device=device))


@portable(
    "sample(Tensor uniforms) -> Tensor",
    lambda chain, uniforms: empty_tags(chain, uniforms.shape[0]),
    [TOKENS.after(1)],
    [TOKENS.after(1)],
)
def paths_at(chain: Chain, uniforms: Tensor) -> Tensor:
    """The paths that these numbers in [0, 1) choose, one number for each token of each sample."""
    scores = [None if each is None else each.detach() for each in chain.scores]
    chain = Chain._make((*scores, *chain[4:]))
    return posterior.evaluate("sample", posterior_reference.sample, chain, uniforms)
