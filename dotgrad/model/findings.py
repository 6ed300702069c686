"""What `check` says about a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from dotgrad.model.drawable import Drawable
from dotgrad.wording import counted, listed

if TYPE_CHECKING:
    from dotgrad.model.graph import Graph
    from dotgrad.model.hierarchy import Figure

Severity = Literal["info", "warning", "error"]

WORST_FIRST: tuple[Severity, ...] = ("error", "warning", "info")


class Finding(NamedTuple):
    """One cause of trouble, however many nodes it touches.

    Attributes:
        where: The module, parameter or op, as a person would name it.
        text: The evidence, and what to do.
        nodes: The nodes that a picture marks; the first is where the trouble starts.
    """

    rule: str
    severity: Severity
    where: str
    text: str
    nodes: tuple[int, ...] = ()


class Skip(NamedTuple):
    """Rules that could not run for one reason."""

    rules: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"{listed(self.rules, len(self.rules))}: {self.reason}"


@dataclass(repr=False, eq=False)
class Checkup(Drawable):
    """The findings on a graph, worst first, and what could not be looked at.

    Attributes:
        graph: Of several, the one with the worst finding. Findings on the others have no nodes.
        ignored: How many findings were left out on request.
    """

    graph: Graph
    findings: list[Finding]
    skipped: list[Skip]
    ignored: int
    _draw: Callable[[Checkup], Figure]

    def __repr__(self) -> str:
        return f"<Checkup: {self.summary}>"

    @property
    def summary(self) -> str:
        severities = [finding.severity for finding in self.findings]
        counts = [
            counted(severities.count(each), each, "info" if each == "info" else None)
            for each in WORST_FIRST
            if each in severities
        ]
        parts = [", ".join(counts) or "no findings"]
        if self.ignored:
            parts.append(f"{self.ignored:,} ignored")
        if rules := sum(len(skip.rules) for skip in self.skipped):
            parts.append(f"{counted(rules, 'rule')} could not run")
        return "; ".join(parts)

    def fails(self, severity: Severity = "warning") -> bool:
        """Whether any finding is at least that severe."""
        failing = WORST_FIRST[: WORST_FIRST.index(severity) + 1]
        return any(finding.severity in failing for finding in self.findings)

    @cached_property
    def figure(self) -> Figure:
        """The folded graph, with the findings marked."""
        return self._draw(self)
