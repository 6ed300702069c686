"""Runs a script or a module as `python` would, and stops it on request."""

from __future__ import annotations

import gc
import io
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, NoReturn

from dotgrad.base.errors import TROUBLE, DotgradError
from dotgrad.base.progress import working_on
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.launch.user_code import as_program, flush_c_streams

_COMPRESSORS = ("gzip", "bz2", "lzma")  # Their files can be read only once they are closed.
_GRACE = 2.0  # Seconds for a program that the script writes to, such as `tee`.


class Script(NamedTuple):
    name: str
    args: Sequence[str] = ()
    is_module: bool = False

    def require(self) -> None:
        """Raise if it is not there. This runs none of its code."""
        if not self.is_module:
            if not Path(self.name).is_file():
                raise DotgradError("there is no such script", file=self.name)
            return
        with as_program(sys.argv, [str(Path.cwd())]):
            package = self.name.partition(".")[0]
            if not package.isidentifier() or (package != "__main__" and find_spec(package) is None):
                raise DotgradError("there is no such module", file=self.name)

    def run(self) -> None:
        working_on("")  # The script may print to the terminal that shows the progress line.
        folder = Path.cwd() if self.is_module else Path(self.name).resolve().parent
        with as_program([self.name, *self.args], [str(folder)]):
            if self.is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(self.name), run_name="__main__")  # noqa: PTH100


def stop(conclude: Callable[[], int]) -> NoReturn:
    """Call `conclude` for the exit status, and end the process without running more of the script.

    An exception would not do: `finally`, `with` and `atexit` may all save untrained weights over
    good ones. So only those parts of Python's exit are done that are not the script's code.
    """
    status = TROUBLE
    try:
        status = conclude()
    finally:
        end_process(status)


def end_process(status: int) -> NoReturn:
    try:
        gc.unfreeze()  # Frozen objects cannot be found.
        _flush_files()
        _end_workers()
    finally:
        os._exit(status)


def _flush_files() -> None:
    """Flush open files, outermost layer first. The script's own classes are left out."""
    texts = [sys.stdout, sys.stderr, *live_objects(io.TextIOWrapper)]
    layers = [
        one for one in live_objects(io.BufferedIOBase) if type(one).__module__ in _COMPRESSORS
    ]
    buffers = [*live_objects(io.BufferedWriter), *live_objects(io.BufferedRandom)]
    for files, method in ((texts, "flush"), (layers, "close"), (buffers, "flush")):
        for file in files:
            with suppress(Exception):  # It may be closed or missing, or its disk full.
                getattr(file, method)()
    flush_c_streams()


def _end_workers() -> None:
    """Kill child processes. SIGTERM would run their handlers, which are the script's code."""
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A data loader raises when a worker dies.
    # A pool's thread would replace its workers.
    multiprocessing.process.BaseProcess.start = lambda self: threading.Event().wait()  # type: ignore
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    for program in live_objects(subprocess.Popen):
        with suppress(OSError, AttributeError, subprocess.TimeoutExpired):
            program.stdin.close()  # type: ignore[union-attr]
            program.wait(_GRACE)
        with suppress(OSError, AttributeError):
            program.kill()
            program.wait()
