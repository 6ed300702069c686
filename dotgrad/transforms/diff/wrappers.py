"""Traces of wrappers, which exports leave out but older files and torchviz have."""

from __future__ import annotations

from dataclasses import replace

from dotgrad.model.graph import Graph
from dotgrad.model.names import WRAPPER_ATTRIBUTES
from dotgrad.model.node import Node


def without_wrappers(graph: Graph) -> Graph:
    paths = graph.classes or {node.name for node in graph.nodes}
    if not any(path and _unwrapped(path) != path for path in paths):
        return graph
    # A wrapper comes before the module in it, so that module's class is the one that stays.
    classes = {_unwrapped(path): name for path, name in graph.classes.items()}
    return replace(graph, nodes=[*map(_renamed, graph.nodes)], classes=classes)


def lists_sharded_twice(graph: Graph) -> bool:
    """dotgrad 0.1 showed a parameter under FSDP2 without its name, and again as `unused`."""
    return any(name.startswith("FSDP") for name in graph.classes.values()) and any(
        node.role == "parameter" and node.name is None for node in graph.nodes
    )


def _renamed(node: Node) -> Node:
    name, *aliases = dict.fromkeys(one and _unwrapped(one) for one in (node.name, *node.aliases))
    module = node.module and _unwrapped(node.module)
    return node._replace(name=name, module=module, aliases=tuple(filter(None, aliases)))


def _unwrapped(path: str) -> str:
    """
    >>> _unwrapped("layers.0._checkpoint_wrapped_module.fc.weight")
    'layers.0.fc.weight'
    """
    return ".".join(part for part in path.split(".") if part not in WRAPPER_ATTRIBUTES)
