"""Which module each op belongs to.

An export records it. In a torchviz file only parameters have names, so a layer with weights is in
their module, and the others are placed by their neighbours: in `layer1.0.bn1 → ReLU →
layer1.0.conv2` the ReLU stands between two parts of `layer1.0`, so it is one too. A join belongs
to the module of the branches that it closes, and an activation stays with what it follows.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping

from dotgrad.layers.layer import Layer
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.names import common_module
from dotgrad.structure.order import OpLine


def stated_modules(wiring: Wiring, layers: Mapping[int, Layer]) -> dict[int, str]:
    """The module of each op that has one recorded, or whose layer has a named parameter."""
    nodes, labels = wiring.nodes, wiring.labels
    recorded = {op: x.module for op, x in enumerate(nodes) if x.op and x.module is not None}
    # In TorchScript with scopes, an op that has none is from the model's own `forward`.
    if recorded and wiring.literals:
        recorded = {op: x.module or "" for op, x in enumerate(nodes) if x.op}
    # torch.export gives a tied weight the name of its last use, and lists the others as unused.
    idle = (nodes[x] for x in wiring.weights.carried if x not in wiring.uses)
    shapes, uses = {x.shape for x in idle if not x.status}, wiring.weights.of.items()
    named_by = {x: labels[op] for op, own in uses for x in own if nodes[x].shape in shapes}
    stated: dict[int, str] = {}
    for op, leaves in uses:
        for leaf in leaves if op not in recorded else ():
            # Otherwise it has the name of its first use, which says nothing of the others.
            is_own = named_by.setdefault(leaf, labels[op]) == labels[op]
            if is_own and (owner := nodes[leaf].owner) is not None:
                if stated.get(op, owner) != owner:
                    owner = common_module([owner, stated[op]])
                stated.update(dict.fromkeys(layers[op].ops if op in layers else [op], owner))
                break
    return stated | recorded


class ImpliedModules:
    """Finds the other layers' modules on demand, for each stretch between two stated ones."""

    def __init__(
        self, graph: Graph, line: OpLine, stated: Mapping[int, str], origins: Mapping[int, int]
    ) -> None:
        """`graph` has a node for each layer, and `origins` the node behind each move."""
        self._graph, self._line, self._stated, self._origins = graph, line, stated, origins
        self._position = dict(zip(line.ops, range(len(line.ops)), strict=True))
        self._known = [at for at, op in enumerate(line.ops) if op in stated]
        self._forks = {join: fork for fork, join in line.joins}
        self._found: dict[int, str] = {}

    def of(self, op: int) -> str:
        """The module of a layer's last op. "" is the model itself."""
        if op not in self._found and self._known and op in self._position:
            self._place_stretch(bisect_left(self._known, self._position[op]))
        return self._found.get(op, "")

    def _module(self, index: int) -> str | None:
        """The module of the nth layer that has a stated one; None if `index` is out of range."""
        is_there = 0 <= index < len(self._known)
        return self._stated[self._line.ops[self._known[index]]] if is_there else None

    def _place_stretch(self, index: int) -> None:
        known, line = self._known, self._line.ops
        start = known[index - 1] + 1 if index else 0
        stop = known[index] if index < len(known) else len(line)
        before, after = self._module(index - 1), self._module(index)
        between = "" if before is None or after is None else common_module([before, after])
        cell = self._rest_of_cell(index - 1, line[start:stop])
        for op in line[start:stop]:
            options = [between, self._of_join(op, index), self._of_activation(op)]
            self._found[op] = before if before and op in cell else max(options, key=len)

    def _of_join(self, op: int, index: int) -> str:
        """For an op at which branches meet, the module that holds the layers in them."""
        if self._forks.get(op) not in self._position:
            return ""
        first = bisect_left(self._known, self._position[self._forks[op]] + 1)
        if first >= index:
            return ""
        ends = [self._module(first) or "", self._module(index - 1) or ""]
        # The module of one layer, such as a convolution, holds no further ops.
        shared = common_module(ends)
        return shared.rpartition(".")[0] if shared == ends[0] else shared

    def _of_activation(self, op: int) -> str:
        """For an activation or a norm that is the only user of its input, the module of that."""
        graph = self._graph
        if ops.category(graph.nodes[op].op or "") in ("activation", "norm"):
            for source in graph.inputs[op][:1]:
                origin = self._origins.get(source, source)
                if self._line.forks.isdisjoint([source, origin]):
                    outer = self._stated.get(origin, "").rpartition(".")[0]
                    return self._found.get(origin, outer)
        return ""

    def _rest_of_cell(self, index: int, stretch: list[int]) -> set[int]:
        """The ops that follow a recurrent cell's weights at every step, and so belong to it."""
        graph, line, module = self._graph, self._line.ops, self._module(index)
        if module is None or not stretch:
            return set()
        weighted = line[self._known[index]]
        leaves = [each for each in graph.inputs[weighted] if graph.nodes[each].kind == "leaf"]
        is_lookup = ops.label(graph.nodes[weighted].op or "") == "Embedding"  # Tied, but no cell.
        if is_lookup or self._line.forks.isdisjoint(leaves):
            return set()
        inside = {weighted}
        for op in stretch:
            if not inside.isdisjoint(graph.inputs[op]):
                inside.add(op)
        # After the last step come ops that no earlier step had, such as a sum over time.
        if self._next_use(index, leaves[0], 1) is None:
            earlier = self._next_use(index, leaves[0], -1) or 0
            step = line[self._known[earlier] : self._known[index]]
            usual = {graph.nodes[op].op for op in step}
            return {op for op in inside if graph.nodes[op].op in usual}
        return inside

    def _next_use(self, index: int, leaf: int, direction: int) -> int | None:
        inputs, line, known = self._graph.inputs, self._line.ops, self._known
        others = range(index + direction, len(known) if direction > 0 else -1, direction)
        return next((other for other in others if leaf in inputs[line[known[other]]]), None)
