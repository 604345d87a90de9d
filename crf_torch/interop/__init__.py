"""Readers of other tools' models."""

from crf_torch.interop.reading import read_crfsuite_model, read_foreign_model

__all__ = ["read_crfsuite_model", "read_foreign_model"]
