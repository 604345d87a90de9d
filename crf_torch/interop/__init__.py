"""Readers of other tools' models."""

from crf_torch.interop.reading import read_crfsuite_model as read_crfsuite_model
from crf_torch.interop.reading import read_foreign_model as read_foreign_model
