"""The real kernels pass under the sanitizers."""

import re
import subprocess

import pytest

from crf_torch._native import recipes
from tests.emulator.recipe import emulated_library
from tests.sanitizers.instrument import run_sanitized

pytestmark = pytest.mark.sanitizers

# These start other programs or compile graphs: slow here, and they reach no other native code.
NOT_ABOUT_KERNELS = "not scripts and not compile"


def run_tests(libraries, *arguments):
    options = ["-q", "-x", "--capture=sys", "-p", "no:cacheprovider", "-k", NOT_ABOUT_KERNELS]
    result = run_sanitized("asan", libraries, "pytest", *options, *arguments)
    assert result.returncode == 0, result.stdout


def test_chain_and_sparse_tests_pass_on_the_cpu_under_asan():
    libraries = [recipes.cpu_library("chain"), recipes.cpu_library("sparse")]
    run_tests(libraries, "tests/chain", "tests/sparse", f"--backends={libraries[0].backend}")


def test_text_tests_pass_under_asan():
    run_tests([recipes.cpu_library("text")], "tests/text")


def test_chain_and_sparse_tests_pass_on_the_emulator_under_asan():
    libraries = map(emulated_library, recipes.CUDA_SUBJECTS)
    run_tests(libraries, "tests/chain", "tests/sparse", "--backends=emulated")


@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
def test_the_workload_passes_on_the_emulator_and_launches_every_kernel(sanitizer, tmp_path):
    libraries = [emulated_library(subject) for subject in recipes.CUDA_SUBJECTS]
    log = tmp_path / "launches"
    # Two processes, because each barrier costs TSan in proportion to all the fibers there are.
    for cases in (["chain-*"], ["sparse-*", "training-*"]):
        arguments = ["tests.sanitizers.workload", "emulated", *cases]
        result = run_sanitized(sanitizer, libraries, *arguments, EMULATOR_LAUNCH_LOG=str(log))
        assert result.returncode == 0, result.stdout

    source = "".join(path.read_text() for library in libraries for path in library.files())
    defined = set(re.findall(r"^CRF_KERNEL\(.*\)\s+void (\w+)", source, re.MULTILINE))
    assert defined
    assert defined - launched_kernels(log) == set()


def launched_kernels(log):
    names = set()
    launches = [line.split(" ", 1) for line in set(log.read_text().splitlines())]
    for library in {library for _, library in launches}:
        offsets = [offset for offset, home in launches if home == library]
        command = ["addr2line", "--functions", "--demangle", "-e", library, *offsets]
        names.update(re.findall(r"::(\w+)[<(]", subprocess.check_output(command, text=True)))
    return names
