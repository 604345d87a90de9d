"""The manual's code runs, and the benchmark's peers are right."""

import importlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    "page",
    [
        *("layer", "constraints", "inference", "sparse", "optimizers"),
        pytest.param("compile", marks=pytest.mark.slow),
    ],
)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec("\n".join(blocks), {})


def test_the_benchmark_tells_right_results_from_wrong_ones(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark, peers = map(importlib.import_module, ["layer", "layer_peers"])
    batch = benchmark.make_batch((3, 12, 5), torch.device("cpu"))
    loss, decode = peers.loop_loss(batch), peers.loop_viterbi(batch).tolist()
    for transitions, same in ((batch.transitions, True), (batch.transitions.T, False)):
        tasks = peers.ours(batch._replace(transitions=transitions))
        assert benchmark.agree("loss", batch, tasks["loss"](), loss) == same
        assert benchmark.agree("decode", batch, tasks["decode"](), decode) == same
