"""The sanitizers catch faults planted in a copy of the real kernels.

One copy holds them all, each behind a switch that PLANTED_FAULT sets, so that it compiles once.
"""

import shutil
from typing import NamedTuple

import pytest

from crf_torch._native import recipes
from crf_torch._native.library import CSRC
from tests.emulator.recipe import emulated_library
from tests.sanitizers.instrument import REPORTED, run_sanitized

pytestmark = pytest.mark.sanitizers

SWITCH = """
#include <cstdlib>
#include <cstring>
inline bool planted(const char* name) { return !std::strcmp(std::getenv("PLANTED_FAULT"), name); }
"""


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str  # FAULT is true when the fault is on
    sanitizer: str
    subject: str
    case: str

    @property
    def is_cuda(self):
        return "/cuda/" in self.file


FAULTS = {
    "dropped-block-barrier": Fault(
        "core/cuda/reduce.h",
        "sync_block();",
        "if (!FAULT) sync_block();",
        "tsan",
        "chain",
        "chain-33",
    ),
    "dropped-warp-barrier": Fault(
        "chain/cuda/product.h",
        "sync_warp();",
        "if (!FAULT) sync_warp();",
        "tsan",
        "chain",
        "chain-31",
    ),
    "dropped-barrier-between-rows": Fault(
        "sparse/cuda/pattern_sum.h",
        "sync_warp();",
        "if (!FAULT) sync_warp();",
        "tsan",
        "sparse",
        "sparse-emissions",
    ),
    "read-past-the-attributes": Fault(
        "sparse/cuda/bag_sum.h",
        "bags.attributes[entry]",
        "bags.attributes[entry + FAULT]",
        "asan",
        "sparse",
        "sparse-emissions",
    ),
    "read-past-the-attributes-on-the-cpu": Fault(
        "sparse/cpu/rows.h",
        "bags.attributes[entry]",
        "bags.attributes[entry + FAULT]",
        "asan",
        "sparse",
        "sparse-emissions",
    ),
}


@pytest.fixture(scope="module")
def faulty_csrc(tmp_path_factory):
    csrc = shutil.copytree(CSRC, tmp_path_factory.mktemp("planted") / "csrc")
    (csrc / "planted.h").write_text(f"#pragma once\n{SWITCH}")
    for name, fault in FAULTS.items():
        source = (csrc / fault.file).read_text()
        assert fault.right in source, f"{fault.file} has changed: move the fault {name}"
        source = source.replace(fault.right, fault.wrong.replace("FAULT", f'planted("{name}")'))
        (csrc / fault.file).write_text(f'#include "planted.h"\n{source}')
    return csrc


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_reported_only_when_it_is_on(faulty_csrc, name):
    fault = FAULTS[name]
    recipe = emulated_library if fault.is_cuda else recipes.cpu_library
    libraries = [recipe(fault.subject)]
    arguments = ["tests.sanitizers.workload", "emulated" if fault.is_cuda else "native", fault.case]
    off, on = (
        run_sanitized(
            fault.sanitizer, libraries, *arguments, csrc=faulty_csrc, PLANTED_FAULT=switch
        )
        for switch in ("none", name)
    )
    assert off.returncode == 0, off.stdout
    assert on.returncode == REPORTED, on.stdout
    assert {"tsan": "data race", "asan": "READ of size 4"}[fault.sanitizer] in on.stdout
