"""Ends the work cleanly on a signal, with no child process or temporary file left behind."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subprocess import Popen

INTERRUPTED = 130

# The running children of all threads. Only the main thread receives signals.
children: set[Popen[bytes]] = set()

_TERMINATING = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
_Handler = Callable[[int, Any], object] | signal.Handlers


class _Terminated(BaseException):
    """Runs `finally` blocks, as KeyboardInterrupt does. Its argument is the signal."""


def _raise_terminated(number: int, _frame: object) -> None:
    raise _Terminated(number)


@contextmanager
def cleanup_on_signal() -> Iterator[None]:
    """Delay a SIGTERM or SIGHUP until `finally` blocks have run and `children` are gone.

    A program's own handlers stay in place. Keep the user's code outside, since its `finally`
    blocks would run too.
    """
    try:
        with _handling(_TERMINATING, signal.SIG_DFL, _raise_terminated):
            yield
    except (KeyboardInterrupt, SystemExit, _Terminated) as stop:
        for child in list(children):
            child.kill()
            child.wait()
        if isinstance(stop, _Terminated):
            signal.raise_signal(stop.args[0])
            # The first process of a container ignores the default action.
            raise SystemExit(128 + stop.args[0]) from None
        raise


def on_termination(callback: Callable[[int], None]) -> AbstractContextManager[None]:
    """Call `callback` on a SIGTERM or SIGHUP, which then ends the process as it would have."""

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            callback(number)
        finally:
            signal.raise_signal(number)

    return _handling(_TERMINATING, signal.SIG_DFL, handle)


def exit_on_ctrl_c() -> AbstractContextManager[None]:
    """Exit at once on Ctrl-C. torch ignores KeyboardInterrupt while it imports NumPy."""
    return _handling([signal.SIGINT], signal.default_int_handler, lambda *_: os._exit(INTERRUPTED))


@contextmanager
def _handling(numbers: list[signal.Signals], default: _Handler, new: _Handler) -> Iterator[None]:
    """Use `new` for those of the signals that the program has left at their `default`."""
    is_main = threading.current_thread() is threading.main_thread()
    changed = [each for each in numbers if is_main and signal.getsignal(each) is default]
    try:
        for each in changed:
            signal.signal(each, new)
        yield
    finally:
        for each in changed:
            if signal.getsignal(each) is new:  # The user's code may have set its own.
                signal.signal(each, default)
