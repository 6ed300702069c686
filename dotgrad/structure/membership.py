"""Which module each op belongs to, when only parameters have names.

In `layer1.0.bn1 → ReLU → layer1.0.conv2` the ReLU stands between two parts of `layer1.0`, so it
is one too. A join belongs to the module of the branches that it closes, and an activation stays
with what it follows.
"""

from __future__ import annotations

from dotgrad import ops
from dotgrad.model.graph import Graph
from dotgrad.model.names import common_modules
from dotgrad.structure.order import Line


def modules_by_parameter(graph: Graph, line: Line) -> dict[int, str]:
    """The module of each op that has one recorded, or that uses a named parameter."""
    known: dict[int, str] = {}
    first_user: dict[int, str | None] = {}
    prepared: dict[int, str] = {}
    for op in line.ops:
        node, sources = graph.nodes[op], graph.inputs[op]
        owner = node.module
        for source in sources if owner is None else ():
            leaf = graph.nodes[source]
            # A tied weight has the name of its first use, which says nothing of the others.
            if leaf.is_parameter and first_user.setdefault(source, node.op) == node.op:
                owner = leaf.owner if owner is None else owner
            elif source in prepared and owner is None:
                owner = prepared[source]
        if owner is not None:
            known[op] = owner
            if is_preparation(graph, op):
                prepared[op] = owner
    return known


def is_preparation(graph: Graph, op: int) -> bool:
    """Whether an op only reshapes a leaf for its real user."""
    sources = graph.inputs[op]
    return (
        len(sources) == 1
        and graph.nodes[sources[0]].kind == "leaf"
        and ops.category(graph.nodes[op].op or "") == "shape"
    )


def modules_by_structure(graph: Graph, line: Line, known: dict[int, str]) -> dict[int, str]:
    """A module for every other op. "" is the model itself."""
    before = _nearest(line.ops, known)
    after = _nearest(line.ops[::-1], known)
    position = {op: at for at, op in enumerate(line.ops)}
    forks = {join: fork for fork, join in line.joins if fork in position and join in position}
    cells = _Cells(graph, line, known)
    modules: dict[int, str] = {}
    for at, op in enumerate(line.ops):
        if op in known:
            continue
        options = [_shared(before[op], after[op]), cells.holding(op, at, modules)]
        if op in forks:
            first = line.ops[position[forks[op]] + 1]
            inside = after[first]
            if inside is not None and position[inside[0]] < at:
                options.append(_container(inside, before[op]))
        if ops.category(graph.nodes[op].op or "") in ("activation", "norm"):
            for source in graph.inputs[op][:1]:
                if source not in line.forks:
                    options.append(modules.get(source) or known.get(source, "").rpartition(".")[0])
        modules[op] = max(options, key=len)
    return modules


class _Cells:
    """Modules whose parameters are used many times. What only they feed is their arithmetic."""

    def __init__(self, graph: Graph, line: Line, known: dict[int, str]) -> None:
        self._graph, self._known = graph, known
        reused = {
            graph.nodes[fork].owner
            for fork in line.forks
            if graph.nodes[fork].kind == "leaf" and graph.nodes[fork].is_parameter
        }
        uses = ((known.get(op), at) for at, op in enumerate(line.ops))
        self._last_use = {module: at for module, at in uses if module in reused and module}
        self._seen: set[tuple[str, str | None]] = set()

    def holding(self, op: int, at: int, inferred: dict[int, str]) -> str:
        sources = self._graph.inputs[op] if self._last_use else ()
        modules = [self._known.get(each) or inferred.get(each, "") for each in sources]
        if not modules or not all(module in self._last_use for module in modules):
            return ""
        module = max(modules, key=self._last_use.__getitem__)
        # After its last use of a parameter, a cell only finishes as the earlier steps did.
        step = module, self._graph.nodes[op].op
        if at < self._last_use[module]:
            self._seen.add(step)
        return module if step in self._seen else ""


_Neighbour = tuple[int, str] | None


def _nearest(order: list[int], known: dict[int, str]) -> dict[int, _Neighbour]:
    """For each op, the last one with a module up to and including it."""
    nearest: dict[int, _Neighbour] = {}
    latest = None
    for op in order:
        nearest[op] = latest = (op, known[op]) if op in known else latest
    return nearest


def _shared(one: _Neighbour, other: _Neighbour) -> str:
    if one is None or other is None:
        return ""
    return "".join(common_modules([one[1], other[1]])[-1:])


def _container(first: _Neighbour, last: _Neighbour) -> str:
    """The module around two others. A layer such as a convolution holds no further ops."""
    shared = _shared(first, last)
    return shared.rpartition(".")[0] if first and shared == first[1] else shared
