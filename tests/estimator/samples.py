import random

LABELS = ["noun", "verb", "ż", "Adj"]


def sample(seed, sequences=30):
    """Words and values that hint at labels, which never follow themselves."""
    rng, X, y = random.Random(seed), [], []
    for _ in range(sequences):
        tags = [rng.randrange(4)]
        for _ in range(rng.randrange(7)):
            tags.append((tags[-1] + rng.choice([1, 1, 1, 2])) % 4)
        X.append([token(rng, tag) for tag in tags])
        y.append([LABELS[tag] for tag in tags])
    return X, y


def token(rng, tag):
    return {
        "bias": 1.0,
        "word": f"é{3 * tag + rng.randrange(5)}",
        "title": tag == 0 and rng.random() < 0.7,
        "size": rng.randrange(3 + tag) / 2,
        "near": {"tags": [f"t{(tag + rng.randrange(3)) % 4}"]},
    }
