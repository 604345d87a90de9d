"""Trains python-crfsuite on a SparseBatch, and gives its results in our layout."""

from itertools import pairwise

import pytest
import torch


def crfsuite_items(batch):
    """For each sequence, a dict for each token."""
    ids = batch.attributes.tolist()
    values = [1.0] * len(ids) if batch.values is None else batch.values.tolist()
    tokens = []
    for begin, end in pairwise(batch.token_offsets.tolist()):
        tokens.append(token := {})
        for attribute, value in zip(map(str, ids[begin:end]), values[begin:end], strict=True):
            token[attribute] = token.get(attribute, 0) + value
    return [tokens[begin:end] for begin, end in pairwise(batch.sequence_offsets.tolist())]


def trained_crfsuite(path, batch, labels, algorithm, options):
    """Its tagger, and each epoch's loss. It numbers labels as it meets them, which decides ties."""
    crfsuite = pytest.importorskip("pycrfsuite")
    options = options | {"feature.minfreq": -1e9}  # it sums the values, which may be negative
    trainer = crfsuite.Trainer(algorithm, options, verbose=False)
    for items, gold in zip(crfsuite_items(batch), batch.split(labels), strict=True):
        trainer.append(items, list(map(str, gold.tolist())))
    trainer.train(str(path))
    tagger = crfsuite.Tagger()
    tagger.open(str(path))
    return tagger, [each["loss"] for each in trainer.logparser.iterations]


def crfsuite_weights(tagger, attributes, labels):
    """[attributes, K] and [K, K], to the six decimals that it prints."""
    info, tables = tagger.info(), (torch.zeros(attributes, labels), torch.zeros(labels, labels))
    for table, features in zip(tables, (info.state_features, info.transitions), strict=True):
        for (row, column), weight in features.items():
            table[int(row), int(column)] = weight
    return tables
