"""Models that turn features into scores for the chain."""

from crf_torch.models.sparse_crf import SparseCRF as SparseCRF
