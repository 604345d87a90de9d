import pytest

from crf_torch import Tagger
from crf_torch.data.sample import generate_sentences


@pytest.fixture(scope="module")
def training():
    return generate_sentences(150, seed=1)


@pytest.fixture(scope="module")
def testing():
    return generate_sentences(60, seed=2)


@pytest.fixture(scope="module")
def tagger(training):
    return Tagger().fit(training)
