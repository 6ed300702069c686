"""The rows of the tables of modules and parameters, in the order in which the model uses them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from heapq import nlargest
from typing import Any, NamedTuple, TypeVar

from dotgrad.base.wording import byte_size
from dotgrad.model.names import lineage
from dotgrad.model.node import Node
from dotgrad.page.nodes import NodeTable, display_text

_MOST_ROWS = 1500
_DEEPEST_MODULE = 32

Row = TypeVar("Row")


@dataclass
class ModuleRow:
    """A module with all those inside it."""

    name: str
    kind: str | None
    ops: int = 0
    parameters: int = 0
    frozen: int = 0
    saved: int = 0


class ParameterRow(NamedTuple):
    number: int
    node: Node
    gradient: float | None
    status: str


class Tables:
    """A table that is too long keeps its largest rows; the counts are of all."""

    def __init__(self, table: NodeTable) -> None:
        parameters, modules = _parameters(table), _modules(table)
        self._all_modules = modules
        self.parameter_count, self.module_count = len(parameters), len(modules)
        self.parameters = _largest(parameters, lambda row: row.node.elements)
        self.modules = _largest(modules, lambda row: row.parameters + row.ops)
        self.elements = sum(row.node.elements for row in parameters if "removed" not in row.status)

    def module_data(self) -> list[dict[str, Any]]:
        """Every module, for search and for the details of one."""
        return [
            {
                "name": display_text(row.name),
                "kind": row.kind and display_text(row.kind),
                "ops": row.ops,
                "saved": byte_size(row.saved) if row.saved else None,
            }
            for row in self._all_modules
        ]

    @staticmethod
    def filled(rows: list[Row], *columns: str) -> list[bool]:
        """For each column, whether any row has something to say in it."""
        return [any(getattr(row, column) for row in rows) for column in columns]


def _parameters(table: NodeTable) -> list[ParameterRow]:
    rows = []
    for index in table.order[len(table.ops) :]:
        node = table.graph.nodes[index]
        if node.is_parameter:
            status = ", ".join(filter(None, [table.figure.changes.get(index), node.status]))
            gradient = node.grad.size if node.grad else None
            rows.append(ParameterRow(table.number[index], node, gradient, status))
    return rows


def _modules(table: NodeTable) -> list[ModuleRow]:
    graph, changes = table.graph, table.figure.changes
    present = [node for node in table.order if changes.get(node) != "removed"]
    counts = Counter(map(table.fact_of.__getitem__, present))
    examples = dict(zip(table.fact_of, graph.nodes, strict=True))
    rows: dict[str, ModuleRow] = {}
    for fact, count in counts.items():
        node = examples[fact]
        for name in lineage(".".join((node.owner or "").split(".")[:_DEEPEST_MODULE])):
            row = rows.setdefault(name, ModuleRow(name, graph.classes.get(name)))
            row.saved += count * (node.saved_bytes or 0)
            if node.kind == "op":
                row.ops += count
            elif node.is_parameter:
                row.parameters += count * node.elements
                row.frozen += count * node.elements * (node.status == "frozen")
    return list(rows.values())


def _largest(rows: list[Row], size: Callable[[Row], int]) -> list[Row]:
    kept = nlargest(_MOST_ROWS, range(len(rows)), key=lambda index: size(rows[index]))
    return [rows[index] for index in sorted(kept)]
