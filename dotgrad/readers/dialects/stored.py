"""dotgrad's own DOT. A whole graph carries its records in attributes; a picture says it is one."""

from __future__ import annotations

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.model.packing import ATTRIBUTE, unpacked
from dotgrad.model.records import Record, check_version, graph_from_data
from dotgrad.readers.diagram import Attributes, Diagram
from dotgrad.readers.dialects import generic

PICTURE_CAVEAT = (
    "read from a folded picture, so detail is missing; "
    "use the original file, or the JSON of the same command"
)


def interpret(diagram: Diagram) -> Graph:
    data = _record(diagram.attributes, "the graph")
    check_version(data.get("version"))
    if data.get("picture"):
        graph = generic.interpret(diagram)
        graph.title = None
        graph.caveats.append(PICTURE_CAVEAT)
        return graph
    ids = [_numbered(name) for name in diagram.ids]
    nodes = [
        _record(attributes, f"node {name}") | {"id": number}
        for name, number, attributes in zip(diagram.ids, ids, diagram.nodes, strict=True)
    ]
    # Graphviz's tools may have reordered the statements.
    data["nodes"] = sorted(nodes, key=lambda record: record["id"])
    data["edges"] = [
        _record(diagram.edge_attributes.get(edge, {}), f"edge {ids[tail]} -> {ids[head]}")
        | {"source": ids[tail], "target": ids[head]}
        for edge, (tail, head) in enumerate(zip(diagram.tails, diagram.heads, strict=True))
    ]
    graph = graph_from_data(data)
    graph.reader = "dotgrad"
    return graph


def _numbered(name: str) -> int:
    if not (name.isascii() and name.isdigit() and len(name) < 10):
        raise _edited(f"node {name}")
    return int(name)


def _record(attributes: Attributes, what: str) -> Record:
    try:
        return unpacked(attributes[ATTRIBUTE])
    except (KeyError, ValueError):
        raise _edited(what) from None


def _edited(what: str) -> DotgradError:
    return DotgradError(
        f"{what} is not as dotgrad wrote it; write the file again, or delete the graph's "
        f"`{ATTRIBUTE}` attribute to read it as plain DOT"
    )
