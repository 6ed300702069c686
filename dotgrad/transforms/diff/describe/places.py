"""Says where an op is, in the terms of the model.

torchviz names only parameters. So the SiLU between `mlp.gate_proj` and `mlp.down_proj` is placed
in `mlp`, and an Add in the module that holds all that lies between it and its fork. Where there
are no names at all, ops are counted: "after Conv #7".
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from dotgrad import ops
from dotgrad.model.names import lineage
from dotgrad.transforms.diff.names import common_module, summarised
from dotgrad.transforms.diff.side import Side
from dotgrad.wording import clipped, shape_text

# How many nodes a search for the nearest name visits.
_REACH = 400


class Place(NamedTuple):
    """
    Attributes:
        call: Which call of the module is meant, from 1, if it runs more than once.
    """

    preposition: str
    name: str
    call: int | None = None

    def __str__(self) -> str:
        call = "" if self.call is None else f", call {self.call:,}"
        return f"{self.preposition} {self.name}{call}"


class Places:
    def __init__(self, side: Side) -> None:
        self.side = side

    def label(self, node: int) -> str:
        """What a person calls the node."""
        record = self.side.nodes[node]
        if record.kind != "op":
            return clipped(
                record.name or ("a parameter" if record.is_parameter else record.kind), 80
            )
        label = ops.label(record.op or "")
        if label == "MatMul" and node in self.side.weights:
            return "Linear"
        if label == "Mul" and self.side.graph.classes.get(record.module or "", "")[:7] == "Dropout":
            return "Dropout"
        return clipped(label, 60)

    def line(self, node: int) -> str:
        """The node as a line of an excerpt."""
        record = self.side.nodes[node]
        module = self.module(node) if record.kind == "op" else None
        leaves = self.side.weights.get(node, [])
        shapes = [self.side.nodes[each].shape for each in leaves or [node]]
        sizes = ", ".join(shape_text(shape) for shape in shapes[:3] if shape is not None)
        return "  ".join(filter(None, [self.label(node), module, sizes, record.source]))

    def title(self, node: int) -> str:
        """The node in a sentence: its module if it has weights, or else what and where it is."""
        if not self.side.is_op(node):
            return self.label(node)
        side, maker = self.side, node
        for _ in range(4):
            if side.tokens[maker] in ("Reshape", "T", "Cast") and len(side.inputs[maker]) == 1:
                (maker,) = side.inputs[maker]
        if not side.is_op(maker):
            return self.label(maker)
        if maker in side.weights and (module := self.module(maker)):
            return module
        is_placed = self._named and side.is_computation
        return f"the {self.label(node)} {self.of([node])}" if is_placed else self.counted(node)

    def module(self, node: int) -> str | None:
        """The module that the source names for the node, or for its weights."""
        nodes = self.side.nodes
        if nodes[node].kind != "op" or nodes[node].module is not None:
            return nodes[node].owner or None
        owners = [nodes[leaf].owner for leaf in self.side.weights.get(node, ())]
        return common_module(filter(None, owners)) or None

    def at(self, node: int) -> Place:
        """The place of a node that both graphs have. Without a module, a layer is its own place."""
        if self.module(node) is None and self.side.nodes[node].kind == "leaf":
            return Place("in", self.counted(self.user_of(node)))
        if self.module(node) is None and node in self.side.weights:
            return Place("in", self.counted(node))
        return self.of([node])

    def of(self, nodes: Sequence[int]) -> Place:
        """The place of some nodes that lie together."""
        side = self.side
        modules = list(dict.fromkeys(filter(None, map(self.module, nodes))))
        steps = [node for node in nodes if not side.is_prepared_weight(node)] or nodes
        if modules:
            name = common_module(modules)
            is_list = all(each[len(name) + 1 :][:1].isdigit() for each in modules)
            if not name or (is_list and " and " not in summarised(modules)):
                name = summarised(modules)
            return Place("in", name, self._call(steps[0]) if len(modules) == 1 else None)
        if not side.is_computation:
            return Place("at", self.counted(steps[0]))
        return self._between(steps[0], steps[-1])

    def _between(self, first: int, last: int) -> Place:
        side = self.side
        if own := self._enclosing(last):
            return Place("in", own, self._call(self._nearest([last], side.inputs)[0]))
        above, distance = self._nearest(side.inputs[first], side.inputs)
        below, onward = self._nearest(side.consumers[last], side.consumers)
        if above < 0 and below < 0:
            return Place("at", self.counted(first))
        before, after = (self._anchor_name(node) for node in (above, below))
        shared = common_module([before, after]) if self._named else ""
        rest = before.removeprefix(shared).strip(".")
        if shared and "." not in rest and not rest.isdigit():
            return Place("in", shared, self._call(above))
        ends_a_layer = ops.category(side.nodes[first].op or "") in ("activation", "arithmetic")
        if below >= 0 and (above < 0 or (onward <= distance and not ends_a_layer)):
            return Place("before", after, self._call(below))
        return Place("after", self._last_block(first) or before, self._call(above))

    def _anchor_name(self, node: int) -> str:
        if node < 0:
            return ""
        leaves = [self.side.nodes[leaf].name for leaf in self.side.weights.get(node, ())]
        return self.module(node) or next(filter(None, leaves), None) or self.counted(node)

    def _nearest(self, starts: Iterable[int], onward: Sequence[Sequence[int]]) -> tuple[int, int]:
        """The first op with weights or a module that the edges lead to, and its distance."""
        queue = deque((node, 0) for node in list(starts)[:_REACH])
        seen: set[int] = set()
        while queue and len(seen) < _REACH:
            node, distance = queue.popleft()
            if node in seen or not self.side.is_op(node):
                continue
            if node in self.side.weights or self.side.nodes[node].module:
                return node, distance
            seen.add(node)
            queue += [(other, distance + 1) for other in onward[node][:8]]
        return -1, 0

    def _last_block(self, node: int) -> str:
        """The module of the join that the node follows, if no weights lie between them."""
        for _ in range(4):
            if len(self.side.inputs[node]) != 1:
                break
            (node,) = self.side.inputs[node]
            if module := self._enclosing(node):
                return module
        return ""

    def _enclosing(self, join: int) -> str:
        if join in self.side.weights or not self._named:
            return ""
        return common_module(filter(None, map(self.module, self.branches(join)[1])))

    def branches(self, join: int) -> tuple[int, list[int]]:
        """The nearest node that two inputs of `join` share, and the ops after it. Or -1."""
        side = self.side
        reached = {source: source for source in side.inputs[join][:8]}
        heap = sorted(-source for source in reached)
        forks: set[int] = set()
        between: list[int] = []
        while len(heap) + len(forks) > 1 and heap and len(between) < _REACH:
            node = -heapq.heappop(heap)
            if node in forks:
                return node, between
            between.append(node)
            for source in side.inputs[node]:
                if source not in reached and not side.is_prepared_weight(source):
                    reached[source] = reached[node]
                    heapq.heappush(heap, -source)
                elif reached.get(source, reached[node]) != reached[node]:
                    forks.add(source)
        return -1, []

    def _call(self, node: int) -> int | None:
        if node < 0:
            return None
        side = self.side
        if side.nodes[node].call is not None:
            return 1 + (side.nodes[node].call or 0)
        users = side.consumers[side.weights[node][0]] if node in side.weights else []
        if len(users) < 3:
            return None
        return bisect_right(users, node) or None

    def counted(self, node: int) -> str:
        """The node by its number among its like, such as "Conv #7"."""
        label = self.label(node)
        number, total = self._ordinals.get(node, 0), self._totals[label]
        return f"{label} #{number}" if total > 1 else label

    @cached_property
    def _ordinals(self) -> dict[int, int]:
        seen: Counter[str] = Counter()
        ordinals = {}
        for op in self.side.ops:
            label = self.label(op)
            seen[label] += 1
            ordinals[op] = seen[label]
        return ordinals

    @cached_property
    def _totals(self) -> dict[str, int]:
        return Counter(map(self.label, self.side.ops))

    @cached_property
    def line_of_steps(self) -> tuple[list[int], list[str]]:
        """The ops of `Side.steps`, and their tokens."""
        return list(self.side.steps), [self.side.tokens[op] for op in self.side.steps]

    @cached_property
    def _named(self) -> bool:
        return bool(self.parameters) or any(node.module for node in self.side.nodes)

    @cached_property
    def parameters(self) -> dict[str, list[int]]:
        """For each module, the parameters in it."""
        found: dict[str, list[int]] = {}
        for tensor in self.side.tensors:
            node = self.side.nodes[tensor]
            if node.is_parameter and node.owner:
                for module in lineage(node.owner):
                    found.setdefault(module, []).append(tensor)
        return found

    def covering(self, leaves: Iterable[int]) -> tuple[list[str], bool]:
        """The fewest names for just these parameters, and whether all of those are modules."""
        chosen = set(leaves)
        whole: dict[str, bool] = {}
        names = []
        for leaf in sorted(chosen):
            node = self.side.nodes[leaf]
            for module in lineage(node.owner) if node.owner else ():
                if module not in whole:
                    whole[module] = chosen.issuperset(self.parameters.get(module, ()))
                if whole[module]:
                    names.append(module)
                    break
            else:
                names.append(node.name or self.counted(self.user_of(leaf)))
        return list(dict.fromkeys(names)), all(whole.get(name) for name in names)

    def user_of(self, node: int) -> int:
        """For a leaf, the first op that computes with it. Any other node stands for itself."""
        side = self.side
        for _ in range(3):
            if side.is_prepared_weight(node) and side.consumers[node]:
                node = side.consumers[node][0]
        return node
