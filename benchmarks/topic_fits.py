"""The splits and fits that topics.py measures. As a script, it is a worker under torchrun."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import measure
import numpy as np
import torch
import torch.distributed as dist
from processes import run_process
from scipy import sparse

from crf_torch.topics import HDP, hold_out, read_uci

Matrix = sparse.csr_array
Split = tuple[Matrix, Matrix]  # the kept tokens, and the held-out ones
Settings = dict[str, Any]
History = list[dict[str, Any]]

LOOPBACK = "127.0.0.1"


@cache
def read_counts(folder: Path) -> Matrix:
    return read_uci(folder / "docword.txt.gz")[0]


@cache
def fixed_split(folder: Path) -> Split:
    return hold_out(read_counts(folder), 0.1, random_state=0)


def folds_of(counts: Matrix, folds: int) -> Iterator[Split]:
    """Shuffles each document's tokens and deals them round the folds; each is held out once."""
    entries = counts.tocoo()
    rows, words = np.repeat(entries.row, entries.data), np.repeat(entries.col, entries.data)
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), rows))
    for fold in range(folds):
        own = order[fold::folds]
        held = Matrix((np.ones(len(own), counts.dtype), (rows[own], words[own])), counts.shape)
        yield counts - held, held


def warm_up() -> None:
    """Builds or loads the native sampler, which no measurement should include."""
    HDP(sweeps=2).fit([["a", "b"], ["b", "c"]])


def history_of(folder: Path, settings: Settings) -> History:
    kept, held = fixed_split(folder)
    return HDP(**settings).fit(kept, held_out=held).history_


def histories_on_processes(folder: Path, runs: Sequence[Settings]) -> list[History]:
    """One launch of two processes makes all the fits, in turn."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", LOOPBACK, "--master-port", port]
    return run_process(*torchrun, __file__, folder, json.dumps(runs)).report["histories"]


def prepare_fit(counts: Matrix, sweeps: int) -> measure.Call:
    """For `measure.peak_host_bytes`."""
    warm_up()
    return partial(HDP(sweeps=sweeps, random_state=0).fit, counts)


def work(folder: Path, runs: Sequence[Settings]) -> None:
    torch.set_num_threads(1)
    warm_up()
    # Otherwise gloo goes by the host's name, which may not lead back here.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo")
    histories = [history_of(folder, settings | {"distributed": True}) for settings in runs]
    if dist.get_rank() == 0:
        print(json.dumps({"histories": histories}))
    dist.destroy_process_group()


if __name__ == "__main__":
    work(Path(sys.argv[1]), json.loads(sys.argv[2]))
