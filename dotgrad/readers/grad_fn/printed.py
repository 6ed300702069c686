"""Printed autograd nodes, and the graph that they make once their nesting is known."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail, Graph
from dotgrad.model.node import Node, Shape
from dotgrad.model.paths import reached
from dotgrad.readers.source import Source

LEAF = "AccumulateGrad"
OP_NAME = r"(?:[A-Z_]\w{0,200}?Backward\w{0,100}|AccumulateGrad|CopySlices)\b"
REPR = re.compile(
    r"<(?:class ')?(?:\w{1,80}(?:\.|::)){0,9}(\w{1,300})'?(?: object)?(?: at 0x(\w{1,16}))?>"
)
IS_OP = re.compile(OP_NAME).fullmatch
NOT_SHARED = "a node that is used twice appears twice, because the printout has no reliable ids"
UNCONNECTED = "these ops are not connected to the graph, so they are left out: {}"


@dataclass(eq=False, repr=False)
class PrintedNode:
    """One place where a node is printed.

    Attributes:
        position: That of its line.
        inputs: Its `next_functions`, with None where an argument needs no gradient.
        result: Which of its results the op above takes.
        is_guessed: The text does not say which op takes it.
    """

    op: str
    position: int
    id: str | None = None
    result: int = 0
    is_guessed: bool = False
    name: str | None = None
    shape: Shape | None = None
    inputs: list[PrintedNode | None] = field(default_factory=list)

    def can_take(self, count: int) -> bool:
        """Whether an op of this kind can have so many inputs."""
        return count <= (ops.most_inputs(self.op) or count)


def walk(roots: list[PrintedNode]) -> list[PrintedNode]:
    """The roots and all nodes below them."""
    return list(reached(roots, lambda node: filter(None, node.inputs)))


class Dump(NamedTuple):
    """One printout of a graph."""

    roots: list[PrintedNode]
    caveats: list[str]

    def graph(self, source: Source) -> Graph:
        builder = GraphBuilder()
        graph = builder.graph
        numbers = {}
        for each in walk(self.roots):
            node = Node("leaf") if each.op == LEAF else Node("op", each.op)
            numbers[each] = builder.add(node._replace(name=each.name, shape=each.shape))
        for each, number in numbers.items():
            for slot, operand in enumerate(each.inputs):
                if operand is not None:
                    detail = EdgeDetail(slot, operand.is_guessed, result=operand.result)
                    builder.connect(numbers[operand], number, detail)
        graph.outputs, graph.caveats = [numbers[root] for root in self.roots], self.caveats
        if ends := [each.op for each in numbers if each.op != LEAF and not each.inputs]:
            graph.caveats.append(
                f"the printout does not show the inputs of {counted(len(ends), 'op')}: "
                + listed(sorted(set(ends)))
            )
        if overfull := {each.op for each in numbers if not each.can_take(len(each.inputs))}:
            graph.caveats.append(
                f"expect wrong edges: {listed(sorted(overfull))} cannot have so many inputs; "
                "was the indentation lost?"
            )
        source.account_for(graph, [each.position for each in numbers])
        return builder.build()
