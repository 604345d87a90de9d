"""The sanitizers catch faults planted in the real kernels."""

import pytest

from crf_torch._native import recipes
from crf_torch._native.library import CSRC
from tests.emulator.recipe import emulated_library
from tests.sanitizers.faults import FAULTS
from tests.sanitizers.instrument import REPORTED, run_sanitized

pytestmark = pytest.mark.sanitizers


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_reported_only_when_it_is_on(name):
    fault = FAULTS[name]
    assert fault.right in (CSRC / fault.file).read_text(), f"{fault.file} has changed: move {name}"
    recipe = emulated_library if fault.is_cuda else recipes.cpu_library
    libraries = [recipe(fault.subject)]
    arguments = ["tests.sanitizers.workload", "emulated" if fault.is_cuda else "native", fault.case]
    off, on = (
        run_sanitized(fault.sanitizer, libraries, *arguments, PLANTED_FAULT=switch)
        for switch in ("none", name)
    )
    assert off.returncode == 0, off.stdout
    assert on.returncode == REPORTED, on.stdout
    assert {"tsan": "data race", "asan": "READ of size 4"}[fault.sanitizer] in on.stdout
