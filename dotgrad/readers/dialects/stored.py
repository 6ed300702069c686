"""dotgrad's own DOT. A whole graph carries its records in attributes; a picture says it is one."""

from __future__ import annotations

from operator import itemgetter

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped, listed
from dotgrad.model.graph import Graph
from dotgrad.model.packing import ATTRIBUTE, CHECKSUM, checksum, unpacked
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
    names = diagram.ids
    nodes = [(f"node {name}", each) for name, each in zip(names, diagram.nodes, strict=True)]
    ends = list(zip(diagram.tails, diagram.heads, strict=True))
    edges = [
        (f"the edge {names[tail]} -> {names[head]}", diagram.edge_attributes.get(edge, {}))
        for edge, (tail, head) in enumerate(ends)
    ]
    parts = nodes + edges
    records = [_record(attributes, part) for part, attributes in parts]
    ids = list(map(_numbered, names))
    # Graphviz's tools may have reordered the statements.
    data["nodes"] = sorted(
        (record | {"id": number} for number, record in zip(ids, records, strict=False)),
        key=itemgetter("id"),
    )
    data["edges"] = [
        record | {"source": ids[tail], "target": ids[head]}
        for record, (tail, head) in zip(records[len(ids) :], ends, strict=True)
    ]
    graph = graph_from_data(data)
    graph.reader = "dotgrad"
    if any(CHECKSUM in record for record in records):  # Files of release 0.1 have none.
        edited = [
            part
            for (part, attributes), record in zip(parts, records, strict=True)
            if record.get(CHECKSUM, 0) != checksum(attributes.get("label", ""))
        ]
        if edited:
            graph.caveats.append(
                f"the label of {listed(edited)} was edited, and the edit is ignored: "
                f"the graph is read from the `{ATTRIBUTE}` attributes"
            )
    return graph


def _numbered(name: str) -> int:
    if not (name.isascii() and name.isdigit() and len(name) < 10):
        raise _edited(f"node {name}")
    return int(name)


def _record(attributes: Attributes, part: str) -> Record:
    try:
        return unpacked(attributes.get(ATTRIBUTE, ""))
    except ValueError:
        raise _edited(part) from None


def _edited(part: str) -> DotgradError:
    return DotgradError(
        f"{clipped(part, 80)} is not as dotgrad wrote it; write the file again, or delete the "
        f"graph's `{ATTRIBUTE}` attribute to read it as plain DOT"
    )
