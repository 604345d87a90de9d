"""Trains a SparseCRF on a whole corpus, an epoch to a native call."""

from crf_torch.training.epochs import Epoch, objective, train_epochs, training_bytes
from crf_torch.training.settings import Settings

__all__ = ["Epoch", "Settings", "objective", "train_epochs", "training_bytes"]
