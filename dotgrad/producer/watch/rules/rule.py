"""What a rule for runs is made of."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from dotgrad.base.wording import listed
from dotgrad.model.findings import Finding, Severity
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.events import Clip, Step, Update
from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.state import RunState

SURE = 3  # So many times in a row is no accident.


class Message(NamedTuple):
    """The words for one cause. `{names}` in the text stands for the places."""

    rule: str
    severity: Severity
    text: str

    def at(
        self, step: int, line: str | None, places: Iterable[Parameter | str], **details: object
    ) -> RunFinding:
        names = tuple({one if isinstance(one, str) else one.name: None for one in places})
        text = self.text.format(names=listed(names), **details)
        finding = Finding(self.rule, self.severity, "", text, (), names, line, step)
        return RunFinding(finding, (self.text, line))


class Rule:
    """Override what you need. Give a finding that no later step can excuse to `run.judge.add`."""

    def __init__(self, run: RunState) -> None:
        self.run = run

    # These are called as things happen. They may ask for readings, but must not wait for them.

    def before_backward(self, call: BackwardCall) -> None: ...

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None: ...

    def after_update(self, optimizer: torch.optim.Optimizer) -> None: ...

    def at_end(self, *, is_over: bool) -> None:
        """`is_over` if the script has run to its end."""

    def explains(self, error: BaseException) -> bool:
        """Whether this rule has a finding for the error that ended the script."""
        return False

    # These are called in the order of the run, once the numbers have arrived.

    def on_step(self, step: Step) -> None: ...

    def on_clip(self, clip: Clip) -> None: ...

    def on_update(self, update: Update) -> None: ...

    def review(self, *, is_over: bool) -> Iterable[RunFinding]:
        """What holds so far. It replaces what the last review gave."""
        return ()
