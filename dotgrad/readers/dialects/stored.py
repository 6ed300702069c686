"""dotgrad's own DOT. A whole graph carries its records in attributes; a picture says it is one."""

from __future__ import annotations

from functools import cache
from operator import itemgetter

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped, listed
from dotgrad.model.graph import Graph
from dotgrad.model.packing import ATTRIBUTE, CHECKSUM, checksum, unpacked
from dotgrad.model.records import Record, check_version, graph_from_data
from dotgrad.readers.diagram import Diagram


def interpret(diagram: Diagram) -> Graph | None:
    """The stored graph, or None if the file is only a picture."""
    data = _record(diagram.attributes.get(ATTRIBUTE, ""))
    if not data:
        raise _edited("the graph's description")
    check_version(data.get("version"))
    if data.get("picture"):
        return None
    edges = [diagram.edge_attributes.get(at, {}) for at in range(len(diagram.tails))]
    parts = diagram.nodes + edges
    unpack = cache(_record)
    records = [unpack(attributes.get(ATTRIBUTE, "")) for attributes in parts]
    if {} in records:
        raise _edited(_place(diagram, records.index({})))
    ids = list(map(_numbered, diagram.ids))
    nodes = [record | {"id": number} for number, record in zip(ids, records, strict=False)]
    # Graphviz's tools may have reordered the statements.
    data["nodes"] = sorted(nodes, key=itemgetter("id"))
    ends = zip(records[len(ids) :], diagram.tails, diagram.heads, strict=True)
    data["edges"] = [each | {"source": ids[tail], "target": ids[head]} for each, tail, head in ends]
    graph = graph_from_data(data)
    graph.reader = "dotgrad"
    stored = [record.get(CHECKSUM, 0) for record in records]
    found = [checksum(attributes.get("label", "")) for attributes in parts]
    if any(stored) and stored != found:  # Files of release 0.1 have no checksums.
        edited = [_place(diagram, at) for at, each in enumerate(found) if each != stored[at]]
        graph.caveats.append(
            f"the label of {listed(edited)} was edited, and the edit is ignored: "
            f"the graph is read from the `{ATTRIBUTE}` attributes"
        )
    return graph


def _place(diagram: Diagram, part: int) -> str:
    names, edge = diagram.ids, part - len(diagram.ids)
    if edge < 0:
        return f"node {names[part]}"
    return f"the edge {names[diagram.tails[edge]]} -> {names[diagram.heads[edge]]}"


def _numbered(name: str) -> int:
    if not (name.isascii() and name.isdigit() and len(name) < 10):
        raise _edited(f"node {name}")
    return int(name)


def _record(text: str) -> Record:
    """Empty if the text is not a record."""
    try:
        return unpacked(text)
    except ValueError:
        return {}


def _edited(part: str) -> DotgradError:
    return DotgradError(
        f"{clipped(part, 80)} is not as dotgrad wrote it; write the file again, or delete the "
        f"graph's `{ATTRIBUTE}` attribute to read it as plain DOT"
    )
