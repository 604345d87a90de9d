"""Trains a SparseCRF on a whole corpus, in native calls of many steps. All of it is private."""

from crf_torch.training.epochs import objective, train_epochs, training_bytes  # noqa: F401
from crf_torch.training.settings import Settings  # noqa: F401
