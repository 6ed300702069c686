"""Converts a graph that an earlier release stored, so that no other code has to handle it.

A record's `unmeasured` needs no code here: like any unknown field, it is skipped.
"""

from __future__ import annotations

from dotgrad.model.builder import renumbered
from dotgrad.model.graph import Graph


def migrated(graph: Graph) -> Graph:
    graph.facts.other.pop("found_by_flow", None)  # `diff` computes that now.
    return _without_sharded_copies(graph)


def _without_sharded_copies(graph: Graph) -> Graph:
    """dotgrad 0.1 showed a parameter under FSDP2 without its name, and again as `unused`."""
    if graph.calls or not any(name.startswith("FSDP") for name in graph.classes.values()):
        return graph
    nameless = {node.shape for node in graph.nodes if node.role == "parameter" and not node.name}
    copies = {
        index
        for index, node in enumerate(graph.nodes)
        if node.status == "unused" and node.shape in nameless
    }
    copies.difference_update(node for edge in graph.edges() for node in edge[:2])
    if not copies:
        return graph
    graph.facts.all_parameters = False
    return renumbered(graph, [index for index in range(len(graph.nodes)) if index not in copies])
