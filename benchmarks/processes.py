"""Runs a whole Python process, and measures its time and peak memory."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from typing import Any, NamedTuple

# A child starts with its parent's peak memory, so a small interpreter stands between the two.
LAUNCHER = """
import json, resource, subprocess, sys, time
began = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True)
seconds = time.perf_counter() - began
unit = 1 if sys.platform == "darwin" else 1024
peak = unit * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, peak, done.stdout]))
sys.exit(done.returncode)
"""


class Process(NamedTuple):
    seconds: float
    peak_bytes: int  # of the largest process, if it starts others
    output: str

    @property
    def report(self) -> dict[str, Any]:
        """The JSON object on the last line of the output."""
        return json.loads(self.output.splitlines()[-1])


def run_process(*arguments: object, repeats: int = 1) -> Process:
    """Runs Python with these arguments, and returns the run of median time."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    runs = []
    for _ in range(repeats):
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            raise RuntimeError(f"{shlex.join(command[3:])} failed:\n{finished.stderr}")
        runs.append(Process(*json.loads(finished.stdout)))
    return sorted(runs)[repeats // 2]
