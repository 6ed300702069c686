"""Decides what is compared: the most that both files can have recorded.

- Calls: both are exports that hold their torch calls. Nothing depends on what is trained.
- The forward flow: both hold autograd's ops and the ops that need no gradient.
- Otherwise only autograd's ops, as in a torchviz file.
"""

from __future__ import annotations

from dataclasses import replace

from dotgrad.model.builder import walk_order
from dotgrad.model.calls import call_graph
from dotgrad.model.flow import forward_graph, forward_only, has_forward_flow, without_edges
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node
from dotgrad.model.paths import reached
from dotgrad.transforms.diff.side import Side, Source

_BLANK = Node("saved")


def sources_of(before: Graph, after: Graph) -> tuple[Source, Source]:
    if not (before.calls and after.calls):
        return Source(before, replace(before, calls=[])), Source(after, replace(after, calls=[]))
    old, new = call_graph(before), call_graph(after)
    return Source(before, old.graph, old), Source(after, new.graph, new)


def sides_of(old: Source, new: Source) -> tuple[Side, Side]:
    if old.calls:
        first, second = Side(old, old.graph, has_flow=True), Side(new, new.graph, has_flow=True)
        first.seeds = second.seeds = _trained_inputs(old.file) & _trained_inputs(new.file)
        return first, second
    graphs = old.graph, new.graph
    inputs = _probed_inputs(*graphs) | _probed_inputs(*graphs[::-1])
    unknown = _behind_objects(*graphs)
    has_flow = (
        all(map(is_whole, graphs))
        and not any(unknown)
        and not _trained_in_one(*graphs)
        and _untraced(old.graph) == _untraced(new.graph)
        and not on_other_devices(*graphs)  # They move their constants with other ops.
    )
    first, second = (
        _side(*each, inputs, has_flow) for each in zip((old, new), unknown, strict=True)
    )
    return first, second


def is_whole(graph: Graph) -> bool:
    """Whether the file is an export that also records what needs no gradient."""
    return graph.facts.idle_ops is not None or has_forward_flow(graph)


def on_other_devices(first: Graph, second: Graph) -> bool:
    ours, theirs = (
        {device.partition(":")[0] for device in {node.device for node in graph.nodes} if device}
        for graph in (first, second)
    )
    return bool(ours and theirs) and ours != theirs


def _side(source: Source, unknown: set[int], probed: set[str | None], has_flow: bool) -> Side:
    graph = source.graph
    unseen = unknown | _before_training(graph, probed)
    if not has_flow and has_forward_flow(graph):
        unseen |= forward_only(graph)
        graph = replace(graph, links=[link for link in graph.links if link.kind != "forward"])
    return Side(source, _without(graph, unseen), unseen, has_flow=has_flow)


def _behind_objects(*graphs: Graph) -> list[set[int]]:
    """In each graph, what leads only to outputs inside objects, if just one export looked there."""
    finders = [graph for graph in graphs if graph.facts.in_objects]
    if len(finders) != 1 or len({len(graph.outputs) for graph in graphs}) == 1:
        return [set(), set()]
    (finder,) = finders
    inside, sources = set(finder.facts.in_objects or ()), finder.inputs.__getitem__
    behind = set(reached(inside, sources)) - set(reached(set(finder.outputs) - inside, sources))
    names = {finder.nodes[node].name for node in behind} - {None}
    return [
        behind
        if graph is finder
        else {at for at, node in enumerate(graph.nodes) if node.status and node.name in names}
        for graph in graphs
    ]


def _trained_in_one(first: Graph, second: Graph) -> bool:
    """Autograd spells a layer otherwise than the forward pass does, so those cannot be matched."""
    ours, theirs = (
        {(node.name, not node.status) for node in graph.nodes if node.is_parameter}
        for graph in (first, second)
    )
    return any((name, not is_trained) in theirs for name, is_trained in ours if name)


def _untraced(graph: Graph) -> int:
    """How many tensors the export could not follow to their source. A later release may."""
    return sum(
        node.role == "input" and node.kind == "value" and not node.name for node in graph.nodes
    )


def _trained_inputs(graph: Graph) -> set[str | None]:
    return {node.name for node in graph.nodes if node.kind == "leaf" and node.role == "input"}


def _probed_inputs(graph: Graph, other: Graph) -> set[str | None]:
    """The names of the inputs that need a gradient only because `graph` alone was measured."""
    if graph.facts.cotangent is None or other.facts.cotangent is not None:
        return set()
    is_export = any(node.role for node in other.nodes)
    return _trained_inputs(graph) - _trained_inputs(other) - {None} if is_export else set()


def _before_training(graph: Graph, inputs: set[str | None]) -> set[int]:
    """These inputs, and the ops behind them that would need no gradient but for them."""
    found: set[int] = set()
    flow = forward_graph(graph).inputs if inputs else []
    for index in walk_order(graph) if inputs else ():
        node, sources = graph.nodes[index], graph.inputs[index]
        if node.kind in ("op", "forward"):
            if found.issuperset(sources) and not found.isdisjoint(flow[index]):
                found.add(index)
        elif node.role == "input" and node.name in inputs:
            found.add(index)
    return found


def _without(graph: Graph, nodes: set[int]) -> Graph:
    """Numbers stay."""
    if not nodes:
        return graph
    return replace(
        without_edges(graph, nodes),
        nodes=[_BLANK if index in nodes else node for index, node in enumerate(graph.nodes)],
        links=[link for link in graph.links if nodes.isdisjoint((link.source, link.target))],
    )
