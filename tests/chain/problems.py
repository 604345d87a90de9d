"""Seeded batches of chains, each with its right answers from an oracle."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch

from . import oracles

INF = math.inf
SCORES = ("emissions", "transitions", "start", "end")
ENUMERABLE_PATHS = 1100


class Row(NamedTuple):
    """One sequence with its masked positions deleted."""

    positions: np.ndarray
    nodes: np.ndarray
    edges: np.ndarray
    probe: np.ndarray
    edge_probe: np.ndarray

    def terms(self, padded_tags):
        return oracles.path_terms(self.nodes, self.edges, padded_tags[self.positions].tolist())


@dataclass(frozen=True, eq=False)
class Problem:
    """A batch-first batch on the CPU. Tests share these, so they copy before they edit."""

    emissions: torch.Tensor
    transitions: torch.Tensor
    start: torch.Tensor | None = None
    end: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    tags: torch.Tensor | None = None
    exact: bool = False  # Sums of scores don't round, so ties are exact.
    moving: tuple = ("emissions",)  # The scores whose direction is not 0.
    drift: float = 0.0  # The mean of those directions.

    @property
    def scores(self):
        return {name: getattr(self, name) for name in SCORES if getattr(self, name) is not None}

    @property
    def live(self):
        return torch.ones(self.emissions.shape[:2]).bool() if self.mask is None else self.mask

    def to(self, dtype):
        return replace(self, **{name: score.to(dtype) for name, score in self.scores.items()})

    def edited(self, name, index, value):
        tensor = getattr(self, name).clone()
        tensor[index] = value
        return replace(self, **{name: tensor})

    @cache  # noqa: B019
    def along(self, moving):
        return replace(self, moving=moving)

    @cached_property
    def directions(self):
        """A tangent for each score, exact in every dtype."""
        rng = np.random.default_rng(0)
        return {
            name: torch.from_numpy(rng.integers(-8, 9, score.shape) / 8 + self.drift)
            * (name in self.moving)
            for name, score in self.scores.items()
        }

    def directions_with_junk(self, dtype):
        """NaN wherever a score is barred, or is junk itself."""
        return {
            name: self.directions[name].to(dtype).masked_fill(~score.isfinite(), math.nan)
            for name, score in self.scores.items()
        }

    @property
    def probe(self):
        """Upstream weights for the marginals."""
        return self.directions["emissions"]

    @cached_property
    def rows(self):
        def nodes_and_edges(tensors, b, positions):
            nodes = tensors["emissions"][b, positions]
            nodes[:1] += tensors.get("start", 0)
            nodes[-1:] += tensors.get("end", 0)
            matrices = tensors["transitions"]
            if matrices.ndim == 4:
                return nodes, matrices[b, positions[1:] - 1]
            return nodes, np.broadcast_to(matrices, (len(nodes[1:]), *matrices.shape))

        scores = {name: score.double().numpy() for name, score in self.scores.items()}
        directions = {name: direction.numpy() for name, direction in self.directions.items()}
        return [
            Row(at, *nodes_and_edges(scores, b, at), *nodes_and_edges(directions, b, at))
            for b, at in enumerate(map(np.flatnonzero, self.live.numpy()))
        ]

    @cached_property
    def solutions(self):
        def solve(row):
            length, labels = row.nodes.shape
            small = labels**length <= ENUMERABLE_PATHS
            return (oracles.by_enumeration if small else oracles.by_recursion)(*row[1:])

        return [solve(row) for row in self.rows]

    @cached_property
    def largest_score(self):
        return max(
            score.double().nan_to_num(0, 0, 0).abs().numpy().max(initial=0)
            for score in self.scores.values()
        )

    @cached_property
    def log_z(self):
        return torch.tensor([solution.log_z for solution in self.solutions], dtype=torch.float64)

    @cached_property
    def log_likelihood(self):
        gold = self.path_scores(self.tags)
        return torch.where(gold == -INF, gold, gold - self.log_z)

    @cached_property
    def marginals(self):
        return self.log_z_gradients(torch.ones(len(self.rows)))["emissions"]

    @cached_property
    def best_tags(self):
        """Tag 0 stands in where a row has no path."""
        tags = torch.full(self.live.shape, -100)
        for b, (row, solution) in enumerate(zip(self.rows, self.solutions, strict=True)):
            tags[b, row.positions] = torch.tensor(solution.best_path or 0)
        return tags

    def path_scores(self, tags):
        sums = [math.fsum(row.terms(tags[b])) for b, row in enumerate(self.rows)]
        return torch.tensor(sums, dtype=torch.float64)

    def log_z_gradients(self, weights):
        return self._by_score(
            [(s.node_marginals, s.edge_marginals) for s in self.solutions], weights
        )

    @cached_property
    def log_z_tangents(self):
        means = [
            (s.node_marginals * row.probe).sum() + (s.edge_marginals * row.edge_probe).sum()
            for row, s in zip(self.rows, self.solutions, strict=True)
        ]
        return torch.tensor(means, dtype=torch.float64)

    @cached_property
    def likelihood_tangents(self):
        gold = replace(self, **self.directions).path_scores(self.tags)
        return torch.where(self.log_likelihood > -INF, gold - self.log_z_tangents, 0)

    def hessian_products(self, weights):
        """The tangents of log_z_gradients(weights)."""
        parts = [(s.node_covariances, s.edge_covariances) for s in self.solutions]
        return self._by_score(parts, weights)

    def marginal_gradients(self):
        """The gradients of sum(probe * marginals), if only the emissions move."""
        return self.hessian_products(torch.ones(len(self.rows)))

    def path_gradients(self, tags, weights):
        """How often the paths use each score. An impossible path counts for nothing."""
        parts = []
        for b, row in enumerate(self.rows):
            path, steps = tags[b].numpy()[row.positions], np.arange(len(row.positions))
            nodes, edges = np.zeros(row.nodes.shape), np.zeros(row.edges.shape)
            nodes[steps, path] = 1
            edges[steps[:-1], path[:-1], path[1:]] = 1
            parts.append((nodes, edges))
        return self._by_score(parts, weights * (self.path_scores(tags) > -INF))

    def likelihood_gradients(self, weights):
        gold = self.path_gradients(self.tags, weights)
        expected = self.log_z_gradients(weights * (self.log_likelihood > -INF))
        return {name: gold[name] - expected[name] for name in gold}

    def _by_score(self, parts, weights):
        """Adds each row's weighted (node, edge) values at the scores that they belong to."""
        totals = {name: np.zeros(score.shape) for name, score in self.scores.items()}
        for b, ((nodes, edges), weight) in enumerate(zip(parts, weights.tolist(), strict=True)):
            positions = self.rows[b].positions
            totals["emissions"][b, positions] = weight * nodes
            if self.transitions.dim() == 4:
                totals["transitions"][b, positions[1:] - 1] = weight * edges
            else:
                totals["transitions"] += weight * edges.sum(axis=0)
            for name, boundary in (("start", nodes[:1]), ("end", nodes[-1:])):
                if name in totals:
                    totals[name] += weight * boundary.sum(axis=0)
        return {name: torch.from_numpy(total) for name, total in totals.items()}


