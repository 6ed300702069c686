"""Handles standard streams that are closed, cannot be written, or are a Windows console."""

from __future__ import annotations

import os
import sys
from typing import TextIO

_VIRTUAL_TERMINAL_PROCESSING = 4


def reserve_closed_streams() -> None:
    """Open the null device for each. Otherwise the next file would get its descriptor."""
    # In the wrong direction, so that reading input or writing a result still fails.
    modes = os.O_WRONLY, os.O_RDONLY, os.O_WRONLY
    for stream, mode in zip((sys.stdin, sys.stdout, sys.stderr), modes, strict=True):
        if stream is None:
            os.set_inheritable(os.open(os.devnull, mode), True)
    if sys.stderr is None:
        sys.stderr = open(2, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115


def flush_or_discard(stream: TextIO | None) -> None:
    """Drop what cannot be written, or Python fails on it again and exits with status 120."""
    if stream is not None and not stream.closed:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def takes_escape_codes(terminal: TextIO) -> bool:
    """The classic Windows console shows them as text, unless this can turn them on."""
    if sys.platform == "win32":
        try:
            import ctypes
            import msvcrt

            kernel, mode = ctypes.windll.kernel32, ctypes.c_ulong()
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(terminal.fileno()))
            return bool(
                kernel.GetConsoleMode(handle, ctypes.byref(mode))
                and kernel.SetConsoleMode(handle, mode.value | _VIRTUAL_TERMINAL_PROCESSING)
            )
        except (ImportError, AttributeError, OSError):
            return False
    return True
