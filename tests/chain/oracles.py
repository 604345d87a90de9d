"""Two independent solvers for one unmasked sequence. Neither imports torch or the package.

Both take float64 arrays: `nodes` [L, K], which include the start and end scores, `edges`
[L-1, K, K], and a probe of each shape. The covariances are with the sum of the probes along a
path, which makes them the Hessian of log Z times the probes.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np


class Solution(NamedTuple):
    log_z: float
    best_path: tuple  # Among equals, the lowest last tag, then the lowest before it, and so on.
    node_marginals: np.ndarray
    edge_marginals: np.ndarray
    node_covariances: np.ndarray
    edge_covariances: np.ndarray


def path_terms(nodes, edges, path):
    """The scores that a path collects."""
    terms = [nodes[t][tag] for t, tag in enumerate(path)]
    return terms + [edges[t][i][j] for t, (i, j) in enumerate(itertools.pairwise(path))]


def _blank(log_z, best_path, nodes, edges):
    return Solution(log_z, best_path, *(np.zeros(a.shape) for a in (nodes, edges, nodes, edges)))


def by_enumeration(nodes, edges, probe, edge_probe):
    """Visits every path."""
    length, labels = nodes.shape
    node_list, edge_list = nodes.tolist(), edges.tolist()
    probe_lists = probe.tolist(), edge_probe.tolist()
    paths = [path[::-1] for path in itertools.product(range(labels), repeat=length)]
    scores = [math.fsum(path_terms(node_list, edge_list, path)) for path in paths]
    best = max(scores)
    if best == -math.inf:
        return _blank(-math.inf, None, nodes, edges)

    masses = [math.exp(score - best) for score in scores]
    total = math.fsum(masses)
    probes = [math.fsum(path_terms(*probe_lists, path)) for path in paths]
    mean = math.fsum(mass * value for mass, value in zip(masses, probes, strict=True)) / total
    solution = _blank(best + math.log(total), paths[scores.index(best)], nodes, edges)
    for path, mass, value in zip(paths, masses, probes, strict=True):
        probability = mass / total
        for t, tag in enumerate(path):
            solution.node_marginals[t, tag] += probability
            solution.node_covariances[t, tag] += probability * (value - mean)
        for t, (i, j) in enumerate(itertools.pairwise(path)):
            solution.edge_marginals[t, i, j] += probability
            solution.edge_covariances[t, i, j] += probability * (value - mean)
    return solution


def _normalise(scores):
    """Log-sum-exp and softmax down the first axis. A column of -inf gives -inf and zeros."""
    top = scores.max(axis=0)
    masses = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = np.maximum(masses.sum(axis=0), 1)
    return top + np.log(total), masses / total


def _best_path(nodes, edges):
    best, pointers = nodes[0], []
    for edge, node in zip(edges, nodes[1:], strict=True):
        candidates = (best - best.max())[:, None] + edge
        pointers.append(candidates.argmax(axis=0))
        best = candidates.max(axis=0) + node
    path = [int(best.argmax())]
    for pointer in reversed(pointers):
        path.append(int(pointer[path[-1]]))
    return tuple(reversed(path))


def by_recursion(nodes, edges, probe, edge_probe):
    """Filters forward in log space, then follows P(previous tag | tag) back from the end."""
    length = len(nodes)
    if length == 0:
        return _blank(0.0, (), nodes, edges)

    # behind[t, j] is the mean of the probe's sum up to t, given tag j at t.
    alpha, shifts, previous, behind = nodes[0], [], [], probe.copy()
    for t in range(length):
        shifts.append(alpha.max())
        if shifts[-1] == -np.inf:
            return _blank(-math.inf, None, nodes, edges)
        alpha = alpha - shifts[-1]
        if t + 1 < length:
            incoming, conditional = _normalise(alpha[:, None] + edges[t])
            alpha = incoming + nodes[t + 1]
            previous.append(conditional)
            behind[t + 1] += behind[t] @ conditional + (conditional * edge_probe[t]).sum(axis=0)
    rest, marginal = _normalise(alpha)
    solution = _blank(math.fsum([*shifts, rest]), _best_path(nodes, edges), nodes, edges)

    # ahead[j] is P(tag j at t) times the mean of the probe's sum after t, given that tag.
    behind -= marginal @ behind[-1]
    ahead = np.zeros_like(marginal)
    for t in reversed(range(length)):
        solution.node_marginals[t] = marginal
        solution.node_covariances[t] = marginal * behind[t] + ahead
        if t > 0:
            pairs = previous[t - 1] * marginal
            pairs_ahead = (
                previous[t - 1] * (ahead + marginal * probe[t]) + pairs * edge_probe[t - 1]
            )
            solution.edge_marginals[t - 1] = pairs
            solution.edge_covariances[t - 1] = pairs * behind[t - 1][:, None] + pairs_ahead
            marginal, ahead = pairs.sum(axis=1), pairs_ahead.sum(axis=1)
    return solution
