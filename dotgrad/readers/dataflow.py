"""What TorchScript and torch.fx share: statements that each name a value, and use earlier names.

    %y : Tensor = aten::mul(%a, %b)
    %5 : Tensor = aten::relu_(%y)
    return (%y)

An in-place op does not rename its value. Read by name, this graph would return the product, and the
ReLU would lead nowhere. So a name is read from the op that last wrote to its storage.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import Edge, EdgeDetail
from dotgrad.model.node import Node
from dotgrad.readers.lines import TextLine

_WRITES = re.compile(r"\w*[^\W_]_|__i(?:and|x?or|[lr]shift)__|append|extend|insert|_?set_?item")
_VIEWS = re.compile(r"select|slice|narrow|diagonal|view(?:_as)?|(?:un)?squeeze|t|transpose|permute")


class NodeResult(NamedTuple):
    """One result of a node."""

    node: int
    result: int = 0


class Use(NamedTuple):
    """A value that an op takes. `slot` is the position of the argument that holds it."""

    value: NodeResult
    inferred: bool = False
    slot: int = 0
    label: str | None = None


class Dataflow:
    """The nodes of one printed graph, as far as it has been read.

    Attributes:
        uses: For each node, what it takes.
        values: By name, each value; None for one that is no node, such as a size.
        undefined: The names that were used without being defined.
        subgraphs: The names of other graphs that this one calls.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.uses: list[list[Use]] = []
        self.values: dict[str, NodeResult | None] = {}
        self.undefined: list[str] = []
        self.subgraphs: list[str] = []
        # A storage is identified by the first value that it held.
        self._storages: dict[NodeResult, NodeResult] = {}
        self._view_bases: dict[NodeResult, NodeResult] = {}
        self.last_writers: MutableMapping[NodeResult, NodeResult] = {}

    def add(self, node: Node, uses: Iterable[Use] = ()) -> NodeResult:
        self.nodes.append(node)
        self.uses.append(list(uses))
        return NodeResult(len(self.nodes) - 1)

    def use(self, value: NodeResult, slot: int = 0, label: str | None = None) -> Use:
        """A use of the latest content of `value`."""
        storage = self._storages.get(value, value)
        latest = self.last_writers.get(storage, value)
        # A write to all of a tensor changes its earlier views. One to another view may not.
        if (base := self._view_bases.get(storage)) and (writer := self.last_writers.get(base)):
            latest = max(latest, writer) if self._storages.get(writer) == base else latest
        return Use(latest, latest != value, slot, label)

    def note_effect(self, function: str, result: NodeResult, operand: NodeResult) -> None:
        """Record whether a function of torch changes its first operand, or returns a view of it."""
        storage = self._storages.get(operand, operand)
        base = self._view_bases.get(storage, storage)
        if _VIEWS.fullmatch(function):
            self._view_bases[result] = base
        elif _WRITES.fullmatch(function):
            self._storages[result] = storage
            self.last_writers[storage] = self.last_writers[base] = result

    @contextmanager
    def branch(self) -> Iterator[dict[NodeResult, NodeResult]]:
        """Collect the writes of a block, then undo them, since another branch may run instead."""
        writes: dict[NodeResult, NodeResult] = {}
        outer, self.last_writers = self.last_writers, ChainMap(writes, self.last_writers)
        yield writes
        self.last_writers = outer

    def builder(self, kept: Iterable[int], *, has_return: bool) -> GraphBuilder:
        """A graph of the `kept` nodes. As in an export, buffers and saved tensors get links."""
        builder = GraphBuilder()
        graph = builder.graph
        numbers: dict[int, int] = {}
        for index in kept:
            numbers[index] = target = builder.add(self.nodes[index])
            for position, ((node, result), inferred, _, label) in enumerate(self.uses[index]):
                if self.nodes[node].kind == "saved":
                    graph.links.append(Edge(numbers[node], target, kind="saved"))
                elif self.nodes[node].role == "buffer":
                    graph.links.append(Edge(numbers[node], target, kind="forward", slot=position))
                else:
                    detail = EdgeDetail(position, inferred, label, result)
                    builder.connect(numbers[node], target, detail)
        if not has_return:
            graph.caveats.append("the text stops before the graph's `return`, so ops are missing")
        if names := listed(self.undefined):
            graph.caveats.append(f"lines are missing: nothing defines {names} (shown as inputs)")
        if names := listed(list(dict.fromkeys(self.subgraphs))):
            graph.caveats.append(f"what runs inside {names} is a separate graph")
        return builder


def still_open(first: TextLine, following: TextLine) -> DotgradError:
    """The error for a statement that has not ended where the next one starts."""
    return DotgradError(
        f"this statement is still open where line {following.number} starts another; "
        "part of it is missing",
        line=first.number,
    )
