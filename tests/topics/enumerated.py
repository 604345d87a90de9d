"""Exact posteriors of tiny corpora, by listing every state. Nothing here uses the library.

A document is a list of words. `known` maps a topic's number to its count of each word and its
number of tables, in other documents that stay as they are. Other topics have no identity: they are
numbered -1, -2, ... in order of their first tokens.
"""

from collections import Counter
from itertools import product
from math import factorial, prod

import numpy as np


def partitions(size, known=()):
    """Each way to give so many things a `known` label, or else -1, -2, ... in order."""
    found = [()]
    for _ in range(size):
        found = [(*p, x) for p in found for x in (*known, *range(min((0, *p)) - 1, 0))]
    return found


def rising(start, steps):
    return prod(start + step for step in range(steps))


def evidence(words, topics, vocabulary, beta, known):
    """The chance of the words, as each is drawn in turn from its topic's urn."""
    urns = {k: list(known[k][0]) if k in known else [0] * vocabulary for k in set(topics)}
    chance = 1.0
    for word, topic in zip(words, topics, strict=True):
        chance *= (urns[topic][word] + beta) / (sum(urns[topic]) + vocabulary * beta)
        urns[topic][word] += 1
    return chance


def normalized(weights):
    total = sum(weights.values())
    return {state: weight / total for state, weight in weights.items()}


def franchise_weights(documents, vocabulary, alpha, gamma, beta, known):
    """{(each token's table in its document, each token's topic): the joint with the words}"""
    words, weights = sum(documents, []), {}
    earlier = sum(tables for _, tables in known.values())
    for seating in product(*(partitions(len(document)) for document in documents)):
        seats = [(number, -1 - seat) for number, own in enumerate(seating) for seat in own]
        sizes = Counter(seats)
        seated = prod(alpha * factorial(size - 1) for size in sizes.values())
        seated /= prod(rising(alpha, len(document)) for document in documents)
        for dishes in partitions(len(sizes), known):
            served = prod(
                rising(known[dish][1], tables) if dish in known else gamma * factorial(tables - 1)
                for dish, tables in Counter(dishes).items()
            ) / rising(gamma + earlier, len(sizes))
            topics = tuple(map(dict(zip(sizes, dishes, strict=True)).get, seats))
            state = tuple(seat for _, seat in seats), topics
            weights[state] = seated * served * evidence(words, topics, vocabulary, beta, known)
    return weights


def franchise_posterior(documents, vocabulary, alpha, gamma, beta, known):
    return normalized(franchise_weights(documents, vocabulary, alpha, gamma, beta, known))


def lda_posterior(documents, vocabulary, prior, beta):
    """{each token's topic: its chance}"""
    owners = [number for number, document in enumerate(documents) for _ in document]
    words, weights = sum(documents, []), {}
    for topics in product(range(len(prior)), repeat=len(words)):
        sizes = Counter(zip(owners, topics, strict=True))
        chosen = prod(rising(prior[topic], size) for (_, topic), size in sizes.items())
        weights[topics] = chosen * evidence(words, topics, vocabulary, beta, {})
    return normalized(weights)


def folded_means(document, topic_words, prior):
    """A new document's expected tokens in each topic, given `topic_words` [topics, words]."""
    weights = {
        topics: prod(rising(prior[topic], size) for topic, size in Counter(topics).items())
        * prod(topic_words[pair] for pair in zip(topics, document, strict=True))
        for topics in product(range(len(prior)), repeat=len(document))
    }
    return sum(p * np.bincount(z, minlength=len(prior)) for z, p in normalized(weights).items())


def concentration_posterior(grid, prior, guests, tables):
    """The mass at each point of a geometric grid, under a Gamma prior of a shape and a rate."""
    logs = (prior[0] + tables) * np.log(grid) - prior[1] * grid
    logs -= sum(np.log(grid + step) for size in guests for step in range(size))
    masses = np.exp(logs - logs.max())
    return masses / masses.sum()
