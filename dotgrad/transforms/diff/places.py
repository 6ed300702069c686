"""Says what and where a node is, in the words of a sentence.

`layers` knows each op's module. Where that is too wide to find the op by, as between two blocks,
the nearest layer with weights is named: "before layer3.0.conv1". Where there are no names at all,
ops are counted: "after Conv #7".
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from dotgrad.base.groups import grouped
from dotgrad.base.wording import clipped, listed, shape_text
from dotgrad.layers import TYPES
from dotgrad.model import ops
from dotgrad.model.diff import DifferenceKind, Sign
from dotgrad.model.hierarchy import blocks_in
from dotgrad.model.names import (
    CONTAINERS,
    by_module,
    common_module,
    count_by_module,
    lineage,
    sorted_span_name,
)
from dotgrad.transforms.diff.side import Side

# How many ops are searched for a name. Without a limit, each edit would search the whole graph.
FARTHEST = 400
# A weight with two users is tied, as an embedding is to the head. With more, its module is a cell.
FEWEST_CALLS = 3


class Location(NamedTuple):
    """A place in the model, such as "in the Attention of h.0.attn".

    Attributes:
        call: Which call of the module is meant, from 1, if it runs more than once.
        layer: The layer of which the op is one step, as `Layers.enclosing` words it.
    """

    preposition: str
    name: str
    call: int | None = None
    layer: str = ""

    def __str__(self) -> str:
        call = "" if self.call is None else f", call {self.call:,}"
        return f"{self.preposition} {self.layer}{self.name}{call}"


class Places:
    """The words for the nodes of one side. `verb` and `sign` are for those that only it has."""

    def __init__(self, side: Side) -> None:
        self.side, self.nodes = side, side.nodes
        self.verb: DifferenceKind = "added" if side.is_second else "removed"
        self.sign: Sign = "+" if side.is_second else "-"

    def label(self, node: int) -> str:
        """What a person calls the node."""
        record = self.nodes[node]
        if record.kind != "op":
            kind = "a parameter" if record.is_parameter else record.kind
            return clipped(record.name or kind, 80)
        return clipped(self.side.layers.label(node), 60)

    def line(self, node: int) -> str:
        """The node as a line of an excerpt."""
        record = self.nodes[node]
        module = self.module(node) if record.kind == "op" else None
        leaves = self.side.weights.get(node, [])
        shapes = [self.nodes[each].shape for each in leaves or [node]]
        sizes = ", ".join(shape_text(shape) for shape in shapes[:3] if shape is not None)
        return "  ".join(filter(None, [self.label(node), module, sizes, record.source]))

    def title(self, node: int) -> str:
        """The node in a sentence: its module if it has weights, or else what and where it is."""
        side = self.side
        maker = side.layers.wiring.before_reshapes(node)
        if not side.is_op(maker):
            return self.label(maker)
        if maker in side.weights and (module := self.module(maker)):
            return module
        is_placed = self._named and side.is_computation
        return f"the {self.label(node)} {self.of([node])}" if is_placed else self.counted(node)

    def module(self, node: int) -> str | None:
        """The module that the source names for the node, or for the weights of its layer."""
        if self.side.is_op(node):
            return self.side.layers.stated.get(node) or None
        return self.nodes[node].owner or None

    def at(self, node: int) -> Location:
        """The place of a node that both graphs have. Without a module, a layer is its own place."""
        is_layer = self.nodes[node].kind == "leaf" or node in self.side.weights
        if is_layer and self.module(node) is None:
            return Location("in", self.counted(self.user_of(node)))
        return self.of([node])

    def of(self, nodes: Sequence[int]) -> Location:
        """The place of some nodes that lie together."""
        side = self.side
        modules = list(dict.fromkeys(filter(None, map(self.module, nodes))))
        steps = list(filter(side.is_step, nodes)) or nodes
        if modules:
            name = common_module(modules)
            is_list = all(each[len(name) + 1 :][:1].isdigit() for each in modules)
            if not name or (is_list and " and " not in sorted_span_name(modules)):
                name = sorted_span_name(modules)
            call = self._call(steps[0]) if len(modules) == 1 else None
            return Location("in", name, call, self._layer_around(steps))
        if not side.is_computation:
            return Location("at", self.counted(steps[0]))
        return self._between(steps[0], steps[-1])

    def _layer_around(self, nodes: Sequence[int]) -> str:
        """The words for a layer that holds all of these ops, and others too."""
        layers = self.side.layers
        layer = layers.grouped.get(nodes[0])
        if layer is None or set(nodes).issuperset(layers.steps(layer)):
            return ""
        return layers.enclosing(nodes[0]) if set(layer.ops).issuperset(nodes) else ""

    def _between(self, first: int, last: int) -> Location:
        """The place of ops whose module is only implied."""
        side = self.side
        above, distance = self._nearest(side.inputs[first], side.inputs)
        below, onward = self._nearest(side.consumers[last], side.consumers)
        if above < 0 and below < 0:
            return Location("at", self.counted(first))
        before, after = self._layer_name(above), self._layer_name(below)
        module = self.side.layers.module(last) if self._named and side.is_op(last) else ""
        parent, _, child = before.rpartition(".")
        is_beside_a_part = module == before or (module == parent and not child.isdigit())
        if module and (is_beside_a_part or self._is_join(last)):
            return Location("in", module, self._call(above), self._layer_around([first, last]))
        ends_a_layer = ops.category(side.nodes[first].op or "") in ("activation", "arithmetic")
        if below >= 0 and (above < 0 or (onward <= distance and not ends_a_layer)):
            return Location("before", after, self._call(below))
        return Location("after", self._last_block(first) or before, self._call(above))

    def _layer_name(self, node: int) -> str:
        if node < 0:
            return ""
        leaves = [self.nodes[leaf].name for leaf in self.side.weights.get(node, ())]
        return self.module(node) or next(filter(None, leaves), None) or self.counted(node)

    def _nearest(self, starts: Iterable[int], onward: Sequence[Sequence[int]]) -> tuple[int, int]:
        """The first op with weights or a module that the edges lead to, and its distance."""
        queue = deque((node, 0) for node in starts)
        seen: set[int] = set()
        while queue and len(seen) < FARTHEST:
            node, distance = queue.popleft()
            if node in seen or not self.side.is_op(node):
                continue
            if node in self.side.weights or self.module(node):
                return node, distance
            seen.add(node)
            queue += [(other, distance + 1) for other in onward[node][:FARTHEST]]
        return -1, 0

    def _is_join(self, node: int) -> bool:
        return len(set(self.side.data_inputs(node))) > 1

    def _last_block(self, node: int) -> str:
        """The module of the join that the node follows, if no weights lie between them."""
        for _ in range(FARTHEST if self._named else 0):
            if len(self.side.inputs[node]) != 1:
                break
            (node,) = self.side.inputs[node]
            if self._is_join(node):
                return self.side.layers.module(node)
        return ""

    def _call(self, node: int) -> int | None:
        """Which call of its module or of its weights the op is, from 1, if there are several."""
        if node >= 0 and (call := self.nodes[node].call) is not None:
            return call + 1
        leaves = self.side.weights.get(node)
        users = self.side.consumers[leaves[0]] if leaves else []
        return bisect_right(users, node) or None if len(users) >= FEWEST_CALLS else None

    def counted(self, node: int) -> str:
        """The node by its number among those with its label, such as "Conv #7"."""
        label = self.label(node)
        alike = self._by_label.get(label, [])
        return f"{label} #{bisect_right(alike, node)}" if len(alike) > 1 else label

    @cached_property
    def _by_label(self) -> dict[str, list[int]]:
        return grouped(self.side.ops, self.label)

    @cached_property
    def classes(self) -> dict[str, str]:
        """The class of each module, or "" where only the names of parameters tell of it."""
        return dict.fromkeys(self.parameters, "") | self.side.graph.classes

    @cached_property
    def sizes(self) -> Counter[str]:
        """How many ops each module has, with those of the modules inside it."""
        return count_by_module([self.nodes[op].module for op in self.side.ops])

    @cached_property
    def runs(self) -> list[tuple[int, set[int]]]:
        """For each block that repeats in a row, outermost first: how often, and all its steps."""
        from dotgrad.transforms.collapse import fold  # Only graphs without names need it.

        runs = [block for block in blocks_in(fold(self.side.stored)) if block.kind == "run"]
        return [(len(run.instances), set(filter(self.side.is_step, run.ops()))) for run in runs]

    def listing(self, nodes: Sequence[int], *, whole: bool = True) -> str:
        """Such as "Conv ×2, RMSNorm and SE". Moves are named only if there is nothing else.

        Args:
            whole: A layer or a module whose ops are all there is named in place of them.
        """
        layers = self.side.layers
        steps = list(filter(self.side.is_op, nodes))
        computing = [op for op in steps if op not in layers.wiring.moves]
        labels = {node: self.label(node) for node in computing or steps or nodes}
        for op in computing if whole else ():
            layer = layers.layer(op)
            if op == layer.main and layer.type in TYPES:
                members = layers.steps(layer)
                if all(map(labels.__contains__, members)):
                    labels.update(dict.fromkeys(members, "") | {op: layer.type})
        for module, members in self.whole_modules(steps).items() if whole else ():
            named = [op for op in members if labels.get(op)]
            is_scaling = any(
                labels[op] in ("Mul", "Add") and op in self.side.weights for op in named
            )
            if len(named) > 1 or is_scaling:
                labels.update(dict.fromkeys(members, "") | {members[-1]: self.classes[module]})
        counts = Counter(filter(None, labels.values()))
        names = [label if count == 1 else f"{label} ×{count:,}" for label, count in counts.items()]
        return listed(names, 4 if len(names) == 4 else 3)

    def whole_modules(self, nodes: Iterable[int]) -> dict[str, list[int]]:
        """The outermost modules, with all their ops among these. Containers do not count."""
        paths = {op: lineage(self.nodes[op].module or "") for op in nodes}
        held = Counter(module for path in paths.values() for module in path)
        found: dict[str, list[int]] = {}
        for op, path in paths.items():
            whole = (module for module in path if held[module] == self.sizes[module])
            named = (x for x in whole if self.classes.get(x, "") not in ("", *CONTAINERS))
            if module := next(named, None):
                found.setdefault(module, []).append(op)
        return found

    @cached_property
    def _named(self) -> bool:
        return bool(self.parameters) or any(node.module for node in self.nodes)

    @cached_property
    def parameters(self) -> dict[str, list[int]]:
        """For each module, the parameters in it."""
        leaves = (x for x in self.side.tensors if self.nodes[x].is_parameter)
        found = by_module((leaf, self.nodes[leaf].owner) for leaf in leaves)
        found.pop("", None)
        return found

    def name_of(self, leaves: Iterable[int]) -> str:
        return sorted_span_name(self.covering(leaves)[0])

    def covering(self, leaves: Iterable[int]) -> tuple[list[str], bool]:
        """The fewest names for just these parameters, and whether all of those are modules."""
        chosen = set(leaves)
        whole: dict[str, bool] = {}
        names = []
        for leaf in sorted(chosen):
            node = self.nodes[leaf]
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
        carried = side.layers.weights.carried
        while (node in carried or side.nodes[node].kind == "leaf") and side.consumers[node]:
            node = side.consumers[node][0]
            if not side.is_op(node):
                break
        return node
