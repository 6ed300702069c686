"""The graph that a measured export would have been without `--grads`.

To measure them, `--grads` makes floating-point inputs need a gradient. The frozen layers behind
those are then autograd's ops, and spelled otherwise than the calls in a plain export:

    plain       x ··> aten::linear ··> head
    measured    x --> View --> Addmm --> View --> head
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from dotgrad.model.builder import renumbered, walk_order
from dotgrad.model.flow import forward_graph, forward_only, without_edges
from dotgrad.model.graph import Graph


def before_training(graph: Graph, inputs: Container[str | None]) -> set[int]:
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


def unmeasured_graph(graph: Graph) -> tuple[Graph, list[int]]:
    """That graph, and for each of its nodes the one of `graph` that it stands for."""
    part, count = graph.unmeasured, len(graph.nodes)
    assert part is not None
    gone = before_training(graph, part.inputs) | forward_only(graph)
    kept = without_edges(graph, gone)
    links = [link.renumbered(lambda at: at if at >= 0 else count + ~at) for link in part.links]
    whole = replace(
        kept,
        # An op saves more for an input that needs a gradient.
        nodes=[*(node._replace(saved_bytes=None) for node in graph.nodes), *part.nodes],
        inputs=kept.inputs + [()] * len(part.nodes),
        links=[link for link in links if gone.isdisjoint((link.source, link.target))],
        facts=replace(graph.facts, cotangent=None),
        unmeasured=None,
    )
    order = [index for index in walk_order(whole) if index not in gone]
    places = [*range(count), *part.places]
    return renumbered(whole, order), [places[index] for index in order]
