"""Optimizers whose steps on row-sparse gradients touch only those rows."""

from crf_torch.optim.sgd import SGD

__all__ = ["SGD"]
