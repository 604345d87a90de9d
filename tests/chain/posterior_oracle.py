"""The posterior of a problem as a list of all its paths. It imports nothing of the package."""

import itertools
import math

import torch


class Enumeration:
    """Results are batch-first, in float64, and differentiable in `leaves`."""

    def __init__(self, problem):
        self.leaves = {n: s.double().clone().requires_grad_() for n, s in problem.scores.items()}
        self.shape = problem.emissions.shape
        self.zero = sum(leaf[..., :0].sum() for leaf in self.leaves.values())
        self.rows = [self._row(b, live.nonzero()[:, 0]) for b, live in enumerate(problem.live)]

    def _row(self, b, positions):
        """Its live positions, its possible paths [P, L], and their log-probabilities [P]."""
        every = list(itertools.product(range(self.shape[2]), repeat=len(positions)))
        paths = torch.tensor(every, dtype=torch.int64)
        matrices, steps = self.leaves["transitions"], (paths[:, :-1], paths[:, 1:])
        terms = [
            self.leaves["emissions"][b, positions, paths],
            matrices[steps] if matrices.ndim == 2 else matrices[(b, positions[1:] - 1, *steps)],
        ]
        for name, labels in (("start", paths[:, :1]), ("end", paths[:, -1:])):
            if name in self.leaves:
                terms.append(self.leaves[name][labels])
        scores = torch.cat(terms, 1).sum(1) + self.zero
        possible = scores > -math.inf
        return positions, paths[possible], scores[possible].log_softmax(0)

    def entropy(self):
        return torch.stack([-(log_p.exp() * log_p).sum() for _, _, log_p in self.rows])

    def pair_marginals(self):
        batch, length, labels = self.shape
        pairs = torch.zeros(batch, max(length - 1, 0), labels, labels).double() + self.zero
        for b, (positions, paths, log_p) in enumerate(self.rows):
            places = (torch.tensor(b), positions[1:] - 1, paths[:, :-1], paths[:, 1:])
            pairs = pairs.index_put(places, log_p.exp()[:, None], accumulate=True)
        return pairs

    def span_log_probability(self, tags, spans):
        def one(b, begin, end):
            positions, paths, log_p = self.rows[b]
            inside = (positions >= begin) & (positions < end)
            agrees = (paths[:, inside] == tags[b, positions[inside]]).all(1)
            return log_p[agrees].logsumexp(0) if inside.any() else self.zero

        return torch.stack([one(*span) for span in spans.tolist()])

    def paths_at(self, uniforms):
        """From the end, each label is where its distribution function passes its uniform."""
        tags = torch.full(uniforms.shape, -100)
        for n, b in itertools.product(*map(range, uniforms.shape[:2])):
            positions, paths, log_p = self.rows[b]
            for t in reversed(range(len(positions) if len(paths) else 0)):
                masses = paths[:, t].bincount(log_p.detach().softmax(0))
                label = int((masses.cumsum(0) <= uniforms[n, b, positions[t]]).sum())
                tags[n, b, positions[t]], agrees = label, paths[:, t] == label
                paths, log_p = paths[agrees], log_p[agrees]
        return tags

    def gradients(self, output, weights):
        found = torch.autograd.grad(output, [*self.leaves.values()], weights, retain_graph=True)
        return dict(zip(self.leaves, found, strict=True))
