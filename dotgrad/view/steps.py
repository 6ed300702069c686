"""Which ops get a box at a figure's level, and which are drawn as part of another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

from dotgrad.base.wording import shape_text
from dotgrad.layers import Layer, layers_of
from dotgrad.layers.bookkeeping import bookkeeping
from dotgrad.layers.wiring import users_of
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail
from dotgrad.model.hierarchy import Change, Figure, Item, ops_in
from dotgrad.model.node import Shape
from dotgrad.model.ops import SELECTIONS


class Steps:
    """A step is what one box stands for: a layer, an op, or a closed block.

    Attributes:
        hidden: The moves of data that get no box. Edges pass through them.
    """

    def __init__(self, figure: Figure) -> None:
        self.layers = layers = layers_of(figure.graph)
        self.graph, constants = layers.graph, layers.wiring.constants
        self.by_layer, self._edge_changes = figure.level == "layer", figure.edge_changes
        self._inlines = figure.params != "nodes" and not self.graph.facts.verbatim_labels
        self._grouped = layers.grouped if self.by_layer else {}
        if constants and not self.by_layer and figure.items:  # A mask is one box at either level.
            self._grouped = {
                op: each for op, each in layers.grouped.items() if each.ops[-1] in constants
            }
        self.hidden: Mapping[int, int] = self.layers.hosts if self.by_layer else {}
        self.learned = layers.learned if self.by_layer else set()
        self.controls = figure.controls

    def shape_text(self, shape: Shape) -> str:
        """That of a result, with the user's names for sizes."""
        sizes = zip(shape, shape_text(shape).split("×"), strict=False)
        return (
            "×".join(self.controls.dimensions.get(size or 0, text) for size, text in sizes)
            or "scalar"
        )

    def layer(self, op: int) -> Layer:
        if self.by_layer or op in self._grouped:
            return self.layers.layer(op)
        return Layer(self.layers.label(op), [op], op)

    def is_inline(self, node: int) -> bool:
        """Whether a node is written inside the box of its user: a parameter, or a constant."""
        wiring = self.layers.wiring
        if not self._inlines or node in wiring.literals:
            return self._inlines and node not in self.graph.outputs
        if node in self._own_buffers or node in self.learned:
            return node not in self.learned
        is_last = node not in wiring.uses or node in self.graph.outputs
        is_layer = self.by_layer and wiring.names[node] is not None and node not in self.hidden
        return node in self.layers.weights.carried and not is_last and not is_layer

    @cached_property
    def _own_buffers(self) -> set[int]:
        """Those that only go into a mask or a table, or into a layer of their own module."""
        wiring, nodes = self.layers.wiring, self.graph.nodes
        buffers = {node for node in wiring.constants if nodes[node].role == "buffer"}
        for user in users_of(buffers, self.inputs):
            layer = self._grouped.get(user)
            if layer is None:
                buffers.difference_update(self.inputs[user])
            elif layer.ops[-1] not in wiring.constants:
                module = nodes[user].module
                buffers -= {each for each in self.inputs[user] if nodes[each].module != module}
        return buffers

    @cached_property
    def left_out(self) -> frozenset[int]:
        """The ops whose boxes are taken out of a panel: what the user hides, and bookkeeping."""
        idle = bookkeeping(self.layers) if self.by_layer and self.layers.has_modules else ()
        return self.controls.hidden.union(idle)

    def has_box(self, item: Item) -> bool:
        """A layer's box goes with its last op."""
        if not isinstance(item, int):
            return not self.hidden or not self.hidden.keys() >= set(ops_in(item.instances[0].items))
        if item in self._grouped:
            return item == self._grouped[item].ops[-1]
        return item not in self.hidden and not self.is_inline(item)

    def split(self, items: Sequence[Item]) -> list[list[Item]]:
        """`items` in pieces of one step each, which no layer straddles."""
        steps: list[list[Item]] = [[]]
        for item in items:
            steps[-1].append(item)
            if self.has_box(item):
                steps.append([])
        rest = steps.pop()
        if steps:
            steps[-1] += rest
        return steps or [rest] * bool(rest)

    @cached_property
    def inputs(self) -> list[tuple[int, ...]]:
        """Each node's inputs as they are before any hidden moves, which have none themselves."""
        hidden, origins = self.hidden, self.layers.origins
        if not hidden:
            return self.graph.inputs
        origins = origins if len(origins) == len(hidden) else {op: origins[op] for op in hidden}
        inputs = list(self.graph.inputs)
        for node in users_of(set(hidden), inputs):
            inputs[node] = tuple(map(origins.get, inputs[node], inputs[node]))
        for move in hidden:
            inputs[move] = ()
        return inputs

    @cached_property
    def uses(self) -> Counter[int]:
        return Counter(chain.from_iterable(self.inputs)) if self.hidden else self.layers.wiring.uses

    def change(self, target: int, at: int) -> Change | None:
        """The mark of an edge, or of one behind its hidden moves."""
        source, marks = self.graph.inputs[target][at], self._edge_changes
        while marks and (target, at) not in marks and source in self.hidden:
            target, at, source = source, 0, self.graph.inputs[source][0]
        return marks.get((target, at))

    def value(self, target: int, at: int) -> int:
        """The node whose value an edge carries. A reshape makes no new value, but a slice does."""
        source, labels = self.graph.inputs[target][at], self.layers.wiring.labels
        while source in self.hidden and labels[source] not in SELECTIONS:
            source = self.graph.inputs[source][0]
        return source

    def detail(self, target: int, at: int) -> EdgeDetail:
        """That of an edge, together with those of the edges behind any hidden moves."""
        details, source = self.graph.details, self.graph.inputs[target][at]
        detail = details.get((target, at), PLAIN_EDGE)
        while details and source in self.hidden:
            behind = details.get((source, 0), PLAIN_EDGE)
            detail = detail._replace(
                inferred=detail.inferred or behind.inferred,
                label=detail.label or behind.label,
                forward=detail.forward or behind.forward,
            )
            source = self.graph.inputs[source][0]
        return detail
