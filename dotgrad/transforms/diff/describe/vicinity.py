"""The layers around a few edits of a large graph, whose other layers nobody will ask for."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from dotgrad.layers import Layers, layers_of
from dotgrad.model.node import Node
from dotgrad.transforms.diff.side import Side

LARGE = 20_000
# Ops that are grouped for each edited one. Only the nearest quarter is far enough from the rim.
AROUND = 2000
_NEIGHBOURS = 16
_OUTSIDE = Node("saved")


class Vicinity:
    def __init__(self, side: Side, edited: Collection[int]) -> None:
        self._side, self._edited = side, edited
        is_large = len(side.nodes) > max(LARGE, 2 * AROUND * len(edited))
        self._is_worthwhile = is_large and not side.graph.scopes

    def layers_at(self, node: int) -> Layers:
        """Layers that are right for this node."""
        if self._is_worthwhile and node in self._ops[0]:
            return self._layers
        return self._side.layers

    @cached_property
    def _ops(self) -> tuple[set[int], set[int]]:
        """Those near an edit, and all those around it."""
        side = self._side
        near: set[int] = set()
        around: set[int] = set()
        for start in self._edited:
            found, seen = [start], {start}
            for node in found:
                if len(found) < AROUND:
                    others = *side.inputs[node][:_NEIGHBOURS], *side.consumers[node][:_NEIGHBOURS]
                    found += (x for x in dict.fromkeys(others) if x not in seen and side.is_op(x))
                    seen.update(others)
            near.update(found[: AROUND // 4])
            around.update(found)
        return near, around

    @cached_property
    def _layers(self) -> Layers:
        side = self._side
        graph, kept = side.layers.stored, self._ops[1].union(side.tensors, side.forward)
        nodes = [_OUTSIDE] * len(graph.nodes)
        inputs: list[tuple[int, ...]] = [()] * len(graph.nodes)
        for node in kept:
            nodes[node], inputs[node] = graph.nodes[node], graph.inputs[node]
        details = {edge: detail for edge, detail in graph.details.items() if edge[0] in kept}
        links = [link for link in graph.links if link.target in kept]
        part = replace(graph, nodes=nodes, inputs=inputs, details=details, links=links)
        return layers_of(part)
