import pytest

from crf_torch.chain.padded import Padded


@pytest.fixture
def without_reference(backend, monkeypatch):
    """Every loop of the chain's reference over time fails, unless it is the backend."""

    def fail(*_):
        raise AssertionError("the reference ran")

    if backend != "torch":
        monkeypatch.setattr(Padded, "advance", fail)
