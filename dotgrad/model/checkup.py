"""The result of `check`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from dotgrad.base.wording import counted
from dotgrad.model.drawable import Drawable
from dotgrad.model.findings import WORST_FIRST, Finding, Severity, Skip
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure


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
        if run := self.graph.run:
            parts[0] += f" in {counted(run.steps, 'step')}"
            parts = parts if run.steps or counts else ["no step was seen"]
            parts += [f"the run {run.ending}"] if run.ending else []
        elif self.graph.facts.recorded and not self.fails():
            parts[0] += (
                " in this one step; the other steps were not seen (`dotgrad watch` sees all)"
            )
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
