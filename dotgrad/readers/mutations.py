"""Follows the values that ops change in place, which the IR does not rename.

    %y : Tensor = aten::mul(%a, %b)
    %5 : Tensor = aten::relu_(%y)
    return (%y)

Read by name, the graph returns the product and the ReLU leads nowhere. So every later use of `%y`,
or of `%5`, is taken from the op that last wrote to their common storage.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_WRITES = re.compile(
    r"aten::(?:\w*[^\W_]_|__i(?:and|x?or|[lr]shift)__|append|extend|insert|_set_item)"
)
_VIEWS = re.compile(
    r"aten::(?:select|slice|narrow|diagonal|view|view_as|squeeze|unsqueeze|t|transpose|permute)"
)


class NodeResult(NamedTuple):
    """One result of a node."""

    node: int
    result: int = 0


class Mutations:
    """Tracks the last writer of each storage. A storage is named by the first value in it."""

    def __init__(self) -> None:
        self._storages: dict[NodeResult, NodeResult] = {}
        self._viewed: dict[NodeResult, NodeResult] = {}
        self._writers: dict[NodeResult, NodeResult] = {}
        # For each open block: its first node, and the earlier writer of what it wrote to.
        self._blocks: list[tuple[int, dict[NodeResult, NodeResult]]] = []

    def current(self, value: NodeResult) -> NodeResult:
        """Where the content of `value` comes from by now."""
        return self._writers.get(self._storage(value), value)

    def note(self, op: str, result: NodeResult, operand: NodeResult) -> None:
        """Record what an op does to its first operand."""
        storage = self._storage(operand)
        base = self._viewed.get(storage, storage)
        if _VIEWS.fullmatch(op):
            self._viewed[result] = base
        elif _WRITES.fullmatch(op):
            self._storages[result] = storage
            self.write(storage, result)
            self.write(base, result)

    def write(self, storage: NodeResult, writer: NodeResult) -> None:
        if self._blocks:
            start, earlier = self._blocks[-1]
            if storage.node < start:
                earlier.setdefault(storage, self.current(storage))
        self._writers[storage] = writer

    def open_block(self, first_node: int) -> None:
        self._blocks.append((first_node, {}))

    def close_block(self) -> dict[NodeResult, NodeResult]:
        """The block's last writes to outer values. They are undone for the other branch."""
        _, earlier = self._blocks.pop()
        written = {storage: self._writers[storage] for storage in earlier}
        self._writers.update(earlier)
        return written

    def _storage(self, value: NodeResult) -> NodeResult:
        return self._storages.get(value, value)
