"""Measuring CPU time and memory, and the row that each comparison reports."""

import subprocess
import sys
import time
from typing import NamedTuple

DOTGRAD = [sys.executable, "-m", "dotgrad"]
# A process inherits its parent's peak memory, so a small one starts each command.
_LAUNCHER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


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
    at_least: float = 0


def of_process(command, runs=3, ok=(0,)):
    """The cheapest of several runs of a whole process, its children included."""
    costs = []
    for _ in range(runs):
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        code, seconds, peak = map(float, subprocess.check_output(launcher).split())
        if code not in ok:
            raise subprocess.CalledProcessError(int(code), command)
        costs.append(Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6))
    return min(costs)


def in_turn(ours, theirs, runs):
    """`of_process` for two commands, run alternately so that a slow spell hits both."""
    pairs = [(of_process(ours, 1), of_process(theirs, 1)) for _ in range(runs)]
    return tuple(map(min, zip(*pairs, strict=True)))


def of_call(function, runs=3):
    """The cheapest of several calls in this process."""
    times = []
    for _ in range(runs):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return Cost(min(times))


def calls_in_turn(ours, theirs, runs):
    """`of_call` for two functions, called alternately."""
    pairs = [(of_call(ours, 1), of_call(theirs, 1)) for _ in range(runs)]
    return tuple(map(min, zip(*pairs, strict=True)))
