"""The experiments and tables that active_learning.ipynb and benchmarks/active.py share."""

import numpy as np
import pytest

COUNTS = [10, 20, 40, 80]


@pytest.mark.parametrize(
    ("errors", "target", "needed"),
    [
        ([0.8, 0.6, 0.2, 0.1], 0.5, 25),
        ([0.8, 0.6, 0.2, 0.1], 0.2, 40),
        ([0.8, 0.6, 0.2, 0.1], 0.9, 10),
        ([0.8, 0.6, 0.2, 0.1], 0.05, None),
        ([0.8, 0.4, 0.7, 0.1], 0.5, 17.5),  # the first crossing counts
        ([0.8, 0.4, 0.4, 0.4], 0.4, 20),
    ],
)
def test_labels_needed(script, errors, target, needed):
    found = script("learning_curves").labels_needed(COUNTS, np.array(errors), target)
    assert found == pytest.approx(needed)


def test_tables(script):
    seeds = np.array([[-0.02], [0.02]])
    means = {"random": [0.8, 0.6, 0.4, 0.2], "margin": [0.8, 0.4, 0.2, 0.1], "poor": [0.8] * 4}
    errors = {name: seeds + mean for name, mean in means.items()}
    curves = script("learning_curves").Curves(COUNTS, errors)
    _, (row,) = curves.error_table([20])
    assert row == ["20", "60.0 ± 2.0", "40.0 ± 2.0", "80.0 ± 2.0", "-20.0 ± 0.0"]
    assert curves.needs_table([40])[1] == [["40.0", "40", "20", "over 80", "0.50"]]


@pytest.mark.parametrize(("states", "background"), [(3, 1), (10, 3), (15, 5)])
def test_only_the_background_has_several_states(script, states, background):
    sizes = script("generated_hmms").random_hmm(states, 0).state_labels.bincount()
    assert sizes.tolist() == [background] + [1] * (states - background)


def test_strategies_start_alike_and_end_with_every_label(script):
    errors = script("generated_hmms").experiment(3, 1)
    assert len({runs[0, 0] for runs in errors.test.values()}) == 1
    for strategy, runs in errors.test.items():
        assert errors.pool[strategy][0, -1] == 0
        assert 0 < runs[0, -1] == pytest.approx(errors.floor, abs=0.03)


def test_the_oracle_teaches_a_tagger(script):
    pool, test = script("conll").load(None)
    errors = script("oracle").experiment("hmm", pool[:30], test[:30], 1, [5, 150])
    assert len({runs[0, 0] for runs in errors.values()}) == 1  # the first batch is shared
    assert errors["margin"][0, 1] < errors["margin"][0, 0]
