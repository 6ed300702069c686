"""What `check` says about a graph."""

from __future__ import annotations

from typing import Literal, NamedTuple

from dotgrad.base.wording import listed

Severity = Literal["info", "warning", "error"]

WORST_FIRST: tuple[Severity, ...] = ("error", "warning", "info")


class Finding(NamedTuple):
    """One problem, however many nodes it touches.

    Attributes:
        where: The module, parameter or op, as a person would name it.
        text: The evidence, and what to do.
        nodes: The nodes that a picture marks; the first is where the problem starts.
        places: Each of the names that `where` stands for.
        source: The user's line, as `file:line`.
        step: In a run, the backward call at which it first showed.
    """

    rule: str
    severity: Severity
    where: str
    text: str
    nodes: tuple[int, ...] = ()
    places: tuple[str, ...] = ()
    source: str | None = None
    step: int | None = None

    @property
    def when(self) -> str:
        """For a run, the words that follow `where`, such as `, step 137 (train.py:16)`."""
        if self.step is None:
            return ""
        return f", step {self.step}" + (f" ({self.source})" if self.source else "")


class Skip(NamedTuple):
    """Rules that could not run for one reason."""

    rules: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"{listed(self.rules, len(self.rules))}: {self.reason}"
