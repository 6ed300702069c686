"""Groups a graph's ops into layers. Whatever speaks to a person asks `layers_of(graph)`.

    View, Transpose(weight), Mm, UnsafeView          Linear    q_proj
    Pow, Mean, Add, Rsqrt, Mul, Mul(weight)          RMSNorm   input_layernorm

1. `weights` finds the ops that only prepare a parameter.
2. `grouping` matches the table of `patterns`: among an export's calls if it has any, where
   `formulas` checks the numbers too. It then merges the small module calls of an export.
3. Any other op is a layer of its own, but a move of data joins a neighbour.
4. `modules` says where each layer is in the model, and `contraction` makes a graph of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import NamedTuple

from dotgrad.layers.constants import consumers_of
from dotgrad.layers.contraction import Contraction, contract, contract_by_type
from dotgrad.layers.experts import Mixture, mixtures_in
from dotgrad.layers.grouping import group_ops, matched_layers
from dotgrad.layers.layer import TYPES, Layer
from dotgrad.layers.learned import learned_tensors
from dotgrad.layers.modules import ImpliedModules, stated_modules
from dotgrad.layers.recorded import recorded_layers
from dotgrad.layers.weights import Weights
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.calls import CallGraph, call_graph
from dotgrad.model.derived import once_per_graph
from dotgrad.model.graph import Graph
from dotgrad.model.names import common_modules
from dotgrad.structure.order import Line, linearise

__all__ = ["TYPES", "Layer", "Layers", "SideOps", "layers_of"]


@once_per_graph
def layers_of(graph: Graph) -> Layers:
    return Layers(graph)


class SideOps(NamedTuple):
    """A constant or a move, ending in `op`. The positions `first` to `last` of a line use it."""

    first: int
    op: int
    last: int
    ops: list[int]


class Layers:
    """Each part is worked out when it is first needed.

    Attributes:
        graph: The `stored` one, with the ops and edges that need no gradient as ordinary ones.
    """

    def __init__(self, stored: Graph) -> None:
        self.stored, self.wiring = stored, Wiring(stored)
        self.graph = self.wiring.graph
        self.weights = Weights(self.wiring)

    def __iter__(self) -> Iterator[Layer]:
        """Every layer in forward order, with the moves that it hosts. Each op is in one."""
        line, position = self.line.ops, dict(zip(self.line.ops, count()))
        side_ops = [(each.first - 0.5, each.op) for each in self.side_ops(position, by_layer=True)]
        for _, last in sorted([*enumerate(line), *side_ops]):
            if last not in self.hosts:
                layer = self.layer(last)
                moves = self.moves_by_layer.get(last)
                yield layer._replace(ops=sorted(layer.ops + moves)) if moves else layer

    def layer(self, op: int) -> Layer:
        """The layer that an op is in. Its `ops` leave out the moves that it only hosts."""
        op = self.hosts.get(op, op)
        return self.grouped.get(op) or Layer(self.wiring.labels[op], [op], op)

    def label(self, op: int) -> str:
        """What a person calls one op: the `Mul` of a dropout is Dropout, but that of a norm Mul."""
        layer, wiring = self.grouped.get(op), self.wiring
        if layer is None or not (layer.type in TYPES or layer.inferred):
            return wiring.labels[op]
        if op == layer.main and (layer.type == "Linear" or len(self.steps(layer)) == 1):
            return layer.type
        # Attention and LoRA take in what would otherwise be layers of their own.
        if wiring.labels[op] == "MatMul" and op in self.weights.of:
            return "Linear"
        kind = self.graph.classes.get(self.graph.nodes[op].module or "", "")
        has_rate = "p" in dict(self.graph.nodes[op].attrs)
        is_dropout = wiring.labels[op] == "Mul" and (has_rate or ops.label(kind) == "Dropout")
        return "Dropout" if is_dropout else wiring.labels[op]

    def steps(self, layer: Layer) -> list[int]:
        """The ops of a layer that compute, and do not only move data."""
        return [op for op in layer.ops if op not in self.wiring.moves]

    def enclosing(self, op: int) -> str:
        """The words for the layer of which an op is one step, to stand before the op's module.

        "RMSNorm " for a module's own layer, "the RoPE of " for one inside a module, or else "".
        """
        layer = self.grouped.get(op)
        if layer is None or layer.type not in TYPES or layer.type == self.label(op):
            return ""
        if self.module(op) != self.name(layer):
            return ""
        is_module = self.parameters(layer) or not (layer.inferred or layer.type == "Attention")
        return f"{layer.type} " if is_module else f"the {layer.type} of "

    def result(self, layer: Layer) -> int:
        """The last op of a layer that computes."""
        moves = self.wiring.moves
        return next((op for op in reversed(layer.ops) if op not in moves), layer.main)

    def category(self, layer: Layer) -> ops.Category:
        if self.graph.facts.verbatim_labels:
            return "other"
        name = layer.type if layer.type in TYPES else self.wiring.names[layer.main]
        category = ops.category(name or "")
        # A module that picks rows of its own parameter is a layer with weights.
        return "linear" if category == "shape" and self.parameters(layer) else category

    def parameters(self, layer: Layer) -> list[int]:
        found = (self.weights.of.get(op, ()) for op in layer.ops)
        return list(dict.fromkeys(leaf for leaves in found for leaf in leaves))

    def module(self, op: int) -> str:
        """An op's module, as `stated` or else as its neighbours imply. "" is the model itself."""
        if op in self.stated:
            return self.stated[op]
        last = self.layer(op).ops[-1]
        return self.stated[last] if last in self.stated else self._implied.of(last)

    def name(self, layer: Layer) -> str:
        """The module that a layer is, or is in."""
        return self.module(self.layer(layer.main).ops[-1])

    def side_ops(self, position: Mapping[int, int], by_layer: bool) -> list[SideOps]:
        """The constants, which have no `position` on a line of layers or of ops."""
        wiring, constants = self.wiring, self.wiring.constants
        found = []
        served = {op: each for op, each in self.grouped.items() if each.ops[-1] not in constants}
        consumers = consumers_of(wiring, served if by_layer else {})
        for op in consumers:
            members = self.grouped[op].ops if op in self.grouped else [op]
            if members[-1] not in constants:  # It is part of a module's one layer.
                members = [] if by_layer else [op]
            if members[-1:] == [op] and wiring.names[op] is not None:
                places = [self.place(x, position) for each in members for x in consumers[each]]
                places = places or [len(position)]
                found.append(SideOps(min(places), op, max(places), members))
        return sorted(found)

    def place(self, node: int, position: Mapping[int, int]) -> int:
        """The position of a node or of its layer. Inputs come first, and outputs last."""
        if self.wiring.names[node] is None:
            return len(position) if self.graph.inputs[node] else 0
        return position.get(node if node in position else self.layer(node).ops[-1], len(position))

    @cached_property
    def grouped(self) -> dict[int, Layer]:
        """The layer of each op, but for hosted moves and ops that are layers as they stand."""
        return group_ops(self.wiring, self.weights, self.matched)

    @cached_property
    def calls(self) -> CallGraph | None:
        """An export's recorded calls. `layers_of` takes their graph too."""
        return call_graph(self.stored) if self.stored.calls else None

    @cached_property
    def matched(self) -> list[Layer]:
        """The layers that are a pattern or a recorded call."""
        known: list[Layer] = []
        if self.calls is not None:
            known = recorded_layers(self.wiring, self.calls, layers_of(self.calls.graph).matched)
        return matched_layers(self.wiring, self.weights, known)

    @cached_property
    def stated(self) -> dict[int, str]:
        """The modules that the file records, or that the names of parameters give."""
        return stated_modules(self.wiring, self.weights, self.grouped)

    @cached_property
    def consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    @cached_property
    def mixtures(self) -> list[Mixture]:
        return mixtures_in(self)

    @cached_property
    def learned(self) -> set[int]:
        return learned_tensors(self)

    @cached_property
    def has_modules(self) -> bool:
        """Whether the file records the module of each op, as an export does."""
        graph = self.graph
        modules = {node.module for node in graph.nodes if node.kind == "op"}
        is_recorded = any(modules) and (bool(graph.classes) or None not in modules)
        return is_recorded and not graph.scopes and not graph.facts.verbatim_labels

    @cached_property
    def origins(self) -> dict[int, int]:
        """For each move that is no part of a layer's spelling, the node that its chain moves."""
        origins: dict[int, int] = {}
        grouped = self.grouped
        for move, source in self.wiring.moves.items():
            if move not in grouped:
                origins[move] = origins.get(source, source)
        return origins

    @cached_property
    def hosts(self) -> dict[int, int]:
        """For each of those moves, the last op of the neighbour that it joins, if it has one."""
        wiring, hosts = self.wiring, {}
        takers: dict[int, int] = {}
        for move, origin in reversed(self.origins.items()):
            has_maker = wiring.names[origin] is not None
            user = wiring.only_user(move) if has_maker else wiring.last_user.get(move)
            taker = takers.get(user) if user is not None and user in self.origins else user
            host = origin if has_maker else None
            if taker is not None and wiring.names[taker] is not None:
                takers[move] = taker
                if host is None or self._closeness(move, taker) >= self._closeness(move, host):
                    host = taker
            if host is not None:
                hosts[move] = self.grouped[host].ops[-1] if host in self.grouped else host
        return hosts

    @cached_property
    def moves_by_layer(self) -> dict[int, list[int]]:
        """The reverse of `hosts`, in forward order."""
        moves: dict[int, list[int]] = {}
        for move, host in reversed(self.hosts.items()):
            moves.setdefault(host, []).append(move)
        return moves

    @cached_property
    def contraction(self) -> Contraction:
        if self.wiring.is_compared_by_type:
            origins = {move: self.origins[move] for move in self.hosts}
            return contract_by_type(self.wiring, self.weights, self.grouped, origins)
        return contract(self.wiring, self.grouped)

    @cached_property
    def line(self) -> Line:
        """The layers, by their last ops, and the hosted moves, in forward order."""
        return linearise(self.contraction.graph)

    @cached_property
    def _implied(self) -> ImpliedModules:
        return ImpliedModules(self.contraction.graph, self.line, self.stated, self.origins)

    def _closeness(self, move: int, neighbour: int) -> int:
        paths = [self.graph.nodes[op].module for op in (move, neighbour)]
        return len(common_modules(path or "" for path in paths)) if paths[0] else 0
