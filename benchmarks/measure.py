"""Measuring CPU time and memory, and the row that each comparison reports."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

DOTGRAD = [sys.executable, "-m", "dotgrad"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float | None = None

    def __str__(self):
        memory = "" if self.megabytes is None else f", {self.megabytes:,.0f} MB"
        return f"{self.seconds:.3g} s{memory}"


class Row(NamedTuple):
    """dotgrad beside a peer. `at_most` is the target for the ratio of their CPU times."""

    work: str
    ours: Cost
    peer: str
    theirs: Cost
    at_most: float


def of_process(command, runs=3, ok=(0,)):
    """The cheapest of several runs of a whole process, its children included."""
    costs = []
    for _ in range(runs):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), **quiet)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in ok:
            raise subprocess.CalledProcessError(process.returncode, command)
        unit = 1 if sys.platform == "darwin" else 1024
        costs.append(Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6))
    return min(costs)


def of_call(function, runs=3):
    """The cheapest of several calls in this process."""
    times = []
    for _ in range(runs):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return Cost(min(times))
