"""What the rules for runs and their judge hand each other while a run goes on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dotgrad.model.findings import Finding
from dotgrad.model.graph import Graph


class StepGraph(NamedTuple):
    """The graph of one step. `names` has the run's name for each of its parameters' names."""

    graph: Graph
    number: int
    line: str | None
    names: Mapping[str, str] = {}

    def names_at(self, nodes: Iterable[int]) -> set[str | None]:
        return {self.names.get(self.graph.nodes[node].name or "") for node in nodes}


class RunFinding(NamedTuple):
    """A finding while the run goes on.

    Attributes:
        cause: Equal for findings that are repeats of each other.
        step: The graph that the finding's nodes are of. Without one, its places are run's names.
    """

    finding: Finding
    cause: object
    step: StepGraph | None = None

    def dated(self, step: int) -> RunFinding:
        return self._replace(finding=self.finding._replace(step=step))
