"""Small hidden Markov models, and their answers from a list of every path, in NumPy."""

from itertools import product
from typing import NamedTuple

import numpy as np

from crf_torch import HMM, Constraints

# State 2 is never first or last, and follows only state 1.
RULES = Constraints(
    [[True, True, False], [True, True, True], [True, False, False]],
    [True, True, False],
    [True, True, False],
)


class Model(NamedTuple):
    start: np.ndarray
    transitions: np.ndarray
    emissions: list  # [S, symbols] for each attribute
    state_labels: list
    rules: Constraints | None = None

    def build(self, device="cpu"):
        options = {"state_labels": self.state_labels, "constraints": self.rules}
        model = HMM.from_probabilities(self.start, self.transitions, *self.emissions, **options)
        return model.to(device)

    def paths(self, sequence, labels=None):
        """Each path's joint probability with the symbols, if it has the known labels."""
        found = {}
        for path in product(range(len(self.start)), repeat=len(sequence)):
            p = 1.0
            for t, state in enumerate(path):
                p *= self.transitions[path[t - 1], state] if t else self.start[state]
                for table, symbol in zip(self.emissions, np.atleast_1d(sequence[t]), strict=True):
                    p *= 1 if symbol == -1 else table[state, symbol]
                p *= labels is None or labels[t] in (None, -1, self.state_labels[state])
            if path and self.rules is not None:
                p *= bool(self.rules.end[path[-1]])
            found[path] = p
        return found

    def step(self, sequences, labels, smoothing):
        """The model after one step of EM, and the penalised log-likelihood before it."""
        tables = [self.start, self.transitions, *self.emissions]
        counts = [np.full(table.shape, float(smoothing)) for table in tables]
        if self.rules is not None:
            counts[0] *= self.rules.start.numpy()
            counts[1] *= self.rules.transitions.numpy()
        pairs = zip(counts, tables, strict=True)
        objective = sum(prior[prior > 0] @ np.log(table[prior > 0]) for prior, table in pairs)
        for sequence, known in zip(sequences, labels or [None] * len(sequences), strict=True):
            paths = self.paths(sequence, known)
            total = sum(paths.values())
            objective += np.log(total)
            for path, p in paths.items():
                for t, state in enumerate(path):
                    (counts[1][path[t - 1]] if t else counts[0])[state] += p / total
                    for table, symbol in zip(counts[2:], np.atleast_1d(sequence[t]), strict=True):
                        table[state, symbol] += p / total * (symbol != -1)
        start, transitions, *emissions = map(normalised, counts)
        return self._replace(start=start, transitions=transitions, emissions=emissions), objective


def normalised(table):
    return table / table.sum(-1, keepdims=True)


def random_model(seed, sizes=(4,), state_labels=(0, 1, 2), rules=None):
    rng, states = np.random.default_rng(seed), len(state_labels)
    start, transitions = rng.random(states), rng.random((states, states))
    if rules is not None:
        start, transitions = start * rules.start.numpy(), transitions * rules.transitions.numpy()
    emissions = [normalised(rng.random((states, size))) for size in sizes]
    return Model(normalised(start), normalised(transitions), emissions, list(state_labels), rules)


def random_data(model, seed, lengths=(4, 0, 1, 5, 2, 0), missing=0.0, known=0.0):
    """Symbols [T, attributes] and labels, from paths that the model allows."""
    rng, sequences, labels = np.random.default_rng(seed), [], []
    for length in lengths:
        paths = model.paths([[-1] * len(model.emissions)] * length)
        path = list(paths)[rng.choice(len(paths), p=normalised(np.array([*paths.values()])))]
        drawn = [[rng.choice(len(e[s]), p=e[s]) for e in model.emissions] for s in path]
        sequences.append([[-1 if rng.random() < missing else int(x) for x in xs] for xs in drawn])
        labels.append([model.state_labels[s] if rng.random() < known else None for s in path])
    return sequences, labels if known else None


LEFT_TO_RIGHT = Model(
    np.array([1.0, 0, 0]),
    np.array([[0.6, 0.4, 0], [0, 0.7, 0.3], [0, 0, 1]]),
    [np.array([[0.8, 0.2, 0], [0.1, 0.55, 0.35], [0, 0.25, 0.75]])],
    [0, 1, 2],
)

# A model, and the options of its data.
CASES = {
    "plain": (random_model(0), {}),
    "attributes": (random_model(1, (2, 4, 3)), {"missing": 0.3}),
    "partial": (random_model(2), {"known": 0.4}),
    "shared": (random_model(3, (3, 2), (1, 0, 1)), {"known": 0.5, "missing": 0.2}),
    "constrained": (random_model(4, (3,), (0, 1, 1), RULES), {"known": 0.3}),
    "left to right": (LEFT_TO_RIGHT, {}),
}


def assert_close(got, expected, tolerance=1e-10):
    got = got.detach().cpu().numpy() if hasattr(got, "detach") else got
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_tables(hmm, model, tolerance=1e-10):
    assert_close(hmm.start, model.start, tolerance)
    assert_close(hmm.transitions, model.transitions, tolerance)
    assert_close(hmm.emissions, np.concatenate(model.emissions, 1), tolerance)
