import pytest
import torch
from click.testing import CliRunner

from crf_torch import Tagger
from crf_torch.cli import main
from crf_torch.data.sample import generate_sentences
from tests.tagger.files import write_columns


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with train.txt, test.txt and a model."""
    monkeypatch.chdir(tmp_path)
    write_columns(tmp_path / "train.txt", generate_sentences(100, seed=1))
    write_columns(tmp_path / "test.txt", generate_sentences(30, seed=2))
    Tagger().fit("train.txt").save("model")
    return tmp_path


@pytest.fixture
def run(folder):
    def invoke(line, input=None):
        return CliRunner().invoke(main, line, input, catch_exceptions=False, prog_name="crf-torch")

    threads = torch.get_num_threads()
    yield invoke
    torch.set_num_threads(threads)
