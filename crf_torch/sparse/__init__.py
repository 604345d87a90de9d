"""Sparse feature embeddings: attribute rows to token scores, and their gradients back."""
