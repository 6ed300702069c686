"""Groups a graph's ops into layers. All output for people gets them from `layers_of(graph)`.

    View, Transpose(weight), Mm, UnsafeView          Linear    q_proj
    Pow, Mean, Add, Rsqrt, Mul, Mul(weight)          RMSNorm   input_layernorm

1. `grouping` matches the table of `patterns`. In an export it does so among the recorded calls,
   where `formulas` checks the numbers too, and `recorded` maps the result to ops.
2. `grouping` then makes one layer of each small module call, and `constants` of each mask.
3. Any other op is a layer of its own. But a move (a view, slice or cast) joins a neighbour, which
   is called its host.
4. `modules` says where each layer is in the model.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from dotgrad.base.groups import grouped
from dotgrad.layers.contraction import Contraction, contract
from dotgrad.layers.grouping import group_ops, matched_layers
from dotgrad.layers.layer import TYPES, Layer
from dotgrad.layers.modules import ImpliedModules, stated_modules
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.derived import once_per_graph
from dotgrad.model.graph import Graph
from dotgrad.model.names import common_depth, lineage
from dotgrad.structure.order import OpLine, linearise

if TYPE_CHECKING:
    from dotgrad.layers.experts import Mixture
    from dotgrad.model.calls import CallGraph

__all__ = ["TYPES", "Layer", "Layers", "layers_of"]


@once_per_graph
def layers_of(graph: Graph) -> Layers:
    return Layers(graph)


class Layers:
    """Each part is computed when it is first needed. A layer's id is its last op.

    Attributes:
        graph: The `stored` one, with the ops and edges that need no gradient as ordinary ones.
    """

    def __init__(self, stored: Graph) -> None:
        self.stored, self.wiring = stored, Wiring(stored)
        self.graph, self.weights = self.wiring.graph, self.wiring.weights

    def __iter__(self) -> Iterator[Layer]:
        """Every layer in forward order, with the trunk before its branches."""
        line = linearise(self.graph) if self.has_modules else self.line
        return (self.by_id[op] for op in line.ops if op in self.by_id)

    def layer(self, op: int) -> Layer:
        """The layer that an op is in. Its `ops` leave out the moves that it only hosts."""
        op = self.hosts.get(op, op)
        return self.grouped.get(op) or Layer(self.wiring.labels[op], [op], op)

    def maker(self, node: int) -> int:
        """The id of the layer that computed a value, before any hosted moves; or its tensor."""
        node = self.origins[node] if node in self.hosts else node
        return self.grouped[node].ops[-1] if node in self.grouped else node

    def label(self, op: int) -> str:
        """What to call one op: the `Mul` of a dropout is Dropout, but that of a norm is Mul."""
        layer, label, node = self.grouped.get(op), self.wiring.labels[op], self.graph.nodes[op]
        if layer is None or not (layer.type in TYPES or layer.inferred):
            return label
        if op == layer.main and (layer.type == "Linear" or len(self.steps(layer)) == 1):
            return layer.type
        # Attention and LoRA include what would otherwise be layers of their own.
        if label == "MatMul" and op in self.weights.of:
            return "Linear"
        in_dropout = ops.label(self.graph.classes.get(node.module or "", "")) == "Dropout"
        return "Dropout" if label == "Mul" and (in_dropout or "p" in dict(node.attrs)) else label

    def steps(self, layer: Layer) -> list[int]:
        """The ops of a layer that compute, and do not only move data."""
        return [op for op in layer.ops if op not in self.wiring.moves]

    def result(self, layer: Layer) -> int:
        """The last op of a layer that computes."""
        return (self.steps(layer) or [layer.main])[-1]

    def enclosing(self, op: int) -> str:
        """Names the layer that an op is a step of, for use before the name of the op's module.

        "RMSNorm " for a module's own layer, "the RoPE of " for one inside a module, or else "".
        """
        layer = self.layer(op)
        is_step = op in self.grouped and layer.type in TYPES and layer.type != self.label(op)
        if not is_step or self.module(op) != self.name(layer):
            return ""
        is_module = self.parameters(layer) or not (layer.inferred or layer.type == "Attention")
        return f"{layer.type} " if is_module else f"the {layer.type} of "

    def category(self, layer: Layer) -> ops.Category:
        if self.graph.facts.verbatim_labels:
            return "other"
        name = layer.type if layer.type in TYPES else self.wiring.names[layer.main]
        category = ops.category(name or "")
        # A module that picks rows of its own parameter is a layer with weights.
        return "linear" if category == "shape" and self.parameters(layer) else category

    def parameters(self, layer: Layer) -> list[int]:
        weights = self.weights.of
        return list({leaf: None for op in layer.ops if op in weights for leaf in weights[op]})

    def module(self, op: int) -> str:
        """An op's module, as `stated` or else as its neighbours imply. "" is the model itself."""
        if op in self.stated:
            return self.stated[op]
        last = self.layer(op).ops[-1]
        return self.stated[last] if last in self.stated else self._implied.of(last)

    def name(self, layer: Layer) -> str:
        """The module that a layer is, or is in."""
        return self.module(self.layer(layer.main).ops[-1])

    @cached_property
    def by_id(self) -> dict[int, Layer]:
        """Every layer, with the moves that it hosts. Each op is in one."""
        found, grouped = {}, self.grouped
        for op, name in enumerate(self.wiring.names):
            is_alone = name is not None and op not in grouped and op not in self.hosts
            if is_alone or (op in grouped and op == grouped[op].ops[-1]):
                layer, moves = self.layer(op), self.moves_by_layer.get(op)
                found[op] = layer._replace(ops=sorted(layer.ops + moves)) if moves else layer
        return found

    @cached_property
    def sources(self) -> dict[int, list[int]]:
        """By id, the `maker` of each input of a layer. For attention: query, key, value."""
        inputs, found = self.graph.inputs, {}
        for last in self.by_id:
            members = self.layer(last).ops
            inside, unseen, stack, taken = set(members), set(members), list(members), []
            while stack:
                node = stack.pop()
                if node in unseen:
                    unseen.remove(node)
                    stack += reversed(inputs[node])
                elif node not in inside and (maker := self.maker(node)) != last:
                    taken.append(maker)
            found[last] = taken
        return found

    @cached_property
    def users(self) -> dict[int, set[int]]:
        """By id, the layers that take a result of a layer."""
        users: dict[int, set[int]] = {last: set() for last in self.by_id}
        for last, sources in self.sources.items():
            for source in filter(users.__contains__, sources):
                users[source].add(last)
        return users

    @cached_property
    def grouped(self) -> dict[int, Layer]:
        """The layer of each op, except hosted moves and ops that are layers as they stand."""
        return group_ops(self.wiring, self.matched)

    @cached_property
    def calls(self) -> CallGraph | None:
        """An export's recorded calls. `layers_of` takes their graph too."""
        if not self.stored.calls:
            return None
        from dotgrad.model.calls import call_graph

        return call_graph(self.stored)

    @cached_property
    def matched(self) -> list[Layer]:
        """The layers that are a pattern or a recorded call."""
        known: list[Layer] = []
        if self.calls:
            from dotgrad.layers.recorded import recorded_layers

            known += recorded_layers(self.wiring, self.calls, layers_of(self.calls.graph).matched)
        return matched_layers(self.wiring, known) if self.wiring.has_spellings else known

    @cached_property
    def stated(self) -> dict[int, str]:
        """The module of each op for which the file, or the name of a parameter, gives one."""
        return stated_modules(self.wiring, self.grouped)

    @cached_property
    def consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    @cached_property
    def mixtures(self) -> list[Mixture]:
        if not self.graph.classes:
            return []
        from dotgrad.layers.experts import mixtures_in

        return mixtures_in(self)

    @cached_property
    def learned(self) -> set[int]:
        """The parameters that are used as data: a class token, a position table, queries.

        They are concatenated with the data or added to it, or another module takes them as input.
        """
        nodes, carried, found = self.graph.nodes, self.weights.carried, set()
        recorded = (op for op in self.weights.of if nodes[op].module is not None)
        for kind, members, _, _ in {x.main: x for x in map(self.layer, recorded)}.values():
            sources = {source for each in members for source in self.graph.inputs[each]}
            has_data = not carried.keys() >= sources.difference(members)
            for op, leaf in ((at, x) for at in members for x in self.weights.of.get(at, ())):
                is_own = nodes[op].module in ("", *lineage(nodes[leaf].owner or ""))
                is_input = not (has_data or is_own or nodes[leaf].aliases)
                is_table = len(nodes[leaf].shape or ()) > 1
                is_added = is_table and (is_input or kind in ("Add", "Sub", "Where"))
                if is_added or (has_data and ops.is_concat(kind)):
                    found.add(leaf)
        return found

    @cached_property
    def has_modules(self) -> bool:
        """Whether the file records which module or function made each op, as an export does."""
        graph = self.graph
        modules = {node.module for node in graph.nodes if node.kind == "op"}
        is_recorded = any(modules) and (bool(graph.classes) or None not in modules)
        is_export = bool(graph.calls) or graph is not self.stored
        return (is_recorded or is_export) and not graph.scopes and not graph.facts.verbatim_labels

    @cached_property
    def origins(self) -> dict[int, int]:
        """For each move that is not a part of a layer, the node before its chain of moves."""
        origins: dict[int, int] = {}
        grouped = self.grouped
        for move, source in self.wiring.moves.items():
            if move not in grouped:
                origins[move] = origins.get(source, source)
        return origins

    @cached_property
    def hosts(self) -> dict[int, int]:
        """For each of those moves, the id of the layer that it joins, if there is one.

        That is its only user, unless the op that made the value is nearer to the move's module.
        """
        wiring, hosts = self.wiring, {}
        takers: dict[int, int] = {}
        for move, origin in reversed(self.origins.items()):
            host = None if wiring.names[origin] is None else origin
            user = wiring.last_user.get(move) if host is None else wiring.only_user(move)
            taker = takers.get(user) if user is not None and user in self.origins else user
            if taker is not None and wiring.names[taker] is not None:
                takers[move] = taker
                if host is None or self._closeness(move, taker) >= self._closeness(move, host):
                    host = taker
            if host is not None:
                hosts[move] = self.grouped[host].ops[-1] if host in self.grouped else host
        return hosts

    def _closeness(self, move: int, neighbour: int) -> int:
        module = self.graph.nodes[move].module
        return common_depth(module, self.graph.nodes[neighbour].module) if module else 0

    @cached_property
    def moves_by_layer(self) -> dict[int, list[int]]:
        """The reverse of `hosts`, in forward order."""
        return grouped(reversed(self.hosts), self.hosts.__getitem__)

    @cached_property
    def contraction(self) -> Contraction:
        return contract(self.graph, self.grouped)

    @cached_property
    def line(self) -> OpLine:
        """The layers and the hosted moves, in an order that keeps blocks together."""
        return linearise(self.contraction.graph)

    @cached_property
    def _implied(self) -> ImpliedModules:
        return ImpliedModules(self.contraction.graph, self.line, self.stated, self.origins)
