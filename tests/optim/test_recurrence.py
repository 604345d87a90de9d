"""The recurrent layers that SMD swaps in, against PyTorch's own."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from crf_torch import optim
from crf_torch.optim.forward_mode import Substitutes
from tests.optim.probes import LargeTensorUses
from tests.optim.test_smd import seeded
from tests.sparse.corpora import assert_close, random_scores

DEEP = {"num_layers": 2, "bidirectional": True, "dropout": 0.3}


def assert_unchanged(run):
    expected = seeded(run)
    with Substitutes():
        actual = seeded(run)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if theirs is not None:
            assert ours.shape == theirs.shape
            assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, DEEP | {"batch_first": True}),
        (nn.LSTM, DEEP | {"proj_size": 2}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, DEEP),
        (nn.RNN, DEEP | {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_layers_give_pytorchs_outputs_and_states(kind, options):
    layer, padded = seeded(lambda: kind(4, 3, **options).double()), random_scores(5, 5, 4)
    packed = pack_padded_sequence(padded, [2, 5, 1, 4, 2], layer.batch_first, enforce_sorted=False)
    for inputs in (padded[:3], padded[0], packed):
        assert_unchanged(lambda inputs=inputs: layer(inputs, layer(inputs)[1]))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("bias", [False, True])
def test_cells_give_pytorchs_states(kind, bias):
    cell, inputs = seeded(lambda: kind(4, 3, bias).double()), random_scores(2, 5, 4)
    assert_unchanged(lambda: cell(inputs[1], cell(inputs[0])))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_a_step_avoids_the_cells_that_a_gpu_fuses(kind):
    """On the CPU, those cells give themselves away by how they split their gates."""
    layer, inputs = seeded(lambda: kind(2, 2)), torch.ones(2, 2)
    with LargeTensorUses(1) as plain:
        layer.double()(inputs.double())
    with LargeTensorUses(1) as uses:
        optim.SMD(layer.parameters()).step(lambda: layer(inputs.double())[0].sum())
    assert "unsafe_split" in plain.names - uses.names
