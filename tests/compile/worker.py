"""One of two processes of DistributedDataParallel. Takes a folder and its rank."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from tests.compile.models import K, make_batch, make_layer, seeded

LENGTHS = [(4, 6), (1, 3), (5, 2)]  # for each step and rank; at 1 no transition is used


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.crf = nn.Linear(K, K), make_layer()

    def forward(self, features, tags, mask):
        return self.crf.loss(self.encoder(features.nan_to_num()), tags, mask)


def batch_of(rank, step):
    return make_batch(3, LENGTHS[step][rank], seed=2 * step + rank)[:3]


def train(model, loss_at):
    for step in range(len(LENGTHS)):
        model.zero_grad()
        loss_at(step).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


def main(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(seeded(Model))
    train(model, lambda step: model(*batch_of(rank, step)))
    torch.save(model.module.state_dict(), folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
