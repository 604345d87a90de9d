"""A scikit-learn estimator that replaces sklearn_crfsuite.CRF."""

from crf_torch.sklearn import metrics, scorers, utils
from crf_torch.sklearn.estimator import CRF

__all__ = ["CRF", "metrics", "scorers", "utils"]
