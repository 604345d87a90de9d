"""Generated sentences with made-up names, for trying the tagger without any data."""

import random

_PATTERNS = (
    "PER joined ORG in LOC on DAY .",
    "On DAY , PER left LOC for LOC .",
    "ORG opened an office near LOC , said PER .",
    "PER and PER met at ORG last DAY .",
    "The train from LOC reached LOC late .",
    "Shares of ORG fell after PER resigned .",
    "Dr. PER visited ANY twice .",
    "Nobody had heard of ANY before DAY .",
)
_SYLLABLES = ("ba", "del", "fi", "gor", "ka", "lu", "mer", "no", "pra", "ri", "sol", "ta", "ven")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
# Each star becomes a new made-up word. A bare star is ambiguous: only its context tells its type.
_NAMES = {
    "PER": ("* *son", "* *ez", "* *", "*"),
    "LOC": ("*ville", "*burg", "Port *", "*"),
    "ORG": ("* Bank", "* * Group", "*tech", "*"),
}


def generate_sentences(count: int, seed: int) -> list[list[tuple[str, str]]]:
    """Sentences of (word, label), with BIO labels for people, places and organisations."""
    generator = random.Random(seed)
    return [
        [token for slot in generator.choice(_PATTERNS).split() for token in _fill(slot, generator)]
        for _ in range(count)
    ]


def _fill(slot: str, generator: random.Random) -> list[tuple[str, str]]:
    if slot == "DAY":
        return [(generator.choice(_DAYS), "O")]
    kind = generator.choice(list(_NAMES)) if slot == "ANY" else slot
    if kind not in _NAMES:
        return [(slot, "O")]
    words = [
        part.replace("*", "".join(generator.choices(_SYLLABLES, k=2)).capitalize())
        for part in generator.choice(_NAMES[kind]).split()
    ]
    return [(word, f"{'I' if i else 'B'}-{kind}") for i, word in enumerate(words)]
