"""Optimizers with penalties. On row-sparse models, SGD and SMD touch only a step's rows."""

from crf_torch.optim.lbfgs import LBFGS
from crf_torch.optim.sgd import SGD
from crf_torch.optim.smd import SMD

__all__ = ["LBFGS", "SGD", "SMD"]
