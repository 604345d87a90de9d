"""Distributions over labellings, for code written against `torch.distributions`."""

from crf_torch.chain.distribution import LinearChain

__all__ = ["LinearChain"]
