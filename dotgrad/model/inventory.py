"""What `info` finds in a file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dotgrad.base.wording import counted
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph


class Entry(NamedTuple):
    """One graph. Others are referred to by their number in the file, from 1, as in `IN#2`.

    Attributes:
        parameters: The number of elements in the parameters whose shape is known.
        depth: The ops on the longest path; None if the graph has a cycle or no direction.
        common_ops: Each op's short name with its count, commonest first.
        recorded: What at least one node records, such as "shapes".
        backward_of: The forward graph that this one differentiates, judged by their titles.
        repeats: The first graph in which `diff` finds no change from this one.
    """

    graph: Graph
    ops: int
    leaves: int
    parameters: int
    depth: int | None
    common_ops: list[tuple[str, int]]
    recorded: list[str]
    backward_of: int | None = None
    repeats: int | None = None


@dataclass(repr=False)
class Inventory(Drawable):
    """A summary of each graph of a file."""

    graphs: list[Entry]

    def __repr__(self) -> str:
        return f"<Inventory of {counted(len(self.graphs), 'graph')}>"
