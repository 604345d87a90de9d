"""What the sanitizers see through the emulator, on kernels a few lines long."""

import pytest

from tests.emulator.recipe import probes_library
from tests.sanitizers.instrument import REPORTED, run_sanitized

pytestmark = pytest.mark.sanitizers


def run_probes(sanitizer, *names, shared_bytes=4096):
    module = "tests.sanitizers.probe"
    return run_sanitized(sanitizer, [probes_library()], module, str(shared_bytes), *names)


@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
def test_right_kernels_pass(sanitizer):
    names = ["rotate_block", "rotate_warp", "warp_operations", "atomic_sum"]
    result = run_probes(sanitizer, *names * 2)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "name",
    [
        "rotate_block_after_warp_barrier",
        "rotate_warp_after_shuffle",  # its numbers come out right
        "plain_sum",  # a race between blocks
    ],
)
def test_a_race_is_reported(name):
    result = run_probes("tsan", name)
    assert result.returncode == REPORTED, result.stdout
    assert "data race" in result.stdout
    assert "probes.cu" in result.stdout


def test_an_access_past_shared_memory_is_reported():
    result = run_probes("asan", "rotate_block", shared_bytes=4092)
    assert result.returncode == REPORTED, result.stdout
    assert "probes.cu" in result.stdout


def test_an_error_in_python_fails_the_job():
    result = run_probes("asan", "rotate_block", shared_bytes=10**6)
    assert result.returncode == 1, result.stdout
    assert "too much shared memory" in result.stdout
