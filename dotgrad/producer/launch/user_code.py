"""Contexts for running the user's code, which handle its imports, prints and errors."""

from __future__ import annotations

import ctypes
import io
import linecache
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

from dotgrad.base.errors import DotgradError
from dotgrad.producer.frames import user_frames
from dotgrad.producer.interpreter import warning_filter


class UserCodeError(DotgradError):
    """The user's code raised. The message is a traceback of the user's own frames."""


@contextmanager
def silenced() -> Iterator[None]:
    """Hide what a trial prints, warns and logs."""
    logging.disable()
    try:
        hidden = io.StringIO()
        with redirect_stdout(hidden), redirect_stderr(hidden), warning_filter("ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def reported(doing: str, advice: str = "") -> Iterator[None]:
    """Turn an exception of the user's code into a `UserCodeError` that says what was being done."""
    try:
        yield
    except (DotgradError, BrokenPipeError):
        raise
    except Exception as error:
        lines = [*user_frames(error).format(), *traceback.format_exception_only(error), advice]
        raise UserCodeError(f"{doing} failed:\n{''.join(lines).rstrip()}") from error


@contextmanager
def as_program(argv: Sequence[str], folders: Sequence[str]) -> Iterator[None]:
    """Give the code its own command line, and let it import from `folders`."""
    before = sys.argv, sys.path[:]
    sys.argv = list(argv)
    sys.path[:0] = folders
    try:
        yield
    finally:
        sys.argv, sys.path[:] = before


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Keep standard output for the result, also from C code and child processes."""
    stdout, original = sys.stdout or sys.stderr, os.dup(1)  # A closed stream is None.
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        flush_c_streams()
        os.dup2(original, 1)
        os.close(original)


def flush_c_streams() -> None:
    with suppress(OSError, TypeError):  # Windows has no such handle to its C library.
        ctypes.CDLL(None).fflush(None)


def user_lines(error: BaseException | None) -> list[int]:
    """The numbers of the user's lines in a traceback, outermost first."""
    return [frame.lineno or 0 for frame in user_frames(error)]


def failing_lines(error: BaseException) -> str:
    """The user's lines in a traceback, each with those around it, as a call may be split."""
    return "".join(
        linecache.getline(frame.filename, (frame.lineno or 0) + step)
        for frame in user_frames(error)
        for step in (-1, 0, 1)
    )
