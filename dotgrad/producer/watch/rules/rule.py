"""The base class of the rules for runs."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType

import torch

from dotgrad.base.wording import listed
from dotgrad.model.findings import Finding, Severity
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.state import Clip, RunState, Step, Update

SURE = 3  # A fault must repeat this many times in a row before it is reported.

CodeLine = str | None  # Such as `train.py:12`.
Subjects = Iterable[Parameter | str]


class Rule:
    """Set `name`, and override the methods that the rule needs."""

    name: str
    severity: Severity = "warning"

    def __init__(self, run: RunState) -> None:
        self.run = run

    def finding(
        self, step: int, line: CodeLine, places: Subjects, text: str, kind: str = ""
    ) -> RunFinding:
        """Make a finding. Of those with the same line and `kind`, only the first is kept."""
        finding = Finding(self.name, self.severity, "", text, (), _names(places), line, step)
        return RunFinding(finding, (type(self), line, kind))

    def report(self, step: int, line: CodeLine, places: Subjects, text: str) -> None:
        """Report a finding at once, without waiting for more steps."""
        self.run.judge.add(self.finding(step, line, places, text))

    # These are called as things happen. They may ask for readings, but must not wait for them.

    def before_backward(self, call: BackwardCall) -> None: ...

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None: ...

    def after_update(self, optimizer: torch.optim.Optimizer) -> None: ...

    def before_eval(self, module: torch.nn.Module, caller: FrameType) -> None: ...

    def at_end(self, *, is_over: bool) -> None:
        """Called when watching ends. `is_over` is true if the script has run to its end."""

    def explains(self, error: BaseException) -> bool:
        """Whether this rule has a finding for the error that ended the script."""
        return False

    # These are called in the order of the run, once the numbers have arrived.

    def on_step(self, step: Step) -> None: ...

    def on_clip(self, clip: Clip) -> None: ...

    def on_update(self, update: Update) -> None: ...

    def review(self, *, is_over: bool) -> Iterable[RunFinding]:
        """Return the findings that hold so far. They replace those of the last review."""
        return ()


def named(places: Subjects) -> str:
    """Return a text such as `0.weight, 0.bias, 2.weight and 3 more`."""
    return listed(_names(places))


def _names(places: Subjects) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one if isinstance(one, str) else one.name for one in places))
