"""Active learning on a labelled corpus, whose labels are hidden until they are asked for."""

from collections.abc import Sequence

import numpy as np
from conll import Sentence

from crf_torch import Tagger
from crf_torch.active import ActiveLearner

STRATEGIES = ("random", "margin", "entropy", "largest-margin")
# After how many labels the tagger is fitted and scored.
COUNTS = [
    *range(20, 100, 20),
    *range(100, 400, 50),
    *range(400, 1000, 100),
    *range(1000, 2001, 250),
]


def error(tagger: Tagger, test: list[Sentence]) -> float:
    found = tagger.tag([sentence.words for sentence in test])
    wrong = np.concatenate(found) != np.concatenate([sentence.labels for sentence in test])
    return float(wrong.mean())


def learn(
    tagger: Tagger, pool: list[Sentence], test: list[Sentence], strategy: str, counts: Sequence[int]
) -> list[float]:
    """The test error at each count. There is no model before the first, so that batch is random."""
    learner = ActiveLearner([sentence.words for sentence in pool], tagger=tagger)
    errors = []
    for n in np.diff(counts, prepend=0).tolist():
        for question in learner.ask(n, strategy=strategy):
            learner.answer(question, pool[question.sequence].labels[question.position])
        errors.append(error(learner.tagger(), test))
    return errors


def experiment(
    model: str,
    pool: list[Sentence],
    test: list[Sentence],
    seeds: int,
    counts: Sequence[int] = COUNTS,
) -> dict[str, np.ndarray]:
    """For each strategy, the errors [seeds, counts]. The tagger has its default settings."""
    taggers = [Tagger(model=model, seed=seed) for seed in range(seeds)]
    return {
        strategy: np.array([learn(tagger, pool, test, strategy, counts) for tagger in taggers])
        for strategy in STRATEGIES
    }
