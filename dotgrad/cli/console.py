"""Standard error: notes, the progress line, and error messages."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import click

from dotgrad.base.errors import TROUBLE, DotgradError
from dotgrad.base.progress import current_activity, log
from dotgrad.base.signals import INTERRUPTED
from dotgrad.base.wording import printable
from dotgrad.cli.streams import flush_or_discard, takes_escape_codes

_PIPE_CLOSED = 141
_QUIET_SECONDS = 2.0
_ERASE_LINE = "\r\x1b[K"


def _note_debug(ctx: click.Context, _option: click.Parameter, value: bool) -> None:
    ctx.meta["debug"] = value or ctx.meta.get("debug", False)


DEBUG = click.Option(
    ["--debug"],
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_note_debug,
    help="Show the traceback of an error.",
)


def allows_color(stream: TextIO | None) -> bool:
    """Whether colour and progress may be shown on `stream`."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream is not None and stream.isatty() and not plain and takes_escape_codes(stream)


class _Console(logging.Handler):
    """Prints log records, and keeps a progress line beneath them once work gets long."""

    def __init__(self) -> None:
        super().__init__()
        self._allows_color = allows_color(sys.stderr)
        self._lock = threading.Lock()
        self._progress_shown = False
        self._done = threading.Event()
        if self._allows_color:
            threading.Thread(target=self._show_progress, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        heading = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        self.say(record.getMessage(), heading)

    def say(self, message: str, heading: str = "") -> None:
        text = "\n".join(map(printable, message.split("\n")))
        if heading and self._allows_color:
            heading = click.style(heading, fg="red" if "error" in heading else "yellow", bold=True)
        with self._lock, suppress(OSError):
            self._erase_progress()
            click.echo(heading + text, err=True)

    def stop_progress(self) -> None:
        with self._lock:
            self._done.set()
            self._erase_progress()

    def _show_progress(self) -> None:
        start = time.monotonic()
        self._done.wait(_QUIET_SECONDS)
        while not self._done.is_set():
            with self._lock:
                if current_activity() and not self._done.is_set():
                    line = f"{printable(current_activity())[:60]}… {time.monotonic() - start:.0f} s"
                    click.echo(_ERASE_LINE + line, err=True, nl=False)
                    self._progress_shown = True
                else:
                    self._erase_progress()
            self._done.wait(0.25)

    def _erase_progress(self) -> None:
        if self._progress_shown:
            click.echo(_ERASE_LINE, err=True, nl=False)
            self._progress_shown = False


def stop_progress() -> None:
    """Clear the progress line for good, before a result goes to the same terminal."""
    for handler in log.handlers:
        if isinstance(handler, _Console):
            handler.stop_progress()


@contextmanager
def errors_reported(ctx: click.Context) -> Iterator[None]:
    """Run a command so that whatever goes wrong ends in a message and an exit code."""
    console = _Console()
    level, propagate = log.level, log.propagate
    log.addHandler(console)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    except (click.ClickException, click.Abort, click.exceptions.Exit):
        raise
    except (Exception, KeyboardInterrupt) as error:
        flush_or_discard(sys.stdout)
        # An import that Ctrl-C cuts short can raise another error in its place.
        if any(isinstance(each, KeyboardInterrupt) for each in (error, error.__context__)):
            console.say("interrupted")
            ctx.exit(INTERRUPTED)
        if isinstance(error, BrokenPipeError):
            ctx.exit(_PIPE_CLOSED)
        if ctx.meta.get("debug"):
            traceback.print_exc()
        console.say(_message_for(error), "error: ")
        ctx.exit(TROUBLE)
    finally:
        console.stop_progress()
        log.removeHandler(console)
        log.setLevel(level)
        log.propagate = propagate


def _message_for(error: BaseException) -> str:
    if isinstance(error, DotgradError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory while {current_activity()}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or current_activity()}: {error.strerror}"
    return f"dotgrad has a bug ({type(error).__name__}: {error}); --debug shows where"
