"""Graphs as the types of other libraries."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, cast

from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure
from dotgrad.model.records import graph_to_data
from dotgrad.writers import dot
from dotgrad.writers.style import StyleOptions, checked_style

if TYPE_CHECKING:
    import networkx
    import pydot
    from typing_extensions import Unpack

# pydot's parser takes 10 ms a node. These patterns take apart just the DOT that dotgrad writes.
_VALUE = r'"[^"]*"(?: \+ "[^"]*")*|<[^<>]*(?:<[^<>]*>[^<>]*)*>|[^\s,;\]"<]+'
_ATTRIBUTE = re.compile(rf"(\w+)=({_VALUE})")
_STATEMENT = re.compile(
    rf"subgraph (?P<subgraph>\w+) \{{|(?P<end>\}})|(?P<key>\w+)=(?P<value>{_VALUE})"
    rf"|(?P<name>\w+)(?: -> (?P<head>\w+))?(?: \[(?P<attributes>(?:\w+=(?:{_VALUE}),? ?)*)\])?"
)


def to_networkx(graph: Graph | Figure) -> networkx.MultiDiGraph[int]:
    """Every node and edge, with the attributes that the JSON has. `read` takes it back."""
    import networkx

    data = graph_to_data(graph.graph if isinstance(graph, Figure) else graph)
    return cast("networkx.MultiDiGraph[int]", networkx.node_link_graph(data, edges="edges"))


def to_pydot(result: Drawable, **style: Unpack[StyleOptions]) -> pydot.Dot:
    """The DOT that `write` would give, as pydot's objects. Values keep DOT's quotes."""
    import pydot

    root = pydot.Dot("dotgrad")
    scopes: list[pydot.Graph] = [root]
    text = dot.write_dot(result, checked_style(style))
    for found in _STATEMENT.finditer(text, text.index("{\n") + 1, text.rindex("}")):
        attributes = dict(_ATTRIBUTE.findall(found["attributes"] or ""))
        if found["subgraph"]:
            scopes.append(subgraph := pydot.Subgraph(found["subgraph"]))
            scopes[-2].add_subgraph(subgraph)
        elif found["end"]:
            scopes.pop()
        elif found["key"]:
            scopes[-1].set(found["key"], found["value"])
        elif found["head"]:
            scopes[-1].add_edge(pydot.Edge(found["name"], found["head"], **attributes))
        else:
            scopes[-1].add_node(pydot.Node(found["name"], **attributes))
    return root
