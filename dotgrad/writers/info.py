"""The result of `info`: one screen about a graph, or a table of several."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from dotgrad.base.wording import byte_size, clipped, counted, listed, shape_text
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.inventory import Entry, Inventory
from dotgrad.model.names import ranges
from dotgrad.model.node import Node
from dotgrad.model.records import Record
from dotgrad.writers.style import Style
from dotgrad.writers.texts import in_columns, json_text, wrapped

_MARGIN = 12
_GLUE = "\N{NO-BREAK SPACE}"
_MOST_OPS = 8
_LONGEST_NAME = 40


def write_json(inventory: Inventory, style: Style) -> str:
    return json_text(graphs=list(map(_record, inventory.graphs)))


def _record(entry: Entry) -> Record:
    graph = entry.graph
    where_known = {
        "backward_of": entry.backward_of,
        "repeats": entry.repeats,
        "error": graph.facts.error,
        "caveats": graph.caveats,
        "stand_ins": graph.facts.stand_ins,
    }
    return {
        "title": graph.title,
        "reader": graph.reader,
        "ops": entry.ops,
        "leaves": entry.leaves,
        "nodes": len(graph.nodes),
        "edges": graph.edge_count(),
        "parameters": entry.parameters,
    } | {key: value for key, value in where_known.items() if value}


def write_text(inventory: Inventory, style: Style) -> str:
    entries = inventory.graphs
    lines = [] if len(entries) == 1 else _overview(entries)
    for heading, text in _shared_facts(entries) if lines else _facts(entries[0]):
        lines += wrapped(text, heading.ljust(_MARGIN), " " * _MARGIN)
    return "".join(f"{line.replace(_GLUE, ' ')}\n" for line in lines)


def _facts(entry: Entry) -> Iterator[tuple[str, str]]:
    """Headings with their text. One with no text is not shown."""
    graph = entry.graph
    inputs = [node for node in graph.nodes if node.kind == "leaf" and not node.is_parameter]
    inputs += [node for node in graph.nodes if node.kind == "value" and node.role == "input"]
    yield "title", graph.title or ""
    yield "read as", graph.reader or ""
    yield "size", _size(entry)
    if entry.depth is not None:
        yield "depth", f"{counted(entry.depth, 'op')} on the longest path"
    elif graph.directed:
        yield "depth", "none, since the graph has a cycle"
    yield "inputs", listed(list(map(_described, inputs)), 5)
    yield "outputs", listed([_described(graph.nodes[output]) for output in _ends(graph)], 5)
    yield "parameters", _parameters(entry)
    common = [f"{_short(label)}{_GLUE}×{count:,}" for label, count in entry.common_ops]
    yield "ops", listed(common, _MOST_OPS)
    yield "saved", _saved(graph)
    yield "recorded", ", ".join(entry.recorded) or "only the ops and their edges"
    yield from (("caveat", caveat) for caveat in graph.caveats)
    yield "ends in", graph.facts.error or ""


def _ends(graph: Graph) -> list[int]:
    """The outputs or, where the source marks none, the ops that nothing uses."""
    if graph.outputs or not graph.directed:
        return graph.outputs
    used = {source for sources in graph.inputs for source in sources}
    return [at for at, node in enumerate(graph.nodes) if node.kind == "op" and at not in used]


def _size(entry: Entry) -> str:
    graph = entry.graph
    parts = [counted(entry.ops, "op"), counted(entry.leaves, "leaf", "leaves")]
    if forward := graph.kind_counts()["forward"]:
        parts.insert(1, f"{forward:,} more without a gradient")
    if others := len(graph.nodes) - entry.ops - entry.leaves - forward:
        parts.append(counted(others, "other node"))
    inferred = sum(edge.inferred for edge in graph.details.values())
    inferred += sum(link.inferred for link in graph.links)
    edges = counted(graph.edge_count(), "edge")
    return ", ".join([*parts, f"{edges} ({inferred:,} inferred)" if inferred else edges])


def _parameters(entry: Entry) -> str:
    tensors = [node for node in entry.graph.nodes if node.kind != "op" and node.is_parameter]
    if not tensors:
        return ""
    unsized = sum(node.shape is None for node in tensors)
    if unsized == len(tensors):
        return f"{counted(unsized, 'tensor')} of unknown shape"
    notes = Counter(str(node.status) for node in tensors if node.status)
    notes["of unknown shape"] = unsized
    notes["with no name, which may be inputs"] = sum(
        node.name is None and node.role is None for node in tensors
    )
    text = f"{entry.parameters:,} in {counted(len(tensors), 'tensor')}"
    if stand_ins := entry.graph.facts.stand_in_note():
        text += f", {stand_ins}"
    return "; ".join([text, *(f"{count:,} {note}" for note, count in notes.items() if count)])


def _saved(graph: Graph) -> str:
    # Saved tensors that are drawn as nodes may repeat what their ops record.
    if total := sum(node.saved_bytes or 0 for node in graph.nodes if node.kind == "op"):
        return f"{byte_size(total)} for the backward pass"
    count = graph.kind_counts()["saved"]
    return counted(count, "tensor") if count else ""


def _described(node: Node) -> str:
    name = ops.label(node.op) if node.op else node.name
    shape = None if node.shape is None else shape_text(node.shape)
    return f"{_short(name)} ({shape})" if name and shape else _short(name or shape or "unnamed")


def _short(text: str | None) -> str:
    return clipped(" ".join((text or "").split()), _LONGEST_NAME)


def _overview(entries: list[Entry]) -> list[str]:
    readers = sorted({entry.graph.reader for entry in entries if entry.graph.reader})
    heading = counted(len(entries), "graph") + (f", read as {listed(readers)}" if readers else "")
    rows = [["#", "title", "ops", "leaves", "edges", "parameters", ""]]
    for number, entry in enumerate(entries, 1):
        counts = (entry.ops, entry.leaves, entry.graph.edge_count(), entry.parameters)
        ties = (("backward of", entry.backward_of), ("repeats", entry.repeats))
        related = ", ".join(f"{tie} #{other}" for tie, other in ties if other)
        rows.append([str(number), _short(entry.graph.title), *map("{:,}".format, counts), related])
    return [heading, "", *in_columns(rows, "><>>>><"), ""]


def _shared_facts(entries: list[Entry]) -> Iterator[tuple[str, str]]:
    copies = [number for number, entry in enumerate(entries, 1) if entry.repeats]
    originals = sorted({entry.repeats for entry in entries if entry.repeats})
    if copies:
        verb = "repeats" if len(copies) == 1 else "repeat"
        yield "repeats", f"{_numbers(copies)} {verb} {_numbers(originals)}: diff finds no change"
    holders: dict[str, list[int]] = {}
    for number, entry in enumerate(entries, 1):
        for caveat in entry.graph.caveats:
            holders.setdefault(caveat, []).append(number)
    for caveat, numbers in holders.items():
        yield "caveat", f"{_numbers(numbers)}: {caveat}"
    for entry in entries:
        yield "ends in", entry.graph.facts.error or ""
    yield "more", "add #N to the file's name for one graph, here or in any other command"


def _numbers(numbers: list[int]) -> str:
    """
    >>> _numbers([1, 2, 3, 7])
    '#1–3 and #7'
    """
    return listed([f"#{each}" for each in ranges(map(str, numbers))], 6)
