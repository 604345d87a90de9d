"""A layer's distribution over one sequence's paths, from a list of them all."""

import itertools
import math

import torch


def path_scores(layer, emissions, is_legal=lambda path: True):
    """{path: score} for the legal paths through [L, K] emissions, differentiable, in float64."""
    length, labels = emissions.shape
    paths = [path for path in itertools.product(range(labels), repeat=length) if is_legal(path)]
    tags = torch.tensor(paths, dtype=torch.int64).view(len(paths), length)
    start, end, transitions = (
        each.cpu().double()
        for each in (layer.start_transitions, layer.end_transitions, layer.transitions)
    )
    scores = emissions.cpu().double()[torch.arange(length), tags].sum(1)
    scores = scores + transitions[tags[:, :-1], tags[:, 1:]].sum(1)
    scores = scores + start[tags[:, :1]].sum(1) + end[tags[:, -1:]].sum(1)
    return dict(zip(paths, scores, strict=True))


class Enumerated:
    """Paths hold the tags of the live positions alone."""

    def __init__(self, layer, emissions, is_legal=lambda path: True):
        self.shape = emissions.shape
        self.scores = path_scores(layer, emissions, is_legal)
        self.log_z = torch.stack(list(self.scores.values())).logsumexp(0)
        self.chances = {path: (s - self.log_z).exp().item() for path, s in self.scores.items()}
        self.ranked = sorted(self.chances, key=self.chances.get, reverse=True)

    def chance_of(self, event):
        return math.fsum(chance for path, chance in self.chances.items() if event(path))

    def entropy(self):
        return -math.fsum(chance * math.log(chance) for chance in self.chances.values())

    def marginals(self):
        found = torch.zeros(self.shape, dtype=torch.float64).numpy()
        for path, chance in self.chances.items():
            found[range(len(path)), list(path)] += chance
        return torch.from_numpy(found)

    def pair_marginals(self):
        length, labels = self.shape
        found = torch.zeros(max(length - 1, 0), labels, labels, dtype=torch.float64).numpy()
        for path, chance in self.chances.items():
            found[range(length - 1), list(path[:-1]), list(path[1:])] += chance
        return torch.from_numpy(found)
