"""Trains models with python-crfsuite, and finds the fields in their files."""

import random
import struct

import pytest

pycrfsuite = pytest.importorskip("pycrfsuite")

LABELS = ["V", "N", "é", ":"]  # not in sorted order
HEADER = (
    "magic size kind version features labels attributes "
    "features_at labels_at attributes_at label_references_at attribute_references_at"
)


def generate(count, seed):
    """Sequences of {attribute: value}, with their labels."""
    generator, examples = random.Random(seed), []
    for _ in range(count):
        labels = [generator.randrange(4)]
        for _ in range(generator.randrange(6)):
            labels.append((labels[-1] + generator.choice([0, 1, 1, 2])) % 4)
        tokens = [
            {
                f"w={label + generator.randrange(3)}": 1.0,
                f"ü {generator.randrange(4)}:\\": round(generator.gauss(label - 1, 1), 3),
                f"rare{generator.randrange(count)}": generator.choice([0.0, 0.5, -2.0]),
            }
            for label in labels
        ]
        examples.append((tokens, [LABELS[label] for label in labels]))
    return examples


def train(path, examples, algorithm="lbfgs", **parameters):
    trainer = pycrfsuite.Trainer(algorithm, {"max_iterations": 10, **parameters}, verbose=False)
    for tokens, labels in examples:
        trainer.append(tokens, labels)
    trainer.train(str(path))
    return path


def data_file(examples):
    """The text of a file in CRFsuite's format."""

    def cell(name, value):
        return name.replace("\\", "\\\\").replace(":", "\\:") + f":{value}"

    lines = []
    for tokens, labels in examples:
        for token, label in zip(tokens, labels, strict=True):
            lines.append("\t".join([label.replace(":", "\\:"), *map(cell, token, token.values())]))
        lines.append("")
    return "\n".join(lines) + "\n"


def word(data, offset):
    return struct.unpack_from("<I", data, offset)[0]


def fields(data):
    """The offset of each field of the header, and of the first of each kind in each chunk."""
    at = {name: 4 * number for number, name in enumerate(HEADER.split())}
    features = word(data, at["features_at"])
    for number, name in enumerate(["magic", "size", "count", "type", "source", "label", "weight"]):
        at[f"feature {name}"] = features + 4 * number
    for what in ("label", "attribute"):
        start = word(data, at[f"{what}s_at"])
        for number, name in enumerate(["magic", "size", "flag", "mark", "capacity", "ids_at"]):
            at[f"{what} dictionary {name}"] = start + 4 * number
        table = next(t for t in range(start + 24, start + 2072, 8) if word(data, t))
        bucket = next(
            b for b in range(start + word(data, table) + 4, len(data), 8) if word(data, b)
        )
        at |= {f"{what} table": table, f"{what} buckets": table + 4, f"{what} bucket": bucket}
        at[f"{what} record"] = start + word(data, start + 20)
        record = start + word(data, at[f"{what} record"])
        at |= {f"{what} id": record, f"{what} length": record + 4, f"{what} string": record + 8}
        start = word(data, at[f"{what}_references_at"])
        for number, name in enumerate(["magic", "size", "count", "list_at"]):
            at[f"{what} references {name}"] = start + 4 * number
        first = word(data, start + 12)
        at |= {f"{what} references length": first, f"{what} references feature": first + 4}
    return at


def overwritten(data, offset, value):
    new = value if isinstance(value, bytes) else struct.pack("<I", value % 2**32)
    return data[:offset] + new + data[offset + len(new) :]
