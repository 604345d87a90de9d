"""An HMM's inference and samples, against enumeration."""

import math

import numpy as np
import pytest
import torch

from crf_torch import HMM, Constraints
from tests.models.hmm_oracle import CASES, LEFT_TO_RIGHT, assert_close, random_data, random_model


@pytest.mark.parametrize("case", CASES)
def test_inference_equals_enumeration(case, device):
    model, options = CASES[case]
    sequences, labels = random_data(model, 0, **options)
    totals, best, scores, states, by_label = [], [], [], [], []
    for sequence, known in zip(sequences, labels or [None] * len(sequences), strict=True):
        paths = model.paths(sequence, known)
        totals.append(sum(paths.values()))
        best.append(max(paths, key=paths.get))
        scores.append(paths[best[-1]])
        own = np.zeros((len(sequence), 3))
        shared = np.zeros((len(sequence), max(model.state_labels) + 1))
        for path, p in paths.items():
            for t, state in enumerate(path):
                own[t, state] += p / totals[-1]
                shared[t, model.state_labels[state]] += p / totals[-1]
        states.append(own)
        by_label.append(shared)

    hmm = model.build(device)
    assert_close(hmm.log_probability(sequences, labels), np.log(totals))
    assert_close(hmm(sequences, labels), np.log(totals))
    assert_close(hmm.state_marginals(sequences, labels), np.concatenate(states))
    assert_close(hmm.marginals(sequences, labels), np.concatenate(by_label))
    found = hmm.viterbi(sequences, labels)
    assert found.tags.tolist() == [state for path in best for state in path]
    assert_close(found.scores, np.log(scores))
    assert hmm.decode(sequences, labels) == [[model.state_labels[s] for s in p] for p in best]
    likeliest = [each.argmax(1).tolist() for each in by_label]
    assert hmm.decode(sequences, labels, method="posterior") == likeliest

    single = hmm.float().log_probability(sequences, labels)
    assert single.dtype == torch.float32
    assert_close(single, np.log(totals), 1e-5)


def test_posterior_decoding_adds_up_the_states_of_a_label():
    start = [0.4, 0.3, 0.3]
    hmm = HMM.from_probabilities(start, [start] * 3, [[1.0]] * 3, state_labels=[0, 1, 1])
    assert hmm.decode([[0]]) == [[0]]
    assert hmm.decode([[0]], method="posterior") == [[1]]


def test_a_long_sequence_does_not_underflow(device):
    model = random_model(0, (50,))
    sequence = np.random.default_rng(0).integers(50, size=400)
    alpha = np.log(model.start * model.emissions[0][:, sequence[0]])
    for symbol in sequence[1:]:
        scores = alpha[:, None] + np.log(model.transitions * model.emissions[0][:, symbol])
        alpha = np.logaddexp.reduce(scores)
    assert math.exp(alpha.max()) == 0
    assert_close(model.build(device).log_probability([sequence]), [np.logaddexp.reduce(alpha)])


def test_a_state_that_falls_out_of_range_and_then_wins_is_counted(device):
    """Only the last symbol shows that the chain never left its first state."""
    emissions = [[1e-30, 1], [1, 0]]
    hmm = HMM.from_probabilities([1, 0], [[0.5, 0.5], [0, 1]], emissions).to(device)
    sequence = [0] * 15 + [1]
    assert_close(hmm.log_probability([sequence]), [15 * math.log(0.5e-30)])
    hmm.fit([sequence], smoothing=0, iterations=1)
    assert_close(hmm.emissions[0], [15 / 16, 1 / 16])


def test_an_impossible_sequence_has_probability_zero_and_no_decoding(device):
    hmm, sequences = LEFT_TO_RIGHT.build(device), [[0], [2, 0]]
    assert_close(hmm.log_probability(sequences), [math.log(0.8), -math.inf])
    assert_close(hmm.marginals(sequences), [[1, 0, 0], [0, 0, 0], [0, 0, 0]])
    assert hmm.viterbi(sequences).scores[1] == -math.inf
    for method in ("viterbi", "posterior"):
        with pytest.raises(ValueError, match="sequence 1 has probability 0"):
            hmm.decode(sequences, method=method)


@pytest.mark.parametrize("sequences", [[], [[]], [[], []]])
def test_input_without_tokens(sequences, device):
    hmm = CASES["shared"][0].build(device)
    assert hmm.log_probability(sequences, sequences).tolist() == [0] * len(sequences)
    assert hmm.marginals(sequences).shape == (0, 2)
    assert hmm.decode(sequences) == hmm.decode(sequences, method="posterior") == sequences


@pytest.mark.parametrize("case", ["shared", "constrained", "left to right"])
def test_samples_have_the_models_frequencies(case, device):
    model, n = CASES[case][0], 3000
    hmm = model.build(device)
    symbols, states = hmm.sample(n, 2, generator=torch.Generator(device).manual_seed(0))
    sizes = [table.shape[1] for table in model.emissions]
    assert symbols.shape == ((n, 2, len(sizes)) if len(sizes) > 1 else (n, 2))

    expected, seen = np.zeros((2, 3, 3, *sizes, *sizes))
    for drawn in np.ndindex(*sizes, *sizes):
        for path, p in model.paths(np.reshape(drawn, (2, -1))).items():
            expected[path + drawn] = p
    expected *= n / expected.sum()  # constraints on the last state leave a sum below 1
    np.add.at(seen, tuple(torch.cat([states, symbols.view(n, -1)], 1).T.tolist()), 1)
    possible = expected > 0
    assert not seen[~possible].any()
    chi_square = ((seen - expected)[possible] ** 2 / expected[possible]).sum()
    assert chi_square < possible.sum() + 5 * math.sqrt(2 * possible.sum())


def test_a_generator_decides_the_start_and_the_samples(device):
    def drawn(seed):
        generator = torch.Generator(device).manual_seed(seed)
        hmm = HMM(3, [4, 2], generator=generator).to(device)
        return hmm.emissions.tolist(), hmm.sample(3, 5, generator=generator)[0].tolist()

    before = torch.get_rng_state()
    assert drawn(0) == drawn(0) != drawn(1)
    HMM.from_state_dict(LEFT_TO_RIGHT.build().state_dict())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
def test_empty_samples(shape, device):
    symbols, states = LEFT_TO_RIGHT.build(device).sample(*shape)
    assert symbols.shape == states.shape == shape


def test_a_length_that_the_constraints_rule_out(device):
    rules = Constraints.from_pairs(2, [(0, 1)], starts=[0], ends=[1])
    hmm = HMM(2, 2, constraints=rules).to(device)
    assert hmm.sample(1, 2)[1].tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="no sequence of 3 tokens"):
        hmm.sample(1, 3)
    with pytest.raises(ValueError, match="sequence 1 .* constraints allow no states"):
        hmm.fit([[0, 1], [0, 1, 1]])
