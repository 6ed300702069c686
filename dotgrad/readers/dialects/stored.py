"""dotgrad's own DOT. A whole graph carries its records in attributes; a picture says it is one."""

from __future__ import annotations

from functools import cache
from operator import itemgetter

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped
from dotgrad.model.graph import Graph
from dotgrad.model.packing import ATTRIBUTE, unpacked
from dotgrad.model.records import Record, check_version, graph_from_data
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects import generic

PICTURE_CAVEAT = (
    "read from a folded picture, so detail is missing; "
    "use the original file, or the JSON of the same command"
)


def interpret(diagram: Diagram) -> Graph:
    record = cache(_record)
    data = _record(diagram.attributes.get(ATTRIBUTE))
    check_version(data.get("version"))
    if data.get("picture"):
        graph = generic.interpret(diagram)
        graph.title = None
        graph.caveats.append(PICTURE_CAVEAT)
        return graph
    ids = [_numbered(name) for name in diagram.ids]
    nodes = [
        record(attributes.get(ATTRIBUTE)) | {"id": number}
        for number, attributes in zip(ids, diagram.nodes, strict=True)
    ]
    # Graphviz's tools may have reordered the statements.
    data["nodes"] = sorted(nodes, key=itemgetter("id"))
    data["edges"] = [
        record(diagram.edge_attributes.get(edge, {}).get(ATTRIBUTE))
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


def _record(text: str | None) -> Record:
    try:
        return unpacked(text or "")
    except ValueError:
        raise _edited(f"`{clipped(text, 60)}`" if text else "a node or an edge") from None


def _edited(what: str) -> DotgradError:
    return DotgradError(
        f"{what} is not as dotgrad wrote it; write the file again, or delete the graph's "
        f"`{ATTRIBUTE}` attribute to read it as plain DOT"
    )
