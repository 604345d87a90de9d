"""Writes CRF++ text models, and scores labellings by its rules with nothing of the library's."""

import math
import random
import re
from itertools import product

LABELS = ["B", "I", "O"]
TEMPLATE = ["U0:%x[0,0]", "U1:%x[-1,1]/%x[0,1]", "B1:%x[0,1]", "B"]
SENTENCES = [
    [("the", "D"), ("café", "N"), ("12:30", "1"), ("#", "N")],
    [("a\u00a0b", "N"), ("\u3000", "1"), ("the", "D")],
    [("café", "N")],
]
UNSEEN = [[("new", "N"), ("the", "V"), ("café", "D")]]


def expand(template, sentence, position):
    def cell(found):
        at = position + int(found[2] or 0) * (-1 if found[1] else 1)
        if 0 <= at < len(sentence):
            return sentence[at][int(found[3] or 0)]
        return f"_B{at}" if at < 0 else f"_B+{at - len(sentence) + 1}"

    lines = [line for line in template if position or line[0] == "U"]
    return [re.sub(r"%x\[(-?)(\d*),(\d*)\]", cell, line) for line in lines]


class Model:
    def __init__(self, template=TEMPLATE, sentences=SENTENCES, dropped=(), xsize=2):
        self.template, self.xsize, self.bases, self.weights = template, xsize, {}, []
        generator = random.Random(0)
        for sentence in sentences:
            for key in (k for t in range(len(sentence)) for k in expand(template, sentence, t)):
                if key not in self.bases and key not in dropped:
                    self.bases[key] = len(self.weights)
                    count = len(LABELS) ** (1 if key[0] == "U" else 2)
                    self.weights += [generator.gauss(0, 1) for _ in range(count)]

    def text(self):
        header = ["version: 100", "cost-factor: 1", f"maxid: {len(self.weights)}"]
        lines = [*header, f"xsize: {self.xsize}", "", *LABELS, "", *self.template, ""]
        lines += [f"{base} {key}" for key, base in sorted(self.bases.items())]
        return "\n".join([*lines, "", *(f"{weight:.16f}" for weight in self.weights)]) + "\n"

    def probabilities(self, sentence):
        """Of every labelling."""
        keys = [expand(self.template, sentence, t) for t in range(len(sentence))]
        scores = {}
        for path in product(range(len(LABELS)), repeat=len(sentence)):
            places = [
                self.bases[key] + label + (key[0] == "B") * path[t - 1] * len(LABELS)
                for t, label in enumerate(path)
                for key in keys[t]
                if key in self.bases
            ]
            scores[tuple(LABELS[y] for y in path)] = math.exp(sum(self.weights[p] for p in places))
        total = sum(scores.values())
        return {path: score / total for path, score in scores.items()}
