"""Removes the names of wrappers, such as `module.` and `_orig_mod.`, which are no change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dotgrad.model.graph import Graph
from dotgrad.model.names import WRAPPER_ATTRIBUTES, common_module, lineage
from dotgrad.model.node import Node


def without_wrappers(graph: Graph) -> Graph:
    """Exports leave torch's own wrappers out, but the names in a torchviz file have them."""
    paths = graph.classes or {node.name for node in graph.nodes}
    if not any(path and _unwrapped(path) != path for path in paths):
        return graph
    return with_paths(graph, _unwrapped)


def wrapper_prefix(graph: Graph, other: Graph) -> str:
    """The module that holds all of the graph's parameters, and is what `other` is as a whole."""
    names, theirs = parameter_names(graph), parameter_names(other)
    if not names or not theirs or not names.isdisjoint(theirs):
        return ""
    holder = common_module(name.rpartition(".")[0] for name in names)

    def shared(prefix: str) -> int:
        return len(theirs.intersection(name[len(prefix) + 1 :] for name in names))

    return max(filter(shared, lineage(holder)), key=shared, default="")


def without_prefix(graph: Graph, prefix: str) -> Graph:
    holders = lineage(prefix)

    def inner(path: str) -> str:
        return "" if path in holders else path.removeprefix(f"{prefix}.")

    return with_paths(graph, inner) if prefix else graph


def parameter_names(graph: Graph) -> set[str]:
    return {node.name for node in graph.nodes if node.name and node.is_parameter}


def with_paths(graph: Graph, rename: Callable[[str], str]) -> Graph:
    """The graph with other names for its modules and tensors."""

    def renamed(node: Node) -> Node:
        name, *aliases = dict.fromkeys(one and rename(one) for one in (node.name, *node.aliases))
        module = node.module and rename(node.module)
        return node._replace(name=name, module=module, aliases=tuple(filter(None, aliases)))

    # A wrapper comes before the module in it, so that module's class is the one that stays.
    classes = {rename(path): name for path, name in graph.classes.items()}
    return replace(graph, nodes=[*map(renamed, graph.nodes)], classes=classes)


def _unwrapped(path: str) -> str:
    """
    >>> _unwrapped("layers.0._checkpoint_wrapped_module.fc.weight")
    'layers.0.fc.weight'
    """
    return ".".join(part for part in path.split(".") if part not in WRAPPER_ATTRIBUTES)
