"""The stored form of a graph: networkx node-link data, shared by JSON and by whole-graph DOT.

Stored files must open in every later release. A new field of `Node` or `Run` is stored without a
change here. To change the meaning of one, raise `VERSION` and convert older graphs in `migration`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.facts import Facts
from dotgrad.model.findings import Finding
from dotgrad.model.flow import has_forward_flow
from dotgrad.model.graph import Call, Edge, EdgeDetail, Graph, Operand, Scope
from dotgrad.model.invocations import Invocation, Named
from dotgrad.model.migration import migrated
from dotgrad.model.node import Constant, Node, Shape
from dotgrad.model.run import Point, Run
from dotgrad.model.typed_json import Reader, count, finite, read_fields, reader_of, text, typed

FORMAT = "dotgrad"
VERSION = 2

Record = dict[str, Any]

# A call stores these only where they differ from those of the last node that it made.
_SHARED_WITH_CALLS = ("shape", "dtype", "device", "module", "call", "source")
_shared_values = attrgetter(*_SHARED_WITH_CALLS)


def graph_to_data(graph: Graph) -> Record:
    return {
        "format": FORMAT,
        "version": version_of(graph),
        "directed": True,
        "multigraph": True,
        "graph": graph_record(graph),
        "nodes": node_records(graph),
        "edges": [edge_record(edge) for edge in graph.edges()],
    }


def version_of(graph: Graph) -> int:
    """The oldest version that holds the graph, so that older releases read what they can."""
    return 2 if graph.run or has_forward_flow(graph) else 1


def graph_record(graph: Graph) -> Record:
    """What belongs to the graph as a whole."""
    return _without_empty(
        title=graph.title,
        outputs=graph.outputs,
        classes=graph.classes,
        facts=graph.facts.strings(),
        caveats=graph.caveats,
        invocations=list(map(_invocation_record, graph.invocations)),
        undirected=not graph.directed,
        run=graph.run and _run_record(graph.run),
    )


def node_records(graph: Graph) -> list[Record]:
    """The records of all nodes. Each call is in the record of the last node that it made."""
    records = [node_record(graph, index) for index in range(len(graph.nodes))]
    for index, call in enumerate(graph.calls):
        record = {"id": index} | _call_record(call, graph.nodes[call.ops[-1]])
        records[call.ops[-1]].setdefault("calls", []).append(record)
    return records


def node_record(graph: Graph, index: int) -> Record:
    record: Record = {"id": index}
    for key, value in zip(Node._fields, graph.nodes[index], strict=True):
        if value is not None and (value != () or key == "shape"):
            record[key] = _WRITERS.get(key, _plain)(value) if isinstance(value, tuple) else value
    if index in graph.scopes:
        record["scope"] = list(graph.scopes[index])
    return record


def edge_record(edge: Edge) -> Record:
    record = edge._asdict()
    if edge.label is None:
        del record["label"]
    if not edge.result:
        del record["result"]
    return record


def finding_record(finding: Finding) -> Record:
    return {key: value for key, value in finding._asdict().items() if value is not None}


def _call_record(call: Call, last: Node) -> Record:
    node = call.node
    record = _without_empty(
        function=node.op,
        arguments=dict(node.attrs),
        defaults=dict(node.defaults or ()),
        constants=node.constants and _constant_records(node.constants),
        operands=[*map(list, call.operands)],
        ops=list(call.ops[:-1]),
        shapes=call.shapes and _plain(call.shapes),
        mode=call.mode,
    )
    if node.kind != "output" and _shared_values(node) != _shared_values(last):
        differing = [key for key in _SHARED_WITH_CALLS if getattr(node, key) != getattr(last, key)]
        record |= {key: _plain(getattr(node, key)) for key in differing}
    return record


def _constant_records(constants: tuple[tuple[str, Constant], ...]) -> Record:
    return {name: _without_empty(**_plain(constant)) for name, constant in constants}


def _invocation_record(invocation: Invocation) -> Record:
    parent, name, is_module, ops, arguments, results = invocation
    return {"parent": parent, "module" if is_module else "function": name} | _without_empty(
        ops=list(ops), arguments=[*map(list, arguments)], results=[*map(list, results)]
    )


def _run_record(run: Run) -> Record:
    record: Record = _plain(vars(run))
    record["findings"] = [*map(finding_record, run.findings)]
    record["checked"] = [{"rules": rules, "steps": steps} for rules, steps in run.checked]
    return record


def _plain(value: Any) -> Any:
    """The value as JSON holds it."""
    if hasattr(value, "_asdict") and not isinstance(value, Point):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return finite(value) if isinstance(value, float) else value


def _without_empty(**record: Any) -> Record:
    return {key: value for key, value in record.items() if value}


_WRITERS: dict[str, Reader] = {"shape": list, "attrs": dict, "constants": _constant_records}


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise DotgradError(f"the format version is {version!r}, which no dotgrad has written")
    if version > VERSION:
        raise DotgradError(
            f"written by a newer dotgrad in format version {version}, and this one reads up to "
            f"version {VERSION}; upgrade dotgrad"
        )


def graph_from_data(data: Mapping[str, Any]) -> Graph:
    """Rebuild a graph from untrusted data. Fields that this version does not know are skipped."""
    check_version(data.get("version"))
    builder = GraphBuilder()
    place = "the file"
    try:
        nodes, edges = typed(data["nodes"], list), typed(data["edges"], list)
        limits.EDGES.enforce(len(edges))
        ids: dict[object, int] = {}
        for index, record in enumerate(nodes):
            place = f"node {index}"
            is_grouped = record.get("inferred") is not None  # `group` added the module.
            fields = read_fields(Node, record | {"module": None} if is_grouped else record)
            builder.add(Node(fields.pop("kind"), **fields))
            if ids.setdefault(record["id"], index) != index:
                raise ValueError(f"the id {record['id']!r} is used twice")
        place = "a node's scope"
        for index, record in enumerate(nodes):
            if "scope" in record:
                owner, branch = record["scope"]
                builder.graph.scopes[index] = Scope(ids[owner], count(branch))
        place = "a call"
        calls = {
            count(call["id"]): _call(call, last, builder.graph.nodes[last], ids)
            for last, record in enumerate(nodes)
            for call in record.get("calls", ())
        }
        builder.graph.calls = [calls[index] for index in range(len(calls))]
        place = "an edge"
        for record in sorted(edges, key=lambda record: count(record.get("slot", 0))):
            _add_edge(builder, ids[record["source"]], ids[record["target"]], record)
        place = "the graph's description"
        _describe(builder.graph, data.get("graph", {}), ids)
    except KeyError as error:
        raise DotgradError(f"{place} is damaged: it needs {error}, which is not there") from None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise DotgradError(f"{place} is damaged: {error}") from None
    graph = builder.build(keep_order=True)
    graph.validate()
    return migrated(graph)


def _call(record: Record, index: int, last: Node, ids: dict[object, int]) -> Call:
    """`last` is the last node that the call made, and `index` is its number."""
    node = Node("output")
    if last.kind != "output":
        fields = dict(zip(_SHARED_WITH_CALLS, _shared_values(last), strict=True))
        fields |= dict.fromkeys(fields.keys() & record.keys())  # A call may store a None.
        fields |= read_fields(Node, record | {"attrs": record.get("arguments")})
        node = Node("op", text(record["function"]), defaults=fields.pop("defaults", ()), **fields)
    operands = [
        Operand(source if typed(source, int) < 0 else ids[source], count(slot), count(result))
        for source, slot, result in record.get("operands", ())
    ]
    return Call(
        node,
        tuple(operands),
        (*map(ids.__getitem__, record.get("ops", ())), index),
        reader_of(tuple[Shape | None, ...])(record["shapes"]) if "shapes" in record else (),
        text(record["mode"]) if "mode" in record else None,
    )


def _add_edge(builder: GraphBuilder, source: int, target: int, record: Record) -> None:
    kind, slot = record.get("kind", "data"), record.get("slot")
    inferred = typed(record.get("inferred", False), bool)
    label = text(record["label"]) if "label" in record else None
    result = count(record["result"]) if "result" in record else 0
    if kind == "data":
        builder.connect(source, target, EdgeDetail(slot, inferred, label, result))
    elif kind == "forward":
        builder.graph.links.append(Edge(source, target, slot or 0, kind, inferred, label, result))
    elif kind in ("saved", "view"):
        builder.graph.links.append(Edge(source, target, kind=kind, inferred=inferred))
    else:
        raise ValueError(f"{kind!r} is not a kind of edge")


def _describe(graph: Graph, record: Record, ids: dict[object, int]) -> None:
    strings = reader_of(dict[str, str])
    graph.title = text(record["title"]) if "title" in record else None
    if "outputs" in record:
        graph.outputs = [ids[output] for output in record["outputs"]]
    graph.classes = strings(record.get("classes", {}))
    graph.facts = Facts.from_strings(strings(record.get("facts", {})), len(graph.nodes))
    graph.caveats = reader_of(list[str])(record.get("caveats", []))
    graph.invocations = [_invocation(each, ids) for each in record.get("invocations", ())]
    if any(not 0 <= each.parent < at for at, each in enumerate(graph.invocations) if at):
        raise ValueError("an invocation does not follow its caller")
    graph.directed = not record.get("undirected")
    graph.run = _run(record["run"], ids) if "run" in record else None


def _invocation(record: Record, ids: dict[object, int]) -> Invocation:
    arguments, results = (
        tuple([Named(text(name), ids[node], count(result)) for name, node, result in each])
        for each in (record.get("arguments", ()), record.get("results", ()))
    )
    is_module = "module" in record
    name = text(record["module" if is_module else "function"])
    ops = tuple(map(ids.__getitem__, record.get("ops", ())))
    return Invocation(typed(record["parent"], int), name, is_module, ops, arguments, results)


def _run(record: Record, ids: dict[object, int]) -> Run:
    checked = [each | {"reason": each["steps"]} for each in record.get("checked", ())]
    run: Run = reader_of(Run)(record | {"checked": checked})
    findings = [x._replace(nodes=tuple(ids[node] for node in x.nodes)) for x in run.findings]
    return replace(run, findings=findings)
