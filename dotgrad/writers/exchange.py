"""Graphs as the types of other libraries."""

from __future__ import annotations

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


def to_networkx(graph: Graph | Figure) -> networkx.MultiDiGraph[int]:
    """Every node and edge, with the attributes that the JSON has. `read` takes it back."""
    import networkx

    data = graph_to_data(graph.graph if isinstance(graph, Figure) else graph)
    return cast("networkx.MultiDiGraph[int]", networkx.node_link_graph(data, edges="edges"))


def to_pydot(result: Drawable, **style: Unpack[StyleOptions]) -> pydot.Dot:
    """The DOT that `write` would give, parsed by pydot. That takes about 10 ms a node."""
    import pydot

    graphs = pydot.graph_from_dot_data(dot.write(result, checked_style(style)))
    assert graphs, "pydot rejected dotgrad's own DOT"
    return graphs[0]
