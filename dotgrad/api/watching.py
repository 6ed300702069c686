"""Watching a run: the producer sees it, `check` judges it, and the findings are printed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import NoReturn

from dotgrad.base.errors import DotgradError
from dotgrad.model.findings import Finding
from dotgrad.model.graph import Graph
from dotgrad.producer.api import require_torch
from dotgrad.transforms.check import check
from dotgrad.transforms.check.runs import RunJudge
from dotgrad.writers.check import finding_text, summary_text
from dotgrad.writers.style import Style

_CLOSED = (OSError, ValueError, AttributeError)  # What a closed or missing stream raises.


class _LeaveBlock(BaseException):
    """Unwinds the `with` block, past its `except Exception`."""


@contextmanager
def watch(
    *, steps: int | None = None, keep_running: bool = False, ignore: str | Iterable[str] = ()
) -> Iterator[Graph]:
    """Watch the training inside a `with` block, and print what is wrong with it.

    The block is left at the first error. An exception of its own code, autograd's included, is
    raised as ever. The value is empty until then; afterwards it is the graph of one step with the
    whole run attached, for `check`, `report` and `write`.

    Args:
        steps: Leave the block after so many backward calls.
        keep_running: Never leave the block early.
        ignore: As for `check`.
    """
    if steps is not None and steps < 1:
        raise DotgradError(f"steps must be at least 1, not {steps}")
    printer = Printer(Style())
    judge = RunJudge([ignore] if isinstance(ignore, str) else ignore, printer.finding)
    require_torch()
    from dotgrad.producer.watch.session import Session, WatchOptions

    session, graph = Session(judge, WatchOptions(steps, keep_running, _leave_block)), Graph()
    try:
        with suppress(_LeaveBlock), session.watching():
            yield graph
    except BaseException as error:
        session.explain(error)
        raise
    finally:
        session.finish()
        vars(graph).update(vars(session.result()))
        printer.summary(graph)
    session.require_success()


def _leave_block(_caller: FrameType, error: Exception | None) -> NoReturn:
    raise error or _LeaveBlock


class Printer:
    """Writes whole paragraphs to standard error, between the script's own lines."""

    def __init__(self, style: Style, prefix: str = "dotgrad: ") -> None:
        self._style, self._prefix = style, prefix

    def finding(self, finding: Finding) -> None:
        self._say(finding_text(finding, self._style))

    def summary(self, run: Graph) -> None:
        self._say(summary_text(check(run), self._style))

    def _say(self, text: str) -> None:
        """A progress bar of tqdm's is cleared and drawn again. Any other ends at the newline."""
        tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
        with suppress(*_CLOSED):
            sys.stdout.flush()
        with suppress(*_CLOSED), tqdm.external_write_mode(sys.stderr) if tqdm else nullcontext():
            sys.stderr.write(f"\n{self._prefix}{text}")
            sys.stderr.flush()
