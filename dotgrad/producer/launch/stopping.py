"""Stops a script where it is, so that no more of its code runs.

An exception would not do: `finally`, `with` and `atexit` may all save untrained weights over good
ones. So the process ends on the spot, after those parts of Python's exit that are not the script's.
"""

from __future__ import annotations

import gc
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from dotgrad.base.errors import TROUBLE
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.launch.user_code import flush_c_streams

_COMPRESSORS = ("gzip", "bz2", "lzma")  # Their files can be read only once they are closed.
_GRACE = 2.0  # Seconds for a program that the script writes to, such as `tee`.


def stop(conclude: Callable[[], int]) -> NoReturn:
    """End the process after `conclude`, which returns the exit status."""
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
    """From the outermost layer inwards. The methods of the script's own classes are its code."""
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
    """They are killed, since their handlers of SIGTERM are the script's code too."""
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
