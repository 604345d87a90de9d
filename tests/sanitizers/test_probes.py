"""What the sanitizers see through the emulator, on kernels a few lines long."""

import pytest

from tests.emulator.recipe import probes_library
from tests.sanitizers.instrument import REPORTED, run_python, sanitized

pytestmark = pytest.mark.sanitizers

RUN_PROBES = """
import sys, torch
from crf_torch import _native
from tests.emulator.recipe import probes_library
from tests.sanitizers.instrument import sanitized
run = _native.load(sanitized(probes_library(), sys.argv[1])).run
for name in sys.argv[3:]:
    run(name, torch.ones(5 * 1024), 1024, int(sys.argv[2]))
"""


def run_probes(sanitizer, *names, shared_bytes=4096):
    library = sanitized(probes_library(), sanitizer)
    return run_python(sanitizer, [library], "-c", RUN_PROBES, sanitizer, str(shared_bytes), *names)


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
