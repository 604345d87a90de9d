"""Two processes, on gloo over the loopback interface, sample just as two threads do."""

import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from click.testing import CliRunner

from crf_torch.cli import main
from crf_torch.topics import HDP
from tests.cli.test_workers import ENVIRONMENT, torchrun
from tests.topics.chains import planted
from tests.topics.worker import fitted

RESTLESS = {"alpha": 3.0, "gamma": 8.0, "burn_in": 2, "evaluate_every": 3}


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    """Has each process fit a model, the second with `other` options, and gives their replies."""
    store, processes = tmp_path_factory.mktemp("pair") / "store", []

    def fit(options, other=None):
        for process, request in zip(processes, [options, options | (other or {})], strict=True):
            print(json.dumps(request), file=process.stdin, flush=True)
        return [json.loads(process.stdout.readline()) for process in processes]

    with ExitStack() as stack:
        for rank in "01":
            command = [sys.executable, "-m", "tests.topics.worker", rank, store]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, env=ENVIRONMENT, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield fit


@pytest.mark.parametrize("merge", ["copies", "changes"])
@pytest.mark.parametrize(
    "options",
    [
        RESTLESS | {"initial_topics": 3},
        RESTLESS | {"initial_topics": None, "merge_every": 3},
        RESTLESS | {"initial_topics": 200, "n_jobs": 2},
        {"initial_topics": 1, "alpha": 1e3, "gamma": 1e3},
        {"initial_topics": None, "documents": 1},
        {"model": "LDA", "n_components": 5},
    ],
    ids=["scattered", "seated", "narrowing on threads", "widening", "an idle process", "lda"],
)
def test_processes_give_the_model_of_as_many_threads(together, options, merge):
    options = options | {"merge": merge}
    expected = fitted(**options | {"n_jobs": 2 * options.get("n_jobs", 1)})
    assert together(options) == [expected, expected]


def test_the_first_seed_is_everyones(together):
    assert together({}, {"random_state": None}) == [fitted(n_jobs=2)] * 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"documents": 21}, "differ in the data"),
        ({"sweeps": 8}, "differ in sweeps (7 and 8)"),
        ({"merge": "changes"}, "differ in merge (copies and changes)"),
        ({"merge_every": 2}, "differ in merge_every (1 and 2)"),
        ({"n_jobs": 2}, "differ in threads (1 and 2)"),
        ({"beta": 0.7}, "differ in concentrations"),
        ({"model": "LDA"}, "differ in concentrations"),
        ({"is_scored": False}, "differ in the evaluation"),
        ({"beta": -1}, "beta must be a number"),
        ({"documents": 0}, "no words to learn from"),
    ],
)
def test_a_mistake_is_refused_by_every_process(together, other, message):
    for reply in together({}, other):
        assert message in reply
    first, second = together({"sweeps": 1})  # and they are still in step
    assert first == second and first["topics"]


@pytest.mark.slow
def test_the_command_under_torchrun_gives_the_model_of_two_threads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = planted(40, 20)[0].toarray()
    words = np.array([f"word{chr(ord('a') + number)}" for number in range(counts.shape[1])])
    (tmp_path / "text").write_text("".join(" ".join(words.repeat(row)) + "\n" for row in counts))
    line = "topics text --sweeps 25 --merge changes --json"
    job = torchrun(f"{line} --threads 1 -o processes")
    printed, said = job.communicate()
    assert job.returncode == 0 and said.count("in each of 2 processes") == 1, said
    alone = CliRunner().invoke(main, f"{line} --threads 2 -o threads", catch_exceptions=False)
    assert json.loads(printed) | {"seconds": 0} == json.loads(alone.stdout) | {"seconds": 0}
    assert np.array_equal(HDP.load("processes").components_, HDP.load("threads").components_)
