"""`crf-torch build`, `info` and `info --check`."""

import pytest
import torch
from click.testing import CliRunner

from crf_torch import _native, functional
from crf_torch._native import recipes
from crf_torch.cli import main


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def run(*arguments):
    return CliRunner().invoke(main, arguments)


def test_info_builds_nothing_and_build_builds_everything(toy):
    before = run("info").output
    for_crfs = [subject for subject in recipes.SUBJECTS if subject != "topics"]
    assert f"to be built on first use: {', '.join(for_crfs)}" in before
    assert recipes.instruction_sets()[0] in before
    assert str(toy.cache) in before
    assert not toy.cache.exists()

    built = run("build")
    assert built.exit_code == 0
    listed = [str(path) in built.output for path in toy.cache.glob("*.so")]
    assert listed == [True] * len(for_crfs) and not list(toy.cache.glob("topics*"))
    assert run("build", "--topics").exit_code == 0
    assert len(list(toy.cache.glob("*.so"))) == len(recipes.SUBJECTS)
    assert "native, built" in run("info").output


def test_build_fails_if_it_cannot_keep_its_work(toy, monkeypatch):
    (toy.root / "file").touch()
    monkeypatch.setenv("CRF_TORCH_CACHE", str(toy.root / "file" / "cache"))
    result = run("build")
    assert result.exit_code == 1
    assert "is not writable" in result.output


def test_with_no_compiler_each_command_says_so(toy, monkeypatch):
    monkeypatch.setenv("CXX", "/nowhere/g++")
    info, build, check = run("info"), run("build"), run("info", "--check")
    assert [result.exit_code for result in (info, build, check)] == [0, 1, 1]
    assert "torch: CXX is '/nowhere/g++'" in info.output
    assert "no such C++ compiler" in build.output
    assert check.output.count("FAILED") == 1


def test_the_check_passes():
    result = run("info", "--check")
    assert result.exit_code == 0, result.output
    assert "ok      cpu     sparse training" in result.output


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_the_check_fails_on_wrong_marginals(monkeypatch, error):
    right = functional.marginals

    def wrong(*arguments):
        return right(*arguments) + (error if _native.requested_backend() == "native" else 0)

    monkeypatch.setattr(functional, "marginals", wrong)
    result = run("info", "--check")
    assert result.exit_code == 1
    assert "FAILED  cpu     chain, 9 labels" in result.output
    assert "ok      cpu     templates" in result.output
