"""What an HMM takes and refuses, and how it is saved."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from crf_torch import HMM
from tests.models.hmm_oracle import RULES, random_model

ROWS = [[0, 3, 1], [2, 2, 0]]

LAYOUTS = {
    "array": lambda device: np.array(ROWS, np.uint8),
    "tensor": lambda device: torch.tensor(ROWS, device=device),
    "tensors": lambda device: list(torch.tensor(ROWS, dtype=torch.int32, device=device)),
    "columns": lambda device: np.array(ROWS)[:, :, None],
    "mixed": lambda device: (np.array(ROWS[0], np.uint64)[:, None], tuple(ROWS[1])),
    "iterator": lambda device: iter(ROWS),
}


def test_every_layout_of_symbols_means_the_same(device):
    hmm = random_model(0).build(device)
    for name, layout in LAYOUTS.items():
        assert torch.equal(hmm(layout(device)), hmm(ROWS)), name


def test_none_is_an_unknown_label_or_a_missing_symbol_or_an_unlabelled_sequence():
    hmm = random_model(0).build()
    expected = hmm([[0, -1, 1], [2, 2]], [[1, 0, -1], [-1, -1]])
    assert torch.equal(hmm([[0, None, 1], [2, 2]], [[1, 0, None], None]), expected)


BAD_FITS = {
    "a list of sequences of symbols, got str": ("abc",),
    "a list of sequences of symbols, got int": (1,),
    "put a single sequence in a list": ([0, 1],),
    "sequence 1 is None": ([[0], None],),
    "sequence 1: symbols must be integers, got 0.5": ([[0], [0.5]],),
    "must be integers, got 'the'": ([["the", "cat"]],),
    r"shape \[tokens\], got \[1, 2\]": ([[[0, 1]]],),
    "differ in their number of symbols": ([[[0], [0, 1]]],),
    "sequence 2, token 1: the symbol 4 is outside 0 to 3": ([[0], [], [1, 4]],),
    "the symbol -2 is outside": ([[-2]],),
    "no tokens": ([[], []],),
    "labels for 1 sequences, not 2": (ROWS, [[0, 0, 0]]),
    "sequence 1 has 3 tokens but 2 labels": (ROWS, [[0, 0, 0], [0, 0]]),
    "sequence 0, token 1: the label 3 is outside 0 to 2": ([[0, 0]], [[0, 3]]),
    "the label -100 is outside": ([[0]], [[-100]]),
    "labels must be integers, got 'O'": ([[0]], [["O"]]),
    "sequence 1 .* constraints allow no states": ([[0], [0, 0, 0]], [[0], [0, 2, 0]]),
    "sequence 0 .* constraints allow no states": ([[0, 0]], [[None, 2]]),
}

HALVES = [[0.5, 0.5]] * 2

MISTAKES = {
    **{message: lambda hmm, data=data: hmm.fit(*data) for message, data in BAD_FITS.items()},
    "smoothing must be a finite number": lambda hmm: hmm.fit(ROWS, smoothing=-1),
    "tolerance must be a finite number": lambda hmm: hmm.fit(ROWS, tolerance=float("nan")),
    "iterations must be at least 1": lambda hmm: hmm.fit(ROWS, iterations=0),
    "method must be viterbi or posterior": lambda hmm: hmm.decode(ROWS, method="map"),
    "length must be an integer": lambda hmm: hmm.sample(1, 2.0),
    "generator must be a torch.Generator, got int": lambda hmm: hmm.sample(1, 2, generator=0),
    "generator must be a torch.Generator": lambda _: HMM(2, 2, generator=0),
    "float32 or float64, got torch.float16": lambda _: HMM(2, 2).half().fit([[0]]),
    "float32 or float64, got torch.bfloat16": lambda _: HMM(2, 2).bfloat16().sample(1, 1),
    "num_states must be from 1 to 8,192": lambda _: HMM(0, 2),
    "num_symbols must be at least 1": lambda _: HMM(2, [2, 0]),
    "num_symbols must add up": lambda _: HMM(2, []),
    "8,192 states and 1,000,000,000 symbols": lambda _: HMM(8192, 10**9),
    "2 labels for 3 states": lambda _: HMM(3, 2, state_labels=[0, 1]),
    "no state has the label 1": lambda _: HMM(3, 2, state_labels=[0, 2, 2]),
    "constraints are for 3 tags, not 2": lambda _: HMM(2, 2, constraints=RULES),
    "the symbol 2 of attribute 1": lambda _: HMM(2, [3, 2]).fit([[[2, 2]]]),
    r"shape \[tokens, 2\], got \[2\]": lambda _: HMM(2, [3, 2]).fit([[0, 1]]),
    "needs start, transitions and emissions": lambda _: HMM.from_probabilities([1], [[1]]),
    "start sums to 2": lambda _: HMM.from_probabilities([1, 1], HALVES, HALVES),
    "row 1 of emissions sums": lambda _: HMM.from_probabilities([1, 0], HALVES, [[1], [0]]),
    "probabilities, got -1": lambda _: HMM.from_probabilities([2, -1], HALVES, HALVES),
    r"transitions must have shape \[1, 1\]": lambda _: HMM.from_probabilities([1], HALVES, [[1]]),
    "the constraints bar isn't 0": lambda _: random_model(0)._replace(rules=RULES).build(),
    "no state_dict of an HMM": lambda _: HMM.from_state_dict({}),
}


def contents(hmm):
    return {name: entry.tolist() for name, entry in hmm.state_dict().items()}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained_and_changes_nothing(message):
    hmm = random_model(0, rules=RULES).build().fit(ROWS, iterations=1)
    before = contents(hmm), hmm.history.copy()
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        MISTAKES[message](hmm)
    assert (contents(hmm), hmm.history) == before


SHAPE = {"num_symbols": [3, 2], "state_labels": [0, 1, 1], "constraints": RULES}


def through_a_file(hmm):
    torch.save(hmm.state_dict(), file := io.BytesIO())
    return HMM.from_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def into_a_parent(hmm):
    parent = torch.nn.Sequential(HMM(3, **SHAPE).to(hmm.start))
    parent.load_state_dict(torch.nn.Sequential(hmm).state_dict())
    return parent[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_copies_are_equal_and_independent(dtype, device):
    hmm = HMM(3, **SHAPE).to(device, dtype).fit([[[0, 1], [2, 0], [1, 1]]], iterations=2)
    sequences, before = [[[0, 0], [5, 1], [1, 1]]], contents(hmm)
    for make in (
        through_a_file,
        into_a_parent,
        copy.deepcopy,
        lambda hmm: pickle.loads(pickle.dumps(hmm)),
        lambda hmm: HMM.from_state_dict(hmm.state_dict()),
    ):
        other = make(hmm)
        assert repr(other) == repr(hmm) and other.start.dtype == dtype
        assert torch.equal(other.marginals(sequences), hmm.marginals(sequences))
        other.fit([[[0, 0]]], [[0]])
        assert contents(hmm) == before


@pytest.mark.parametrize(
    "change", [{"num_symbols": [2, 3]}, {"state_labels": [0, 1, 2]}, {"constraints": None}], ids=str
)
def test_a_state_of_another_structure_is_refused(change):
    first, second = HMM(3, **SHAPE), HMM(3, **SHAPE | change)
    for hmm, other in ((first, second), (second, first)):
        before = contents(hmm)
        with pytest.raises(RuntimeError, match="differs from the saved model's"):
            hmm.load_state_dict(other.state_dict())
        assert contents(hmm) == before
