"""Linear chains: the reference, the native operators' autograd Functions and the CRF layer."""
