"""Train a tagger from Python lists with a template of your own, then save, load and use it.

The data are generated delivery addresses. Run: python examples/tagger.py
"""

import random
import tempfile
from pathlib import Path

from crf_torch import Tagger

TEMPLATE = r"""
U0:%x[0,0|lower]
U1:%x[-1,0|lower]
U2:%x[1,0|lower]
U3:%x[-1,0|shape]/%x[0,0|shape]/%x[1,0|shape]
U4:%x[0,0|test("^\d{5}$")]
B
"""
NAMES = ["Alder", "Birch", "Cedar", "Hazel", "Linden", "Maple", "Rowan", "Willow"]


def generate_address(generator: random.Random) -> list[tuple[str, str]]:
    def name() -> list[str]:
        return generator.sample(NAMES, generator.randint(1, 2))

    parts = {
        "number": [str(generator.randint(1, 400))],
        "street": [*name(), generator.choice(["Road", "Street", "Lane"])],
        "postcode": [str(generator.randint(10000, 99999))],
        "town": name(),
    }
    order = generator.choice(["number street town postcode", "street number postcode town"])
    return [(word, part) for part in order.split() for word in parts[part]]


def main() -> None:
    generator = random.Random(0)
    train, dev, test = ([generate_address(generator) for _ in range(n)] for n in (200, 50, 50))

    tagger = Tagger(TEMPLATE).fit(train, dev=dev)
    print(tagger.evaluate(test))

    with tempfile.TemporaryDirectory() as folder:
        tagger.save(Path(folder) / "addresses.safetensors")
        tagger = Tagger.load(Path(folder) / "addresses.safetensors")

    words = ["12", "Old", "Mill", "Lane", "Ashford", "40213"]
    print(list(zip(words, tagger.tag([words])[0], strict=True)))


if __name__ == "__main__":
    main()