def make_mask(kind, batch, length, rng):
    """Every kind has a full first row, and those with many rows have an empty third one."""
    if kind == "none":
        return None
    if kind == "prefix":
        mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    elif kind == "holes":
        mask = rng.random((batch, length)) < 0.65
    elif kind == "runs":  # Long gaps, the first and the last at the row's ends.
        cuts = np.sort(rng.integers(0, length, (batch, 6, 1)), axis=1)
        mask = (np.arange(length) >= cuts).sum(axis=1) % 2 == 1
    else:
        raise ValueError(kind)
    mask[:1], mask[2:3] = True, False
    return torch.from_numpy(mask)


def with_junk(problem):
    """Puts NaN, infinities and wild tags wherever the mask says that nothing is read."""
    if problem.mask is None:
        return problem

    def spoil(tensor, unread, values):
        cycle = torch.arange(tensor.numel()).view(tensor.shape) % len(values)
        unread = unread.view(*unread.shape, *[1] * (tensor.dim() - 2))
        return torch.where(unread, torch.tensor(values).to(tensor.dtype)[cycle], tensor)

    mask, scores = problem.mask, [math.nan, INF, -INF, 6e4, math.nan]
    changes = {
        "emissions": spoil(problem.emissions, ~mask, scores),
        "tags": spoil(problem.tags, ~mask, [-1, 2**40, -100, 0, -(2**62), 9999, 2**31]),
    }
    if problem.transitions.dim() == 4:
        entered = mask & (mask.cumsum(1) > 1)
        changes["transitions"] = spoil(problem.transitions, ~entered[:, 1:], scores)
    return replace(problem, **changes)


