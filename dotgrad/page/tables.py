"""The rows of the tables of modules and parameters, in the order in which the model uses them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from operator import add
from typing import Any, NamedTuple, TypeVar

from dotgrad.base.groups import grouped
from dotgrad.model.names import lineage
from dotgrad.model.node import Node
from dotgrad.page.nodes import NodeTable, display_text
from dotgrad.view.measures import Scale

_MOST_ROWS = 1500
_DEEPEST_MODULE = 32

AnyRow = TypeVar("AnyRow")


@dataclass
class ModuleRow:
    """A module with all those inside it. `own_time` is without those."""

    name: str
    kind: str | None
    totals: list[float]
    ops: int = 0
    parameters: int = 0
    frozen: int = 0
    own_time: float = 0


class ParameterRow(NamedTuple):
    number: int
    node: Node
    gradient: float | None
    status: str


class Tables:
    """A table that is too long keeps its largest rows; the counts are of all."""

    def __init__(self, table: NodeTable, scales: Sequence[Scale]) -> None:
        parameters, self._all_modules = _parameters(table), _modules(table, scales)
        self.measures = [scale.measure for scale in scales]
        self.parameter_count, self.module_count = len(parameters), len(self._all_modules)
        self.parameters = _largest(parameters, lambda row: row.node.elements)
        self.modules = _largest(self._all_modules, lambda row: row.parameters + row.ops)
        self.elements = sum(row.node.elements for row in parameters)

    def module_data(self) -> list[dict[str, Any]]:
        """Every module, for search and for the details of one."""
        return [
            {
                "name": display_text(row.name),
                "kind": row.kind and display_text(row.kind),
                "ops": row.ops,
                "totals": [
                    [measure.title, measure.number_text(total)]
                    for measure, total in zip(self.measures, row.totals, strict=True)
                    if total
                ],
            }
            for row in self._all_modules
        ]

    @staticmethod
    def filled(rows: list[AnyRow], *columns: str) -> list[bool]:
        """For each column, whether any row has something to say in it."""
        return [any(getattr(row, column) for row in rows) for column in columns]


def _parameters(table: NodeTable) -> list[ParameterRow]:
    rows = []
    for index in table.order[len(table.ops) :]:
        if (node := table.graph.nodes[index]).is_parameter:
            status = ", ".join(filter(None, [table.figure.changes.get(index), node.status]))
            gradient = node.grad.size if node.grad else None
            rows.append(ParameterRow(table.number[index], node, gradient, status))
    return rows


def _modules(table: NodeTable, scales: Sequence[Scale]) -> list[ModuleRow]:
    graph, rows = table.graph, dict[str, ModuleRow]()
    members = grouped(table.order, lambda index: graph.nodes[index].owner or "")
    for module, indexes in members.items():
        nodes = [graph.nodes[index] for index in indexes]
        totals = [sum(scale.values.get(index, 0) for index in indexes) for scale in scales]
        ops, elements = sum(node.kind == "op" for node in nodes), graph.parameter_count(indexes)
        frozen = sum(node.elements for node in nodes if node.status == "frozen")
        for name in lineage(".".join(module.split(".")[:_DEEPEST_MODULE])):
            row = rows.setdefault(name, ModuleRow(name, graph.classes.get(name), [0] * len(scales)))
            row.ops += ops
            row.parameters += elements
            row.frozen += frozen
            row.totals = [*map(add, row.totals, totals)]
        if module in rows:
            rows[module].own_time = sum(sum(node.time or ()) for node in nodes)
    return list(rows.values())


def _largest(rows: list[AnyRow], size: Callable[[AnyRow], int]) -> list[AnyRow]:
    kept = nlargest(_MOST_ROWS, range(len(rows)), key=lambda index: size(rows[index]))
    return [rows[index] for index in sorted(kept)]
