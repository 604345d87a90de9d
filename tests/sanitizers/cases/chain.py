"""Forward-backward and Viterbi."""

from functools import partial

import torch

from crf_torch import functional
from crf_torch.selfcheck import chain_results

TESTS = ["tests/chain"]
LABELS = (1, 31, 32, 33, 65, 300)
SHORT = (5, 0, 1, 3)


def cases():
    yield "chain-many", partial(chain_results, labels=9, lengths=(5, 0, 1, 3, 2) * 7)
    yield "chain-summed", partial(chain_results, labels=20, lengths=SHORT, summed=True)
    for labels in LABELS:
        size = {"labels": labels, "lengths": SHORT if labels < 100 else (3, 0, 1)}
        yield f"chain-{labels}", partial(chain_results, **size)
        yield f"chain-{labels}-per-position", partial(chain_results, **size, per_position=True)
        if labels > 1:
            yield f"chain-{labels}-extreme", partial(chain_results, **size, extreme=True)
    yield "chain-long", partial(chain_results, labels=3, lengths=(1030, 0, 40))
    yield "chain-long-extreme", partial(chain_results, labels=2, lengths=(1030,), extreme=True)
    yield "chain-tiled", tiled_results


def tiled_results(device, dtype):
    """No gradient of the transitions: its thousands of blocks take TSan minutes."""
    scores = torch.randn(1028, 1025, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    emissions, transitions = scores[None, :3], scores[3:]
    marginals = functional.marginals(emissions, transitions)
    return [marginals, *functional.viterbi(emissions, transitions)]
