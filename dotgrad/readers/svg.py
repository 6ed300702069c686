"""An SVG that Graphviz drew, which still holds every node, edge and label.

    <g id="edge7" class="edge"><title>a&#45;&gt;b</title>…</g>

The file is in paint order; the number in each `id` restores the order of the DOT, and with it the
order of arguments. Only the `<svg>` element reaches the XML parser. A DOCTYPE stands before it, so
no DTD is ever read and no entity can be declared.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects import interpret
from dotgrad.readers.source import Source, check_total

_ELEMENT = re.compile(r"<(?:\w{1,20}:)?svg[\s>].*?(?:</(?:\w{1,20}:)?svg\s*>|\Z)", re.DOTALL)
_GRAPH_GROUP = re.compile(r"""<(?:\w{1,20}:)?g\s[^<>]{0,500}class\s*=\s*["']graph["' ]""")
_POINT = re.compile(r"(-?\d{1,9}(?:\.\d{1,20})?),(-?\d{1,9}(?:\.\d{1,20})?)")
_SERIAL = re.compile(r"(?:node|edge)(\d{1,9})$")
_ARROW = re.compile(r"(?=(->|--))")
_STRAY_TEXT = re.compile(r"(?:</g>|-->)\s*[^<\s]")
_KINDS = ("node", "edge", "cluster", "graph")
_SHAPES = ("polygon", "ellipse", "path")
# An id can hold `->` and `:` itself, so an edge's title is tried at this many places at most.
_MOST_CUTS = 20


class _SvgGroup(NamedTuple):
    """The drawing of one graph, cluster, node or edge. `label` is escaped as in DOT."""

    serial: int
    title: str
    label: str
    shapes: list[Element]

    def bounds(self) -> list[tuple[float, float]]:
        """The least and the greatest x, and the same for y."""
        shape = self.shapes[0].attrib if self.shapes else {}
        text = shape.get("points") or shape.get("d") or f"{shape.get('cx')},{shape.get('cy')}"
        points = [(float(x), float(y)) for x, y in _POINT.findall(text)]
        return [(min(axis), max(axis)) for axis in zip(*points, strict=True)]


def recognises(source: Source) -> bool:
    return _GRAPH_GROUP.search(source.text) is not None


def read(source: Source) -> list[Graph]:
    elements = _ELEMENT.finditer(source.text)
    return [_graph(element) for element in elements if _GRAPH_GROUP.search(element[0])]


def _parsed(element: re.Match[str]) -> Element:
    """Parse the SVG without namespaces, which a web page need not declare."""
    tree, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
    parser.CharacterDataHandler = tree.data
    try:
        # Browsers write this entity when they save a page.
        parser.Parse(element[0].replace("&nbsp;", "&#160;").encode("utf-8", "replace"), True)
    except expat.ExpatError as error:
        line = element.string.count("\n", 0, element.start()) + error.lineno
        cause = expat.ErrorString(error.code)
        raise DotgradError(f"the SVG is damaged or cut short: {cause}", line=line) from None
    return tree.close()


def _graph(element: re.Match[str]) -> Graph:
    nodes, edges, clusters, wholes = _groups(_parsed(element))
    if wholes and wholes[0].title == "dotgrad":
        raise DotgradError(
            "dotgrad drew this picture, which leaves detail out; "
            "read the original file, or the JSON of the same command"
        )
    diagram = _diagram(nodes, edges)
    _assign_clusters(diagram, nodes, clusters)
    diagram.attributes["label"] = wholes[0].label if wholes else ""
    graph = interpret(diagram)
    # Graphviz numbers nodes and edges. It draws no invisible ones, but still writes their comments.
    comments = 0 if graph.reader == "torchviz" else element[0].count("<!--")
    present = max(len(nodes) + len(edges), comments)
    # Its oldest versions count edges in twos.
    step = 2 if len(edges) > 1 and not any(edge.serial % 2 for edge in edges) else 1
    numbered = (nodes[-1].serial if nodes else 0) + (edges[-1].serial // step if edges else 0)
    check_total(graph, "the SVG's nodes and edges", present, max(numbered, present), 0)
    if _STRAY_TEXT.search(element[0]):
        graph.caveats.append("there is stray text inside the SVG, so a part may be cut out")
    return graph


def _groups(root: Element) -> list[list[_SvgGroup]]:
    """The groups of each of the `_KINDS`, in the order of the DOT."""
    parts: dict[tuple[str, Element], list[Element]] = {}
    stack = [(root, list[Element](), 0)]
    while stack:
        element, own, depth = stack.pop()
        limits.NESTING.enforce(depth if len(element) else 0)
        element.tag = element.tag.rpartition(":")[2]
        kind = element.get("class", "").partition(" ")[0]
        if element.tag == "g" and kind in _KINDS:
            own = parts[kind, element] = []
        own.append(element)
        stack += [(child, own, depth + 1) for child in reversed(element)]
    groups = ([_group(own) for key, own in parts.items() if key[0] == kind] for kind in _KINDS)
    return [sorted(each, key=lambda group: group.serial) for each in groups]


def _group(elements: list[Element]) -> _SvgGroup:
    titles, texts = (
        ["".join(each.itertext()).replace("\xa0", " ") for each in elements if each.tag == tag]
        for tag in ("title", "text")
    )
    limits.LABEL_LENGTH.enforce(max(map(len, titles + texts), default=0))
    label = "\n".join(text.replace("\n", " ") for text in texts)
    serial = _SERIAL.search(elements[0].get("id", "")[-20:])
    return _SvgGroup(
        int(serial[1]) if serial else 0,
        titles[0].strip() if titles else "",
        label.replace("\\", "\\\\").replace("&", "&amp;"),
        [each for each in elements if each.tag in _SHAPES],
    )


def _diagram(nodes: list[_SvgGroup], edges: list[_SvgGroup]) -> Diagram:
    limits.NODES.enforce(len(nodes))
    limits.EDGES.enforce(len(edges))
    diagram = Diagram(ids=[node.title for node in nodes])
    for node in nodes:
        fill = node.shapes[0].get("fill", "none") if node.shapes else "none"
        diagram.nodes.append({"label": node.label, "fillcolor": fill})
    numbers = {title: index for index, title in enumerate(diagram.ids)}
    for edge in edges:
        tail, arrow, head = _ends(edge.title, numbers)
        diagram.directed = arrow == "->"
        for title in (tail, head):
            if title not in numbers:  # An invisible node is not drawn, though its edges are.
                numbers[title] = len(diagram.ids)
                diagram.ids.append(title)
                diagram.nodes.append({})
        attributes = {"label": edge.label} if edge.label else {}
        if all(shape.tag == "path" for shape in edge.shapes):
            attributes["dir"] = "none"
        if any(shape.get("stroke-dasharray") == "1,5" for shape in edge.shapes):
            attributes["style"] = "dotted"
        diagram.connect(numbers[tail], numbers[head], attributes)
    return diagram


def _ends(title: str, known: dict[str, int]) -> tuple[str, str, str]:
    """Split `a:port->b` so that as many of its ends as possible are nodes."""
    readings = [
        (_node(title[: cut.start()], known), cut[1], _node(title[cut.start() + 2 :], known))
        for _, cut in zip(range(_MOST_CUTS), _ARROW.finditer(title), strict=False)
    ]
    if not readings:
        raise DotgradError(
            "an edge has lost the title that names its ends; use the SVG as Graphviz wrote it"
        )
    return max(readings, key=lambda ends: ((ends[0] in known) + (ends[2] in known), ends[1]))


def _node(end: str, known: dict[str, int]) -> str:
    candidates = (end.rsplit(":", ports)[0] for ports in range(3))
    return next((candidate for candidate in candidates if candidate in known), end)


def _assign_clusters(diagram: Diagram, nodes: list[_SvgGroup], clusters: list[_SvgGroup]) -> None:
    """Only position tells which clusters hold a node. Outer clusters are painted first."""
    centres = sorted(
        (sum(bounds[1]) / 2, sum(bounds[0]) / 2, index)
        for index, node in enumerate(nodes if clusters else ())
        if (bounds := node.bounds())
    )
    inside = diagram.clusters
    for cluster in clusters:
        (left, right), (top, bottom) = cluster.bounds() or [(1, 0), (1, 0)]
        for _, x, index in centres[bisect_left(centres, (top,)) : bisect_right(centres, (bottom,))]:
            if left <= x <= right:
                inside[index] = (*inside.get(index, ()), (cluster.title, cluster.label))
                limits.NESTING.enforce(len(inside[index]))
