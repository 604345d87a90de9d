"""L-BFGS against CRFsuite's on the same objective, in one process and in two."""

from __future__ import annotations

import os
import socket
import sys
from unittest.mock import patch

import torch
from measure import format_ratio, format_seconds

from reproduction import tables
from reproduction.bench import Bench, Figures
from reproduction.recipes import LIKE_CRFSUITE

CORPORA = ("conll2000",)
OPTIONS = LIKE_CRFSUITE | {"optimizer": "lbfgs"}
LOOPBACK = "127.0.0.1"


def run(bench: Bench) -> Figures:
    device = bench.device.type if torch.cuda.device_count() > 1 else "cpu"  # a GPU for each
    return {
        "peer": bench.peer("lbfgs", None),
        "one": bench.attempt("one process", lambda: bench.fit(OPTIONS) | bench.command(OPTIONS)),
        "two": bench.attempt(f"two processes, {device}", _under_torchrun, bench, device),
    }


def _under_torchrun(bench: Bench, device: str) -> Figures:
    with socket.create_server((LOOPBACK, 0)) as probe:
        free_port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", LOOPBACK, "--master-port", free_port]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface):
        return bench.command(OPTIONS | {"device": device}, launcher=torchrun)


def show(figures: Figures) -> None:
    peer = figures["peer"]
    runs = [figures["one"], figures["two"], peer]

    def time_and_speed(title: str, key: str) -> tables.Column:
        return (
            title,
            lambda run: f"{format_seconds(run[key])}, {format_ratio(peer[key] / run[key])}",
        )

    print(
        "CoNLL-2000 with observed state weights and l2 = 1. Each stops by its own default rule.\n"
    )
    objectives: list[tables.Column] = [
        ("iterations", lambda run: str(run["epochs"])),
        ("objective", lambda run: f"{run['objective']:,.2f}"),
        (
            "over CRFsuite's",
            lambda run: f"{100 * (run['objective'] / peer['objective'] - 1):+.4f} %",
        ),
    ]
    tables.print_runs(runs, [tables.WEIGHTS, *objectives, tables.F1])
    print("\nTimes and speeds. Fitting runs from indexed data to the final weights.\n")
    times = [
        time_and_speed("fitting", "fitting_seconds"),
        time_and_speed("with reading and features", "work_seconds"),
        time_and_speed("whole process", "process_seconds"),
    ]
    tables.print_runs(runs, [*times, tables.MEMORY])
    print("\nOf several processes, the peak is the largest one's.")
