"""A process that fits one model after another, so that tests share its start.

Each request is a line of JSON, with the arguments of `fitted`.
"""

import json
import sys
from datetime import timedelta

import torch.distributed as dist

from crf_torch import topics
from tests.topics.chains import planted


def fitted(model="HDP", documents=20, is_scored=True, **options):
    """All that the model has learned."""
    corpus, _ = planted(documents, 15)
    estimator = getattr(topics, model)(**{"sweeps": 7, "random_state": 3} | options)
    estimator.fit(corpus, held_out=corpus if is_scored else None)
    return {
        "topics": estimator.components_.tolist(),
        "documents": estimator.document_topics_.tolist(),
        "history": [record | {"seconds": None} for record in estimator.history_],
    }


def serve(rank, meeting_place):
    group = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{meeting_place}", **group)
    for line in sys.stdin:
        try:
            reply = fitted(**json.loads(line), distributed=True)
        except (ValueError, RuntimeError) as error:
            reply = str(error)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
