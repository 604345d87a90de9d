import pytest

from crf_torch import _native


@pytest.fixture(params=["torch", "native"])
def either_backend(request):
    """The text operators have one CPU build, so there are only two paths to try."""
    with _native.use_backend(request.param):
        yield request.param
