import pytest
import torch

pytest.register_assert_rewrite(f"{__package__}.contract")


def pytest_configure(config):
    config.addinivalue_line("markers", "not_on(*backends): the test means nothing on these")


def pytest_collection_modifyitems(items):
    def applies(item):
        marks = item.iter_markers("not_on")
        return not any(item.callspec.params["backend"] in mark.args for mark in marks)

    items[:] = filter(applies, items)


@pytest.fixture(autouse=True)
def one_thread():
    """Thread pools slow these small tensors down, so tests that want one ask for `threads`."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def threads(request, one_thread):
    torch.set_num_threads(request.param)
