"""What `check` says about a graph."""

from __future__ import annotations

from typing import Literal, NamedTuple

from dotgrad.wording import listed

Severity = Literal["info", "warning", "error"]

WORST_FIRST: tuple[Severity, ...] = ("error", "warning", "info")


class Finding(NamedTuple):
    """One problem, however many nodes it touches.

    Attributes:
        where: The module, parameter or op, as a person would name it.
        text: The evidence, and what to do.
        nodes: The nodes that a picture marks; the first is where the problem starts.
        places: Each of the names that `where` stands for.
    """

    rule: str
    severity: Severity
    where: str
    text: str
    nodes: tuple[int, ...] = ()
    places: tuple[str, ...] = ()


class Skip(NamedTuple):
    """Rules that could not run for one reason."""

    rules: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"{listed(self.rules, len(self.rules))}: {self.reason}"
