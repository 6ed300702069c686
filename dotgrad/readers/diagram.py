"""A graph as Graphviz knows it: labelled nodes and edges, before any meaning is given to them.

The DOT and SVG readers both make one, and `dialects.interpret` turns it into a `Graph`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

Attributes = Mapping[str, str]


class Html(str):
    """A value that was written as `<...>`."""

    __slots__ = ()


@dataclass
class Diagram:
    """Nodes are numbered by first mention. Equal attribute maps may be one shared object.

    Attributes:
        nodes: Each node's attributes, defaults included. Labels keep DOT's backslash escapes.
        restyled: For a node that was declared again with another fill, its earlier attributes.
        edge_attributes: By position in `tails` and `heads`, for the edges that have any.
        clusters: For a node inside clusters, their (id, label) pairs, outermost first.
    """

    name: str | None = None
    directed: bool = True
    attributes: dict[str, str] = field(default_factory=dict)
    ids: list[str] = field(default_factory=list)
    nodes: list[Attributes] = field(default_factory=list)
    restyled: dict[int, list[Attributes]] = field(default_factory=dict)
    tails: list[int] = field(default_factory=list)
    heads: list[int] = field(default_factory=list)
    edge_attributes: dict[int, Attributes] = field(default_factory=dict)
    clusters: dict[int, tuple[tuple[str, str], ...]] = field(default_factory=dict)

    def part(self, nodes: list[int], edges: list[int]) -> Diagram:
        """A diagram of only these nodes and edges."""
        new = {old: index for index, old in enumerate(nodes)}
        styled = self.edge_attributes
        return replace(
            self,
            ids=[self.ids[node] for node in nodes],
            nodes=[self.nodes[node] for node in nodes],
            restyled={new[node]: each for node, each in self.restyled.items() if node in new},
            tails=[new[self.tails[edge]] for edge in edges],
            heads=[new[self.heads[edge]] for edge in edges],
            edge_attributes={at: styled[edge] for at, edge in enumerate(edges) if edge in styled},
            clusters={new[node]: each for node, each in self.clusters.items() if node in new},
        )
