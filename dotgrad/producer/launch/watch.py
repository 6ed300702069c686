"""Runs a script for `dotgrad watch`, and reports on the run however the script ends."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType

from dotgrad.base.errors import TROUBLE, DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.base.signals import on_termination
from dotgrad.model.findings import Severity
from dotgrad.model.graph import Graph
from dotgrad.producer import ranks
from dotgrad.producer.frames import is_own_file
from dotgrad.producer.launch.script import Script, stop
from dotgrad.producer.watch.judge import RunJudge
from dotgrad.producer.watch.session import Session, WatchOptions

_SAVE_EVERY = 60.0  # Seconds, or a hundred times as long as saving takes.


class ScriptWatch:
    """One watched run of a script.

    Args:
        save: Stores the run so far. It is called now and then, since the process may be killed.
        conclude: Prints the summary of the finished run, and returns the exit status.
    """

    def __init__(
        self,
        script: Script,
        judge: RunJudge,
        steps: int | None,
        keep_running: bool,
        stop_on: Severity | None,
        save: Callable[[Graph], None] | None,
        conclude: Callable[[Graph], int],
    ) -> None:
        options = WatchOptions(
            steps,
            keep_running,
            stop_on,
            partial(stop, self._finish),
            script.name if script.is_module else Path(script.name).name,
            self._save_if_due,
        )
        self._session = Session(judge, options)
        self._script, self._save, self._conclude = script, save, conclude
        self._next_save = 0.0
        self._process = os.getpid()

    def run(self) -> int:
        """Returns the exit status."""
        self._script.require()
        status = 0
        try:
            with on_termination(self._terminated), self._session.watching():
                self._script.run()
        except SystemExit as end:
            if end.code:
                self._finish(f"exited with status {end.code}"[:100])
                raise
        except KeyboardInterrupt as interrupt:
            self._session.explain(interrupt)
            self._finish()
            raise
        except Exception as error:
            _show_traceback(error)
            status = 0 if self._session.explain(error) else TROUBLE
        return max(self._finish(), status)

    def _terminated(self, number: int) -> None:
        if os.getpid() == self._process:
            self._finish(f"was ended by {signal.Signals(number).name}")

    def _save_if_due(self) -> None:
        if self._save is not None and (start := time.monotonic()) >= self._next_save:
            with suppress(DotgradError):  # The final save reports it. The run must go on.
                self._save(self._session.result("was still going when this was written"))
            working_on("")
            now = time.monotonic()
            self._next_save = now + max(_SAVE_EVERY, 100 * (now - start))

    def _finish(self, ending: str | None = None) -> int:
        if os.getpid() != self._process:  # The script has forked.
            return 0
        self._session.finish(ending)
        run = self._session.result()
        status = self._conclude(run)
        try:
            if self._save is not None:
                self._save(run)
            self._session.require_steps()
        except DotgradError as error:
            log.error(str(error))
            status = TROUBLE
        if run.run and run.run.ending:
            ranks.wait_for_other_ranks(seconds=5)
        return TROUBLE if self._session.has_failed else status


def _show_traceback(error: Exception) -> None:
    """Print it as Python would have, without dotgrad's frames."""
    entries, entry, shown = [], error.__traceback__, None
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        if not is_own_file(entry.tb_frame.f_code.co_filename):
            shown = TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    sys.excepthook(type(error), error.with_traceback(shown), shown)
