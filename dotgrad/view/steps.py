"""Which ops get a box at a figure's level, and which are drawn as part of another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain

from dotgrad.base.wording import shape_text
from dotgrad.layers import Layer, layers_of
from dotgrad.layers.bookkeeping import Bookkeeping, bookkeeping
from dotgrad.layers.wiring import users_of
from dotgrad.layers.words import Words
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail
from dotgrad.model.hierarchy import Figure, Instance, Item, ops_in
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
        self.by_layer = figure.level == "layer"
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
    def holders(self) -> set[str]:
        """The modules that have others inside them."""
        return {module.rpartition(".")[0] for module in self.graph.classes if self.by_layer}

    @cached_property
    def helpers(self) -> dict[int, str]:
        """By its last op, the name of the helper function that a layer is all of."""
        found: dict[int, str] = {}
        calls, moves = self.graph.invocations if self.by_layer else [], self.layers.wiring.moves
        made = [{op for op in call.ops if op not in moves} for call in calls]
        for call, ops in reversed(list(zip(calls, made, strict=True))):
            layer = self.layer(max(ops, default=0))
            if not call.is_module and ops and ops == set(self.layers.steps(layer)):
                found[layer.ops[-1]] = call.name
            if not calls[call.parent].is_module:
                made[call.parent].update([-1] if call.is_module else ops)
        return found

    @cached_property
    def words(self) -> Words:
        return Words(self.layers)

    @cached_property
    def left_out(self) -> frozenset[int]:
        """The ops whose boxes are taken out of a panel: what the user hides, and bookkeeping."""
        has_numbers = self.by_layer and self.graph.calls
        scalings = self.layers.wiring.labelled(frozenset(["Mul", "Div"])) if has_numbers else ()
        idle = (op for op in scalings if self.words.of(self.layer(op)) in (["× 1"], ["/ 1"]))
        return self.controls.hidden.union(self.bookkeeping.ops, idle)

    @cached_property
    def bookkeeping(self) -> Bookkeeping:
        is_wanted = self.by_layer and self.layers.has_modules
        return bookkeeping(self.layers) if is_wanted else Bookkeeping(set(), set())

    def names(self, instance: Instance | None, of_results: bool) -> dict[Hashable, str]:
        """What a call's arguments or results are called: by their node and result, and by their
        `origin`. With no `instance`, it is the model's own call."""
        number = 0 if instance is None else instance.invocation
        if number is None or not self.graph.invocations:
            return {}
        call, found = self.graph.invocations[number], dict[Hashable, dict[str, None]]()
        for name, node, result in call.results if of_results else call.arguments:
            for key in (node, result), self.origin(node):
                found.setdefault(key, {})["out" if name.isdigit() else name] = None
        return {key: ", ".join(names) for key, names in found.items()}

    def trail(self, target: int, at: int) -> list[Hashable]:
        """The keys of `names` that an edge may have, from its end back through hidden moves."""
        keys: list[Hashable] = []
        while True:
            source = self.graph.inputs[target][at]
            keys.append((source, self.graph.details.get((target, at), PLAIN_EDGE).result))
            if source not in self.hidden:
                return [*keys, self.origin(source)]
            target, at = source, 0

    def origin(self, node: int) -> int:
        """The last op of the layer that a value is from, before any hidden moves; or its tensor."""
        return self.layer(self.layers.origins[node] if node in self.hidden else node).ops[-1]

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

    def value(self, target: int, at: int) -> tuple[int, int]:
        """The node and result that an edge carries. A reshape makes no new value; a slice does."""
        source, labels = self.graph.inputs[target][at], self.layers.wiring.labels
        while source in self.hidden and labels[source] not in SELECTIONS:
            target, at, source = source, 0, self.graph.inputs[source][0]
        return source, self.graph.details.get((target, at), PLAIN_EDGE).result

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
