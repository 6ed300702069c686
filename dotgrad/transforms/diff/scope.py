"""Decides what is compared: the most that both files can have recorded.

- Calls, if both are exports that hold their torch calls. These do not depend on what is trained.
- The forward flow, if both hold autograd's ops and also the ops that need no gradient.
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
from dotgrad.transforms.diff.side import Side

_BLANK = Node("saved")


def compared_graphs(before: Graph, after: Graph) -> tuple[Graph, Graph]:
    if before.calls and after.calls:
        return call_graph(before).graph, call_graph(after).graph
    return replace(before, calls=[]), replace(after, calls=[])


def sides_of(files: tuple[Graph, Graph], graphs: tuple[Graph, Graph]) -> list[Side]:
    """`graphs` are those of `compared_graphs`, perhaps with other names."""
    if all(file.calls for file in files):
        inputs = _trained_inputs(files[0]) & _trained_inputs(files[1])
        return [
            Side(file, graph, graph, bool(at), call_graph(file), trained_inputs=inputs)
            for at, (file, graph) in enumerate(zip(files, graphs, strict=True))
        ]
    unknown = _behind_objects(*graphs)
    has_flow = (
        all(map(is_whole_export, graphs))
        and not any(unknown)
        # An export without calls has false forward edges inside those.
        and not any(graph.facts.uses_transforms for graph in graphs)
        and not _is_trained_in_one(*graphs)
        and _untraced(graphs[0]) == _untraced(graphs[1])
        and not on_other_devices(*graphs)  # Devices move their constants with different ops.
    )
    inputs = _measured_inputs(*graphs) | _measured_inputs(*graphs[::-1])
    sides = []
    for at, (file, whole) in enumerate(zip(files, graphs, strict=True)):
        graph, unseen = whole, unknown[at] | _before_training(whole, inputs)
        if not has_flow and is_whole_export(graph):
            unseen |= forward_only(graph)
            graph = replace(graph, links=[link for link in graph.links if link.kind != "forward"])
        sides.append(Side(file, whole, _without(graph, unseen), bool(at), None, has_flow, unseen))
    return sides


def is_whole_export(graph: Graph) -> bool:
    """Whether the file is an export that also records what needs no gradient."""
    return graph.facts.idle_ops is not None or has_forward_flow(graph)


def on_other_devices(first: Graph, second: Graph) -> bool:
    ours, theirs = (
        {device.partition(":")[0] for device in {node.device for node in graph.nodes} if device}
        for graph in (first, second)
    )
    return bool(ours and theirs) and ours != theirs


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


def _is_trained_in_one(first: Graph, second: Graph) -> bool:
    """A trained layer has other ops than the same layer frozen, so the two cannot be matched."""
    ours, theirs = (
        {(node.name, not node.status) for node in graph.nodes if node.name and node.is_parameter}
        for graph in (first, second)
    )
    return any((name, not is_trained) in theirs for name, is_trained in ours)


def _untraced(graph: Graph) -> int:
    """How many tensors the export could not follow to their source. A later release may."""
    return sum(x.role == "input" and x.kind == "value" and not x.name for x in graph.nodes)


def _trained_inputs(graph: Graph) -> set[str | None]:
    return {node.name for node in graph.nodes if node.kind == "leaf" and node.role == "input"}


def _measured_inputs(graph: Graph, other: Graph) -> set[str | None]:
    """The names of the inputs that need a gradient because only `graph` was made with `--grads`."""
    if graph.facts.cotangent is None or other.facts.cotangent is not None:
        return set()
    is_export = any(node.role for node in other.nodes)
    return _trained_inputs(graph) - _trained_inputs(other) - {None} if is_export else set()


def _before_training(graph: Graph, inputs: set[str | None]) -> set[int]:
    """These inputs, and the ops that need a gradient only because of them."""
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
    """The graph with these nodes blank and without edges, so that no number changes."""
    if not nodes:
        return graph
    return replace(
        without_edges(graph, nodes),
        nodes=[_BLANK if index in nodes else node for index, node in enumerate(graph.nodes)],
        links=[link for link in graph.links if nodes.isdisjoint(link[:2])],
    )
