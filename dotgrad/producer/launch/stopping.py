"""Stopping a script in its middle, whatever it catches.

    try:
        loss.backward()
    except:                    would swallow an exception
        continue
    finally:                   would save untrained weights over trained ones
        torch.save(...)

Raising an exception is preferred, since `with` blocks then close their files. That is done only
where no handler would catch it. Otherwise the process ends on the spot.
"""

from __future__ import annotations

import ast
import linecache
import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from dotgrad.base.progress import log
from dotgrad.producer.frames import callers

TROUBLE = 2
_HANDLERS = "so that the script's except and finally blocks do not run"


class StopScript(BaseException):
    """Unwinds the script, past its `except Exception`. dotgrad calls `mark_caught` on it."""

    def __init__(self, if_swallowed: Callable[[], None]) -> None:
        self.mark_caught = weakref.finalize(self, if_swallowed).detach


def stop(caller: FrameType, conclude: Callable[[], int]) -> NoReturn:
    """Leave the script, which stands at `caller`. See `halt` for `conclude`."""
    if any(map(_would_handle_anything, callers(caller))):
        halt(conclude, _HANDLERS)
    raise StopScript(if_swallowed=lambda: halt(conclude, _HANDLERS))


def _would_handle_anything(frame: FrameType) -> bool:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return False
    return any(
        node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        and (node.finalbody or any(map(_catches_all, node.handlers)))
        for node in ast.walk(tree)
        if isinstance(node, ast.Try)
    )


def _catches_all(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or "BaseException" in ast.unparse(handler.type)


def halt(conclude: Callable[[], int], why: str | None = None) -> None:
    """End the process on the spot, after `conclude`, which returns the exit status."""
    if why is not None:
        log.info(f"ending the process, {why}")
    status = conclude()
    for worker in multiprocessing.active_children():
        worker.terminate()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()  # type: ignore[union-attr]
    os._exit(status)
