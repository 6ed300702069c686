"""A graph as Graphviz knows it: labelled nodes and edges, before any meaning is given to them.

The DOT and SVG readers both make one, and `dialects.interpret` turns it into a `Graph`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from dotgrad.base.progress import log
from dotgrad.base.wording import counted
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.node import Node

Attributes = Mapping[str, str]

_ESCAPE = r"(?s)\\(.)"
_RECORD_PART = r"(?s)(\\.)|<[^<>]*>|[{}|]"
_TAG = r"</?(\w*)[^<>]*>"
_ENTITY = r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|\w{2,10});"
_BREAKING_TAGS = ("br", "td", "tr", "table", "hr")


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

    directed: bool = True
    attributes: dict[str, str] = field(default_factory=dict)
    ids: list[str] = field(default_factory=list)
    nodes: list[Attributes] = field(default_factory=list)
    restyled: dict[int, list[Attributes]] = field(default_factory=dict)
    tails: list[int] = field(default_factory=list)
    heads: list[int] = field(default_factory=list)
    edge_attributes: dict[int, Attributes] = field(default_factory=dict)
    clusters: dict[int, tuple[tuple[str, str], ...]] = field(default_factory=dict)

    def connect(self, tail: int, head: int, attributes: Attributes) -> None:
        if attributes:
            self.edge_attributes[len(self.tails)] = attributes
        self.tails.append(tail)
        self.heads.append(head)

    def edge_lines(self, edge: int) -> list[str]:
        return label_lines(self.edge_attributes.get(edge, {}).get("label", ""))

    def builder(self, nodes: Iterable[Node], *, with_labels: bool = False) -> GraphBuilder:
        """A graph with the diagram's edges, and one of `nodes` for each of its nodes."""
        builder = GraphBuilder()
        for node in nodes:
            builder.add(node)
        for edge, (tail, head) in enumerate(zip(self.tails, self.heads, strict=True)):
            label = "\n".join(self.edge_lines(edge)) if with_labels else ""
            builder.connect(tail, head, EdgeDetail(label=label or None))
        return builder

    def visible(self) -> Diagram:
        """Invisible edges only steer the layout, and so do invisible nodes that have no others."""
        styled = self.edge_attributes
        hidden = {edge for edge, each in styled.items() if "invis" in each.get("style", "")}
        if not hidden:
            return self
        log.info(f"left out {counted(len(hidden), 'invisible edge')}")
        edges = [edge for edge in range(len(self.tails)) if edge not in hidden]
        kept = {at for at, each in enumerate(self.nodes) if "invis" not in each.get("style", "")}
        kept.update(end for edge in edges for end in (self.tails[edge], self.heads[edge]))
        new = {old: index for index, old in enumerate(sorted(kept))}
        return replace(
            self,
            ids=[self.ids[node] for node in new],
            nodes=[self.nodes[node] for node in new],
            restyled={new[node]: each for node, each in self.restyled.items() if node in new},
            tails=[new[self.tails[edge]] for edge in edges],
            heads=[new[self.heads[edge]] for edge in edges],
            edge_attributes={at: styled[edge] for at, edge in enumerate(edges) if edge in styled},
            clusters={new[node]: each for node, each in self.clusters.items() if node in new},
        )


def node_lines(attributes: Attributes, node_id: str = "") -> list[str]:
    r"""A node's label as stripped lines. Each field of a record and each cell of a table is one.

    >>> node_lines({"label": r"{<in> a|b\nc}", "shape": "record"})
    ['a', 'b', 'c']
    """
    label = attributes.get("label", r"\N")
    if not isinstance(label, Html) and attributes.get("shape", "").lower() in ("record", "mrecord"):
        label = re.sub(_RECORD_PART, lambda part: part[1] or "\n", label)
    return label_lines(label, node_id)


def label_lines(label: str, node_id: str = "") -> list[str]:
    """The lines of a plain or HTML label that hold any text."""
    if isinstance(label, Html):
        flowed = " ".join(label.split())
        text = re.sub(_TAG, lambda tag: "\n" if tag[1].lower() in _BREAKING_TAGS else "", flowed)
    elif "\\" not in label:
        text = label
    else:
        escapes = {"n": "\n", "l": "\n", "r": "\n", "G": "", "E": "", "T": "", "H": ""}
        label = re.sub(_ESCAPE, lambda escape: node_id if escape[1] == "N" else escape[0], label)
        text = re.sub(_ESCAPE, lambda escape: escapes.get(escape[1], escape[1]), label)
    if "&" in text:
        from html import unescape

        text = re.sub(_ENTITY, lambda entity: unescape(entity[0]), text)
    return [line for part in text.replace("\xa0", " ").split("\n") if (line := part.strip())]
