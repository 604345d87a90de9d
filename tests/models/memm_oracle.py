"""Small MEMMs, and their answers from a product of softmaxes for every path."""

from itertools import product

import numpy as np
import torch

from crf_torch import MEMM, SparseBatch

ATTRIBUTES, LABELS = 4, 3
SEQUENCES = [
    [{0: 1.0, 2: 0.5}, {1: 2.0}, {}, {2: 1.0, 3: 1.0}],
    [],
    [{3: 1.0}],
    [{1: 1.0}, {0: 0.25, 1: 1.0, 3: 1.5}, {2: 1.0}],
]
GOLD = [(0, 2, 1, 1), (), (2,), (1, 0, 2)]

KINDS = {
    "edges": {},
    "table": {"edges": False},
    "some edges": {"edges": [1, 3]},
    "observed": {"observed": True},
    "observed states": {"observed": True, "edges": False},
    "no transitions": {"transitions": False},
    "no pairs": {"transitions": False, "edges": False},
    "sparse": {"sparse": True},
}


def packed(sequences=SEQUENCES, labels=GOLD, device="cpu"):
    batch = SparseBatch.from_lists(sequences, dtype=torch.float64).to(device)
    return batch, batch.pack_labels(labels)


def zero_model(kind, data=None, device="cpu"):
    options = KINDS[kind].copy()
    if "observed" in options:
        options["observed"] = data or packed()
    return MEMM(ATTRIBUTES, LABELS, **options).to(device, torch.float64)


@torch.no_grad()
def random_model(kind, device="cpu"):
    model, generator = zero_model(kind), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(generator=generator)
    return model.to(device)


def tables(model):
    """Weights [attribute, 1 + previous label or 0 for a state, label], and transitions."""
    state = {name: entry.cpu() for name, entry in model.state_dict().items()}
    weights = torch.zeros(ATTRIBUTES, (1 + LABELS) * LABELS, dtype=torch.float64)
    transitions = state["transitions"]
    if "weight_offsets" in state:
        rows = torch.repeat_interleave(state["weight_offsets"].diff())
        weights[rows, state["weight_columns"].long()] = state["weight"]
        transitions = transitions.where(state["transition_pattern"], 0)
    else:
        weights[:, :LABELS] = state["weight"]
    return weights.view(ATTRIBUTES, 1 + LABELS, LABELS).numpy(), transitions.numpy()


def paths(model, sequence):
    """Each path's probability."""
    weights, transitions = tables(model)

    def softmax(token, previous):
        scores = np.zeros(LABELS) if previous is None else transitions[previous].copy()
        for attribute, value in token.items():
            scores += value * weights[attribute, 0]
            if previous is not None:
                scores += value * weights[attribute, 1 + previous]
        return np.exp(scores) / np.exp(scores).sum()

    found = dict.fromkeys(product(range(LABELS), repeat=len(sequence)), 1.0)
    for path in found:
        for token, previous, label in zip(sequence, (None, *path), path, strict=False):
            found[path] *= softmax(token, previous)[label]
    return found
