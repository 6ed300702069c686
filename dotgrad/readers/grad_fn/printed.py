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
from dotgrad.readers.source import Source

LEAF = "AccumulateGrad"
OP_NAME = r"(?:[A-Z_]\w{0,200}?Backward\w{0,100}|AccumulateGrad|CopySlices)\b"
REPR = r"<(?:class ')?(?:\w{1,80}(?:\.|::)){0,9}(\w{1,300})'?(?: object)?(?: at 0x(\w{1,16}))?>"
IS_OP = re.compile(OP_NAME).fullmatch


class Input(NamedTuple):
    """One entry of `next_functions`. Its node is None where the argument needs no gradient."""

    node: PrintedNode | None
    result: int = 0
    inferred: bool = False


@dataclass(eq=False, repr=False)
class PrintedNode:
    """`position` is that of its line."""

    op: str
    position: int
    id: str | None = None
    name: str | None = None
    shape: Shape | None = None
    inputs: list[Input] = field(default_factory=list)


class Dump(NamedTuple):
    """One printout of a graph."""

    roots: list[PrintedNode]
    caveats: list[str]


def graph_of(dump: Dump, source: Source) -> Graph:
    builder = GraphBuilder()
    numbers: dict[PrintedNode, int] = {}
    pending: list[PrintedNode] = []

    def number(printed: PrintedNode) -> int:
        if printed not in numbers:
            node = Node("leaf") if printed.op == LEAF else Node("op", printed.op)
            numbers[printed] = builder.add(node._replace(name=printed.name, shape=printed.shape))
            pending.append(printed)
        return numbers[printed]

    builder.graph.outputs = [number(root) for root in dump.roots]
    while pending:
        printed = pending.pop()
        for slot, (operand, result, inferred) in enumerate(printed.inputs):
            if operand is not None:
                detail = EdgeDetail(slot, inferred, result=result)
                builder.connect(number(operand), numbers[printed], detail)
    builder.graph.caveats = list(dump.caveats)
    if ends := [printed.op for printed in numbers if printed.op != LEAF and not printed.inputs]:
        builder.graph.caveats.append(
            f"the printout does not show the inputs of {counted(len(ends), 'op')}: "
            + listed(sorted(set(ends)))
        )
    if overfull := {printed.op for printed in numbers if _has_too_many_inputs(printed)}:
        builder.graph.caveats.append(
            f"expect wrong edges: {listed(sorted(overfull))} cannot have so many inputs; "
            "was the indentation lost?"
        )
    source.account_for(builder.graph, [printed.position for printed in numbers])
    return builder.build()


def _has_too_many_inputs(printed: PrintedNode) -> bool:
    return len(printed.inputs) > (ops.most_inputs(printed.op) or len(printed.inputs))
