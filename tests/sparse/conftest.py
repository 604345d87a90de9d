import pytest
import torch

from crf_torch import _native


@pytest.fixture
def operators(device):
    found = _native.operators("sparse", device)
    if found is None:
        pytest.skip("tests the native operators")
    return found


@pytest.fixture
def threads():
    """Sets the thread count for the rest of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
