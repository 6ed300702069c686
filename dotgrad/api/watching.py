"""`dotgrad.watch`, and the printing of a run's findings as they occur."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NoReturn

from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.model.checkup import Checkup
from dotgrad.model.findings import WORST_FIRST, Finding, Severity
from dotgrad.model.graph import Graph
from dotgrad.producer.api import require_torch
from dotgrad.transforms.check import check
from dotgrad.writers.check import finding_text, summary_text
from dotgrad.writers.style import Style

_CLOSED = (OSError, ValueError, AttributeError)  # What a closed or missing stream raises.


class _LeaveBlock(BaseException):
    """Unwinds the `with` block, past its `except Exception`."""


@contextmanager
def watch(
    *,
    steps: int | None = None,
    keep_running: bool = False,
    stop_on: Severity | None = None,
    ignore: str | Iterable[str] = (),
) -> Iterator[Graph]:
    """Watch the training inside a `with` block, and print what is wrong with it.

    The block runs and raises as it would alone. The graph that `with` gives is empty until the
    block ends. It then holds one step and the run's history, for `check`, `report` and `write`.

    Args:
        steps: Leave the block after so many backward calls.
        keep_running: Let the block run on after those, unwatched.
        stop_on: Raise a `DotgradError` out of the block at the first finding that is this severe.
        ignore: As for `check`.
    """
    if steps is not None and steps < 1:
        raise DotgradError(f"steps must be at least 1, not {steps}")
    if stop_on is not None:
        require_choice("stop_on", stop_on, WORST_FIRST)
    require_torch()
    from dotgrad.producer.watch.judge import RunJudge
    from dotgrad.producer.watch.session import Session, WatchOptions

    file = getattr(sys.modules.get("__main__"), "__file__", None)  # A notebook has none.
    options = WatchOptions(steps, keep_running, stop_on, _leave, file and Path(file).name)
    printer, graph = Printer(), Graph()
    session = Session(RunJudge(ignore, printer.finding), options)
    try:
        with session.watching():
            yield graph
    except _LeaveBlock:
        pass
    except BaseException as error:
        session.explain(error)
        raise
    finally:
        session.finish()
        vars(graph).update(vars(session.result()))
        checkup = printer.summary(graph)
    session.require_steps()
    if stop_on is not None and checkup.fails(stop_on):
        worst = checkup.findings[0]
        raise DotgradError(
            f"{worst.severity}[{worst.rule}] {worst.where}{worst.when}: {worst.text}"
        )


def _leave() -> NoReturn:
    raise _LeaveBlock


class Printer:
    """Writes whole paragraphs to standard error, between the script's own lines."""

    def __init__(self, prefix: str = "dotgrad: ", *, color: bool = False) -> None:
        self._prefix, self._style = prefix, Style(color=color)

    def finding(self, finding: Finding) -> None:
        self._say(finding_text(finding, self._style))

    def summary(self, run: Graph) -> Checkup:
        checkup = check(run)
        self._say(summary_text(checkup, self._style))
        return checkup

    def _say(self, text: str) -> None:
        """A tqdm progress bar is cleared and drawn again. Any other is ended with a newline."""
        tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
        with suppress(*_CLOSED):
            sys.stdout.flush()
        with suppress(*_CLOSED), tqdm.external_write_mode(sys.stderr) if tqdm else nullcontext():
            sys.stderr.write(f"\n{self._prefix}{text}")
            sys.stderr.flush()
