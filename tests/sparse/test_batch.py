import math

import numpy as np
import pytest
import torch

from crf_torch import SparseBatch

SEQUENCES = [[[3, 1], []], [], [{2: 0.5, 0: -4}, np.array([7]), (5, 5)]]


def fields(batch):
    tensors = (batch.attributes, batch.values, batch.token_offsets, batch.sequence_offsets)
    return [None if tensor is None else tensor.tolist() for tensor in tensors]


def test_from_lists():
    batch = SparseBatch.from_lists(SEQUENCES)
    assert fields(batch) == [
        [3, 1, 2, 0, 7, 5, 5],
        [1, 1, 0.5, -4, 1, 1, 1],
        [0, 2, 2, 4, 5, 7],
        [0, 2, 2, 5],
    ]
    assert (batch.num_sequences, batch.num_tokens) == (3, 5)
    assert SparseBatch.from_lists([[[1], {2: 1.0}]]).values is None


@pytest.mark.parametrize("chosen", [[2, 0, 2], [1], [], [-1]])
def test_select_is_the_batch_of_those_sequences(chosen):
    whole = SparseBatch.from_lists(SEQUENCES)
    labels = [[0, 1], [], [2, 3, 4]]
    part, tokens = whole.select(chosen)
    expected = fields(SparseBatch.from_lists([SEQUENCES[n] for n in chosen]))
    assert fields(part) == [expected[0], expected[1] or [], *expected[2:]]
    picked = part.split(whole.pack_labels(labels)[tokens])
    assert [row.tolist() for row in picked] == [labels[n] for n in chosen]


@pytest.mark.parametrize(
    ("token", "error", "message"),
    [
        ("word", TypeError, "expected attribute ids"),
        (3, TypeError, "expected attribute ids"),
        (["w=a"], TypeError, "attribute 'w=a' is not an integer"),
        ([1.5], TypeError, "attribute 1.5 is not an integer"),
        ([-1], ValueError, "attribute -1 is outside"),
        ([2**31], ValueError, "attribute 2147483648 is outside"),
        ({4: None}, TypeError, "the value of attribute 4 is None"),
        ({4: math.nan}, ValueError, "the value of attribute 4 is nan"),
        ({4: 1e39}, ValueError, "the value of attribute 4 is 1e.39"),
    ],
)
def test_a_bad_token_is_located(token, error, message):
    with pytest.raises(error, match=f"sequence 1, token 2: {message}"):
        SparseBatch.from_lists([[], [[0], [1], token]])


def test_labels_must_match_the_tokens():
    batch = SparseBatch.from_lists(SEQUENCES)
    with pytest.raises(ValueError, match="labels for 2 sequences, not 3"):
        batch.pack_labels([[0, 0], []])
    with pytest.raises(ValueError, match="sequence 2 has 3 tokens but 2 labels"):
        batch.pack_labels([[0, 0], [], [0, 0]])
    with pytest.raises(TypeError, match="sequence 0, token 1: label 'O'"):
        batch.pack_labels([[0, "O"], [], [0, 0, 0]])


def test_tensors_are_checked():
    ids, offsets = torch.tensor([0], dtype=torch.int32), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="attributes must be a vector of torch.int32"):
        SparseBatch(ids.long(), offsets, offsets)
    with pytest.raises(ValueError, match="must each start with a 0"):
        SparseBatch(ids, offsets[:0], offsets)
    with pytest.raises(ValueError, match="a float for each of the 1 attributes"):
        SparseBatch(ids, offsets, offsets, torch.ones(2))
    with pytest.raises(TypeError, match="from_lists"):
        SparseBatch([0], offsets, offsets)


def test_tensors_serve_as_tokens_and_as_rows_of_labels():
    batch = SparseBatch.from_lists([torch.tensor([[3, 1], [0, 2]])])
    assert batch.attributes.tolist() == [3, 1, 0, 2]
    assert batch.pack_labels([torch.tensor([1, 0])]).tolist() == [1, 0]


@pytest.mark.parametrize("indices", [0, slice(0, 1), [[0]]])
def test_select_wants_a_vector_of_indices(indices):
    with pytest.raises(TypeError, match="list, range or vector"):
        SparseBatch.from_lists(SEQUENCES).select(indices)