@cache
def random_problem(
    batch,
    length,
    labels,
    dtype=torch.float32,
    *,
    seed=0,
    mask="holes",
    per_position=False,
    boundaries=("start", "end"),
    scale=1.0,
    scaled=SCORES,
    offset=0.0,
    shifted=SCORES,
    barred=0.0,
    bar=-INF,
    spare_gold=True,
    ties=False,
):
    """Normal scores, or 0 and 1 with `ties`, with junk under the mask.

    The `scaled` ones are multiplied by `scale` and the `shifted` ones moved by `offset`. A share
    `barred` of all scores is then set to `bar`, but with `spare_gold` none on a gold path.
    """
    rng = np.random.default_rng([seed, batch, length, labels])
    matrices = (batch, max(length - 1, 0)) if per_position else ()
    shapes = {"emissions": (batch, length, labels), "transitions": (*matrices, labels, labels)}
    shapes |= dict.fromkeys(boundaries, (labels,))
    scores = {}
    for name, shape in shapes.items():
        values = rng.integers(0, 2, shape) if ties else rng.standard_normal(shape)
        values = values * (scale if name in scaled else 1.0) + (offset if name in shifted else 0)
        scores[name] = torch.from_numpy(values)
    problem = Problem(
        **scores,
        mask=make_mask(mask, batch, length, rng),
        tags=torch.from_numpy(rng.integers(0, labels, (batch, length))),
        exact=ties,
    )
    if barred:
        problem = _with_bars(problem, barred, bar, spare_gold, rng)
    return with_junk(problem.to(dtype))


def _with_bars(problem, share, bar, spare_gold, rng):
    bars = {
        name: torch.from_numpy(rng.random(score.shape) < share)
        for name, score in problem.scores.items()
    }
    if spare_gold:
        # Gold paths are redrawn to walk on open transitions, of which each label keeps one.
        tags, labels = problem.tags.numpy().copy(), problem.emissions.shape[2]
        if problem.transitions.dim() == 2:
            bars["transitions"][np.arange(labels), rng.permutation(labels)] = False
            exits = [np.flatnonzero(~row) for row in bars["transitions"].numpy()]
            for b, row in enumerate(problem.rows):
                for before, here in zip(row.positions[:-1], row.positions[1:], strict=True):
                    choices = exits[tags[b, before]]
                    tags[b, here] = choices[tags[b, here] % len(choices)]
        problem = replace(problem, tags=torch.from_numpy(tags))
        used = problem.path_gradients(problem.tags, torch.ones(len(tags)))
        bars = {name: bars[name] & (used[name] == 0) for name in bars}
    return replace(problem, **{n: s.masked_fill(bars[n], bar) for n, s in problem.scores.items()})


# Either side of where exp underflows, and of where it turns denormal, in float32 and float64.
DEFICITS = (30, 50, 60, 85, 95, 120, 600, 650, 730, 800, 5000)


@cache
def comeback_problem(length, labels, dtype, *, fall, rise, deficits=DEFICITS, mirrored=False):
    """The last label, which no other reaches or leaves, falls far behind and then draws level.

    It loses a row's deficit over the first `fall` positions and wins it back over the last
    `rise`, so an implementation that lets it underflow drops about half of the mass.
    """
    base = random_problem(len(deficits), length, labels, torch.float64, mask="none", scale=0.1)
    emissions, transitions = base.emissions.clone(), base.transitions.clone()
    transitions[:-1, :-1] -= transitions[:-1, :-1].logsumexp(1, keepdim=True)
    transitions[-1, :] = transitions[:, -1] = -INF
    transitions[-1, -1] = 0
    emissions *= length**-0.5
    emissions[:, :fall, -1] -= torch.tensor(deficits)[:, None] / fall
    emissions[:, -rise:, -1] += torch.tensor(deficits)[:, None] / rise
    emissions[:, 0, :-1] -= math.log(labels - 1)
    if mirrored:
        emissions, transitions = emissions.flip(1), transitions.T.contiguous()
    tags = torch.full_like(base.tags, labels - 1)
    return replace(base, emissions=emissions, transitions=transitions, tags=tags).to(dtype)
