import pytest
import torch
from click.testing import CliRunner

from crf_torch.cli import main
from crf_torch.cli.convert import convert
from crf_torch.cli.program import Program


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the program in an empty folder."""
    monkeypatch.chdir(tmp_path)
    program = Program("crf-torch", {**main.commands, "convert": convert})

    def invoke(line, input=None):
        return CliRunner().invoke(program, line, input, catch_exceptions=False)

    threads = torch.get_num_threads()
    yield invoke
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def crfpp_dir(data_dir):
    """A model that CRF++ trained, with its template, data and output."""
    folder = data_dir.parent / "compat" / "crfpp"
    if not folder.is_dir():
        pytest.skip("needs compat/crfpp beside the public data sets")
    return folder
