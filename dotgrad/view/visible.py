"""A graph as one figure shows it: which ops get a box, and where the edges between those run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from dotgrad.base.wording import shape_text
from dotgrad.layers import Layer, layers_of
from dotgrad.layers.bookkeeping import Bookkeeping, bookkeeping
from dotgrad.layers.wiring import users_of
from dotgrad.layers.words import Words
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail
from dotgrad.model.hierarchy import Block, Change, Figure, Instance, Item, ops_in
from dotgrad.model.names import lineage
from dotgrad.model.node import Shape
from dotgrad.model.ops import SELECTIONS


class Closed(NamedTuple):
    """A closed block: its ops, those with its parameters, and each edge into it.

    An edge is its source, its target, and its position among the target's inputs.
    """

    ops: list[int]
    nodes: list[int]
    edges: list[tuple[int, int, int]]


class Visible:
    """Answers, for the nodes of one figure, whether and in which box they are drawn.

    Attributes:
        is_picture: A picture names a shared value in place of its edges. Text keeps every edge.
        hidden: The ops that only move data, and get no box. Edges pass through them.
    """

    def __init__(self, figure: Figure, is_picture: bool = False, is_diff: bool = False) -> None:
        self.figure, self.is_picture = figure, is_picture
        self.is_diff = is_diff or bool(figure.changes or figure.before)
        self.layers = layers = layers_of(figure.graph)
        self.graph, self.constants = layers.graph, layers.wiring.constants
        self.by_layer = figure.level == "layer"
        self._inlines = figure.params != "nodes" and not self.graph.facts.verbatim_labels
        self._grouped = layers.grouped if self.by_layer else {}
        if self.constants and not self.by_layer and figure.items:  # A mask is always one box.
            grouped = layers.grouped.items()
            self._grouped = {op: each for op, each in grouped if each.ops[-1] in self.constants}
        self.hidden: Mapping[int, int] = layers.hosts if self.by_layer else {}
        self.learned = layers.learned if self.by_layer else set()
        self.closed = cache(self._closed)

    def shape_text(self, shape: Shape) -> str:
        """The shape of a result, with the user's names for sizes."""
        sizes = zip(shape, shape_text(shape).split("×"), strict=False)
        names = self.figure.controls.dimensions
        return "×".join([names.get(size or 0, text) for size, text in sizes]) or "scalar"

    def layer(self, op: int) -> Layer:
        """What the box of an op stands for. With `--level op`, that is the op alone."""
        if self.by_layer or op in self._grouped:
            return self.layers.layer(op)
        return Layer(self.layers.label(op), [op], op)

    def label(self, index: int) -> str:
        node = self.graph.nodes[index]
        if node.kind == "leaf" and self.graph.inputs[index] and not node.name:
            return "requires_grad_()"
        return self.layer(index).type if node.op else node.name or node.kind

    def source_name(self, node: int, labels: Sequence[str]) -> str:
        """What to call one of several inputs: its label, or its module if that label repeats."""
        label = self.label(node).partition("\n")[0]
        module = self.layers.stated.get(node, "").rpartition(".")[2]
        return module if module and labels.count(label) > 1 and not module.isdigit() else label

    def is_op(self, index: int) -> bool:
        return self.graph.nodes[index].kind == "op"

    def has_inferred_module(self, op: int) -> bool:
        """Whether `group` puts an op in a module that only its neighbours imply."""
        layers = self.layers
        return bool(self.figure.groups) and op not in layers.stated and bool(layers.module(op))

    def change(self, nodes: Sequence[int], is_block: bool = True) -> Change | None:
        """`added` or `removed` if all the ops are, and `changed` for any other difference."""
        changes = self.figure.changes
        if not changes or changes.keys().isdisjoint(nodes):
            return None
        if not is_block and {changes.get(node) for node in nodes} <= {"rewired", None}:
            return None
        own = [node for node in nodes if self.is_op(node) and node not in self.hidden]
        # A diff takes constants for arguments, and does not mark the ops that build them.
        own = [node for node in own if node in changes or node not in self.constants]
        states = {changes.get(node) for node in own or nodes}
        return "added" if states == {"added"} else "removed" if states == {"removed"} else "changed"

    def is_worth_opening(self, nodes: Sequence[int]) -> bool:
        """Whether to show a block's inside. In a diff, only if a part changed or has a remark."""
        if not self.is_diff or self.change(nodes) == "changed":
            return True
        return not self.figure.remarks.keys().isdisjoint(nodes)

    def is_inline(self, node: int) -> bool:
        """Whether a node is written inside the box of its user: a parameter, or a constant."""
        wiring = self.layers.wiring
        if not self._inlines or node in wiring.literals:
            return self._inlines and node not in self.graph.outputs
        if node in self._own_buffers or node in self.learned:
            return node not in self.learned
        if node not in self.layers.weights.carried:
            return False
        is_layer = self.by_layer and wiring.names[node] is not None and node not in self.hidden
        return node in wiring.uses and node not in self.graph.outputs and not is_layer

    def has_box(self, item: Item) -> bool:
        """A layer's box goes with its last op."""
        if not isinstance(item, int):
            return not self.hidden or not self.hidden.keys() >= set(ops_in(item.instances[0].items))
        if item in self._grouped:
            return item == self._grouped[item].ops[-1]
        return item not in self.hidden and not self.is_inline(item)

    def split(self, items: Sequence[Item]) -> list[list[Item]]:
        """`items` in pieces that have one box each."""
        pieces: list[list[Item]] = [[]]
        for item in items:
            pieces[-1].append(item)
            if self.has_box(item):
                pieces.append([])
        if len(pieces) > 1:
            pieces[-2:] = [pieces[-2] + pieces[-1]]
        return pieces if items else []

    @cached_property
    def _own_buffers(self) -> set[int]:
        """The buffers that only go into a mask or a table, or into a layer of their own module."""
        nodes = self.graph.nodes
        buffers = {node for node in self.constants if nodes[node].role == "buffer"}
        for user in users_of(buffers, self.inputs):
            layer, sources = self._grouped.get(user), self.inputs[user]
            if layer is None:
                buffers.difference_update(sources)
            elif layer.ops[-1] not in self.constants:
                buffers -= {each for each in sources if nodes[each].module != nodes[user].module}
        return buffers

    @cached_property
    def words(self) -> Words:
        return Words(self.layers)

    @cached_property
    def bookkeeping(self) -> Bookkeeping:
        is_wanted = self.by_layer and self.layers.has_modules
        return bookkeeping(self.layers) if is_wanted else Bookkeeping(set(), set())

    @cached_property
    def batch_counters(self) -> set[int]:
        """TorchScript's updates of BatchNorm's step count, which no result depends on."""
        nodes, wiring, name = self.graph.nodes, self.layers.wiring, ("name", "num_batches_tracked")
        counters = {at for at in wiring.literals if name in nodes[at].attrs}
        return {op for op in users_of(counters, self.graph.inputs) if not wiring.uses[op]}

    def is_left_out(self, op: int) -> bool:
        """Whether the user hides an op, or it computes nothing that a reader would miss."""
        if op in self.figure.controls.hidden or op in self.bookkeeping.ops:
            return True
        if self.by_layer and op in self.batch_counters:
            return True
        is_scaling = self.by_layer and self.layers.wiring.labels[op] in ("Mul", "Div")
        return is_scaling and self.words.of(self.layer(op)) in (["× 1"], ["/ 1"])

    def held(self, block: Block, nodes: Iterable[int]) -> set[int]:
        """The parameters and buffers among `nodes`, but for learned tensors from other modules."""
        own = {name for each in block.instances for name in each.modules}
        return {
            index
            for index in nodes
            if (node := self.graph.nodes[index]).is_parameter or node.role == "buffer"
            if index not in self.learned or not own.isdisjoint(lineage(node.name or ""))
        }

    def _closed(self, block: Block) -> Closed:
        ops, inputs, carried = block.ops(), self.inputs, self.layers.weights.carried
        inside, scopes = set(ops), self.graph.scopes
        outside = set(chain.from_iterable(map(inputs.__getitem__, ops))) - inside
        own = self.held(block, outside.union([carried[it] for it in outside if it in carried]))
        # A loop's own values have no box outside it either.
        own.update(node for node in outside & scopes.keys() if scopes[node].owner in inside)
        outside -= own
        edges = [
            (source, op, at)
            for op in users_of(outside, inputs, ops)
            for at, source in enumerate(inputs[op])
            if source in outside
        ]
        return Closed(ops, ops + sorted(own), edges)

    def names(self, instance: Instance | None, of_results: bool) -> dict[Hashable, str]:
        """What the code calls a call's arguments or results, by (node, result) and by `origin`.

        With no `instance`, it is the model's own call.
        """
        number = 0 if instance is None else instance.invocation
        if number is None or not self.graph.invocations:
            return {}
        call, found = self.graph.invocations[number], dict[Hashable, dict[str, None]]()
        for name, node, result in call.results if of_results else call.arguments:
            for key in (node, result), self.origin(node):
                found.setdefault(key, {})["out" if name.isdigit() else name] = None
        return {key: ", ".join(names) for key, names in found.items()}

    def origin(self, node: int) -> int:
        """The last op of the layer that a value is from, before any hidden ops; or its tensor."""
        return self.layer(self.layers.origins[node] if node in self.hidden else node).ops[-1]

    @cached_property
    def inputs(self) -> list[tuple[int, ...]]:
        """Each node's inputs as they are before any hidden ops, which have none themselves."""
        origins, inputs = {op: self.layers.origins[op] for op in self.hidden}, [*self.graph.inputs]
        for node in users_of(set(origins), inputs):
            inputs[node] = tuple(map(origins.get, inputs[node], inputs[node]))
        for op in origins:
            inputs[op] = ()
        return inputs

    @cached_property
    def uses(self) -> Counter[int]:
        return Counter(chain.from_iterable(self.inputs)) if self.hidden else self.layers.wiring.uses

    def hops(self, target: int, at: int) -> list[tuple[int, EdgeDetail]]:
        """The source and detail of an edge, and of each edge behind it through hidden ops."""
        inputs, details = self.graph.inputs, self.graph.details
        found = [(inputs[target][at], details.get((target, at), PLAIN_EDGE))]
        while (op := found[-1][0]) in self.hidden:
            found.append((inputs[op][0], details.get((op, 0), PLAIN_EDGE)))
        return found

    def value(self, target: int, at: int) -> tuple[int, int]:
        """The node and result that an edge carries. A reshape makes no new value; a slice does."""
        labels, hops = self.layers.wiring.labels, self.hops(target, at)
        source, detail = next((hop for hop in hops if labels[hop[0]] in SELECTIONS), hops[-1])
        return source, detail.result
