"""The train_steps operator in plain PyTorch: its specification, and the path without a compiler."""

from __future__ import annotations

import torch
from torch import Tensor

from crf_torch.chain import inference
from crf_torch.chain.inputs import Chain
from crf_torch.data.batch import SparseBatch
from crf_torch.sparse.reference import bag_spread, bag_sum


def train_steps(
    table: Tensor,
    transitions: Tensor,
    transition_shares: Tensor,
    corpus: SparseBatch,
    labels: Tensor,
    order: Tensor,
    batch_size: int,
    schedule: Tensor,
) -> Tensor:
    """Steps through `order`, and returns each sequence's log-likelihood from before its step.

    A row of `table` holds an attribute's K weights, then its share of the rate, then padding.
    A weight w with share r moves to (w - rate * r * gradient) / (1 + decay * r).
    """
    weight, shares = table[:, : len(transitions)], table[:, len(transitions), None]
    likelihoods = []
    for chosen, (rate, decay) in zip(order.split(batch_size), schedule.tolist(), strict=True):
        batch, tokens = corpus.select(chosen)
        rows, renumbered = batch.attributes.unique(return_inverse=True)
        batch = SparseBatch(
            renumbered.int(), batch.token_offsets, batch.sequence_offsets, batch.values
        )
        scores = bag_sum(weight[rows], batch)
        with torch.inference_mode(False), torch.enable_grad():  # whatever the caller's mode
            scores, pairs = scores.clone().requires_grad_(), transitions.clone().requires_grad_()
            chain = Chain(scores, pairs, offsets=batch.sequence_offsets.clone())
            likelihood = inference.log_likelihood(chain, labels[tokens])
            score_ascent, pair_ascent = torch.autograd.grad(
                likelihood.sum(), (scores, pairs), materialize_grads=True
            )
        weight[rows] += rate * shares[rows] * bag_spread(score_ascent, batch, len(rows))
        transitions += rate * transition_shares * pair_ascent
        if decay:
            weight /= 1 + decay * shares
            transitions /= 1 + decay * transition_shares
        likelihoods.append(likelihood.detach())
    return torch.cat(likelihoods)
