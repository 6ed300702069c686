"""An SVG that Graphviz drew, which still holds every node, edge and label.

    <g id="edge7" class="edge"><title>a&#45;&gt;b</title>…</g>

The file is in paint order; the number in each `id` restores the order of the DOT, and with it the
order of arguments. Only the `<svg>` element reaches the XML parser. A DOCTYPE stands before it, so
no DTD is ever read and no entity can be declared.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects import interpret
from dotgrad.readers.source import Source

_ROOT = re.compile(r"<(?:\w{1,20}:)?svg[\s>]")
_ROOT_END = re.compile(r"</(?:\w{1,20}:)?svg\s*>")
_XML_START = re.compile(r"\s*<(?:\?xml|!DOCTYPE svg|svg[\s>])")
_GRAPH_GROUP = re.compile(r"""<(?:\w{1,20}:)?g\s[^<>]{0,500}class\s*=\s*["']graph["' ]""")
_POINT = re.compile(r"(-?\d{1,9}(?:\.\d{1,20})?),(-?\d{1,9}(?:\.\d{1,20})?)")
_SERIAL = re.compile(r"(?:node|edge)(\d{1,9})$")
_ARROW = re.compile(r"(?=(->|--))")
_SHAPES = ("polygon", "ellipse", "path")
# An id can hold `->` and `:` itself, so an edge's title is tried at this many places at most.
_MOST_CUTS = 20


@dataclass
class _SvgGroup:
    """The drawing of one graph, cluster, node or edge."""

    kind: str
    serial: int
    line: int
    title: str = ""
    texts: list[str] = field(default_factory=list)
    shapes: list[tuple[str, dict[str, str]]] = field(default_factory=list)

    @property
    def label(self) -> str:
        """The text, escaped as in DOT."""
        return "\n".join(self.texts).replace("\\", "\\\\").replace("&", "&amp;")

    def points(self) -> list[tuple[float, float]]:
        """Points on the first shape, or its centre."""
        shape = self.shapes[0][1] if self.shapes else {}
        text = shape.get("points") or shape.get("d") or f"{shape.get('cx')},{shape.get('cy')}"
        return [(float(x), float(y)) for x, y in _POINT.findall(text)]


def recognises(source: Source) -> bool:
    text = source.text
    return bool(_ROOT.search(text) and (_XML_START.match(text) or _GRAPH_GROUP.search(text)))


def read(source: Source) -> list[Graph]:
    text = source.text
    graphs = []
    position, line = 0, 1
    while root := _ROOT.search(text, position):
        end = _ROOT_END.search(text, root.end())
        line += text.count("\n", position, root.start())
        position = end.end() if end else len(text)
        element = text[root.start() : position]
        if _GRAPH_GROUP.search(element):
            graphs.append(interpret(_diagram(_GroupCollector(line).groups_of(element))))
        line += element.count("\n")
    if not graphs:
        raise DotgradError(
            "this is not an SVG as Graphviz writes it, with a titled group for each node; "
            "make one with `dot -Tsvg`, and do not pass it through an editor or optimiser"
        )
    return graphs


class _GroupCollector:
    """Gathers groups from the events of the XML parser."""

    def __init__(self, first_line: int) -> None:
        from xml.parsers import expat

        self._parser = expat.ParserCreate()
        self._offset = first_line - 1
        self._groups: list[_SvgGroup] = []
        self._owners: list[_SvgGroup | None] = [None]
        self._characters: list[str] = []
        self._most_nesting = limits.NESTING.value
        self._longest_label = limits.LABEL_LENGTH.value

    def groups_of(self, element: str) -> list[_SvgGroup]:
        from xml.parsers import expat

        parser = self._parser
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters.append
        try:
            # Browsers write this entity when they save a page.
            parser.Parse(element.replace("&nbsp;", "&#160;").encode("utf-8", "replace"), True)
        except expat.ExpatError as error:
            raise DotgradError(
                f"the SVG is damaged or cut short: {expat.ErrorString(error.code)}",
                line=error.lineno + self._offset,
            ) from None
        return self._groups

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        line = self._parser.CurrentLineNumber + self._offset
        if len(self._owners) > self._most_nesting:
            raise limits.NESTING.refusal(line)
        owner = self._owners[-1]
        kind = attributes.get("class", "").partition(" ")[0]
        if tag == "g" and kind in ("graph", "cluster", "node", "edge"):
            serial = _SERIAL.search(attributes.get("id", "")[-20:])
            owner = _SvgGroup(kind, int(serial[1]) if serial else 0, line)
            self._groups.append(owner)
        elif tag in _SHAPES and owner:
            owner.shapes.append((tag, attributes))
        elif tag in ("title", "text"):
            self._characters.clear()
        self._owners.append(owner)

    def _end(self, tag: str) -> None:
        tag = tag.rpartition(":")[2]
        owner = self._owners.pop()
        if owner and tag in ("title", "text"):
            text = "".join(self._characters).replace("\xa0", " ")
            if len(text) > self._longest_label:
                raise limits.LABEL_LENGTH.refusal(owner.line)
            if tag == "text":
                owner.texts.append(" ".join(text.split("\n")))
            else:
                owner.title = owner.title or text.strip()


def _diagram(groups: list[_SvgGroup]) -> Diagram:
    nodes, edges, clusters, wholes = (
        sorted((group for group in groups if group.kind == kind), key=lambda group: group.serial)
        for kind in ("node", "edge", "cluster", "graph")
    )
    if wholes and wholes[0].title == "dotgrad":
        raise DotgradError(
            "dotgrad drew this picture, which leaves detail out; "
            "read the original file, or the JSON of the same command"
        )
    limits.NODES.enforce(len(nodes))
    limits.EDGES.enforce(len(edges))
    diagram = Diagram(ids=[node.title for node in nodes])
    if wholes and wholes[0].texts:
        diagram.attributes["label"] = wholes[0].label
    for node in nodes:
        fill = node.shapes[0][1].get("fill", "none") if node.shapes else "none"
        diagram.nodes.append({"label": node.label, "fillcolor": fill})
    numbers = {title: index for index, title in enumerate(diagram.ids)}
    for index, edge in enumerate(edges):
        tail, arrow, head = _ends(edge, numbers)
        diagram.directed = arrow == "->"
        for title, ends in ((tail, diagram.tails), (head, diagram.heads)):
            if title not in numbers:  # An invisible node is not drawn, though its edges are.
                numbers[title] = len(diagram.ids)
                diagram.ids.append(title)
                diagram.nodes.append({})
            ends.append(numbers[title])
        if attributes := _edge_attributes(edge):
            diagram.edge_attributes[index] = attributes
    diagram.clusters = _memberships(nodes, clusters)
    return diagram


def _ends(edge: _SvgGroup, known: dict[str, int]) -> tuple[str, str, str]:
    """Split `a:port->b` so that as many of its ends as possible are nodes."""
    title = edge.title
    readings = [
        (_node(title[: cut.start()], known), cut[1], _node(title[cut.start() + 2 :], known))
        for _, cut in zip(range(_MOST_CUTS), _ARROW.finditer(title), strict=False)
    ]
    if not readings:
        raise DotgradError(
            "an edge has lost the title that names its ends; use the SVG as Graphviz wrote it",
            line=edge.line,
        )
    return max(readings, key=lambda ends: ((ends[0] in known) + (ends[2] in known), ends[1]))


def _node(end: str, known: dict[str, int]) -> str:
    candidates = (end.rsplit(":", ports)[0] for ports in range(3))
    return next((candidate for candidate in candidates if candidate in known), end)


def _edge_attributes(edge: _SvgGroup) -> dict[str, str]:
    attributes = {"label": edge.label} if edge.texts else {}
    if all(tag == "path" for tag, _ in edge.shapes):
        attributes["dir"] = "none"
    if any(shape.get("stroke-dasharray") == "1,5" for _, shape in edge.shapes):
        attributes["style"] = "dotted"
    return attributes


def _memberships(
    nodes: list[_SvgGroup], clusters: list[_SvgGroup]
) -> dict[int, tuple[tuple[str, str], ...]]:
    """Only position tells which clusters hold a node. Outer clusters are painted first."""
    if not clusters:
        return {}
    centres = {}
    for index, node in enumerate(nodes):
        if points := node.points():
            centres[index] = [(min(axis) + max(axis)) / 2 for axis in zip(*points, strict=True)]
    axes = [sorted((centre[axis], index) for index, centre in centres.items()) for axis in (0, 1)]
    inside: dict[int, tuple[tuple[str, str], ...]] = {}
    for cluster in clusters:
        bounds = [(min(axis), max(axis)) for axis in zip(*cluster.points(), strict=True)]
        strips = [
            (range(bisect_left(axis, (low, 0)), bisect_right(axis, (high, len(nodes)))), axis)
            for axis, (low, high) in zip(axes, bounds, strict=False)
        ]
        strip, axis = min(strips, key=lambda strip: len(strip[0]), default=(range(0), []))
        for _, index in axis[strip.start : strip.stop]:
            if all(
                low <= at <= high for at, (low, high) in zip(centres[index], bounds, strict=True)
            ):
                inside[index] = (*inside.get(index, ()), (cluster.title, cluster.label))
                limits.NESTING.enforce(len(inside[index]), cluster.line)
    return inside
