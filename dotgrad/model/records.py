"""The stored form of a graph: networkx node-link data, shared by JSON and by whole-graph DOT.

Stored files must open in every later release. Add fields freely; to change the meaning of one,
raise `VERSION` and migrate older graphs in `migration`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, get_args

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.facts import Facts
from dotgrad.model.findings import Finding, Severity, Skip
from dotgrad.model.flow import has_forward_flow
from dotgrad.model.graph import Call, Edge, EdgeDetail, Graph, Link, Operand, Scope
from dotgrad.model.invocations import Invocation, Named
from dotgrad.model.migration import migrated
from dotgrad.model.node import Constant, Gradient, Kind, Node, Role, Shape, Sketch, Status, Time
from dotgrad.model.run import Point, Run

FORMAT = "dotgrad"
VERSION = 2

Record = dict[str, Any]

_SHARED_WITH_CALLS = ("shape", "dtype", "device", "module", "call", "source")


def node_records(graph: Graph) -> list[Record]:
    """Those of all nodes. A call stands in the record of the last node that it made."""
    records = [node_record(graph, index) for index in range(len(graph.nodes))]
    for index, call in enumerate(graph.calls):
        record = _call_record(call, index, graph.nodes[call.ops[-1]])
        records[call.ops[-1]].setdefault("calls", []).append(record)
    return records


def node_record(graph: Graph, index: int) -> Record:
    """The known facts of one node."""
    record = _node_record(graph.nodes[index], index)
    if index in graph.scopes:
        record["scope"] = list(graph.scopes[index])
    return record


def _node_record(node: Node, index: int) -> Record:
    record: Record = {"id": index}
    for key, value in zip(Node._fields, node, strict=True):
        if value is not None and (value != () or key == "shape"):
            record[key] = list(value) if type(value) is tuple else value
    if node.attrs:
        record["attrs"] = dict(node.attrs)
    if node.grad is not None:
        shape = None if node.grad.shape is None else list(node.grad.shape)
        record["grad"] = node.grad._asdict() | {"shape": shape}
    for key in ("values", "grad_values") if node.values or node.grad_values else ():
        if key in record:
            record[key] = list(map(_statistic, record[key]))
    if node.time is not None:
        record["time"] = node.time._asdict()
    if node.constants:
        record["constants"] = {name: _constant_record(each) for name, each in node.constants}
    return record


def _constant_record(constant: Constant) -> Record:
    record = constant._asdict() | {"sketch": [*map(_statistic, constant.sketch or ())]}
    return {key: list(x) if type(x) is tuple else x for key, x in record.items() if x}


def _call_record(call: Call, index: int, last: Node) -> Record:
    """It leaves out what the record of its `last` node says."""
    node = call.node
    record = {
        "id": index,
        "function": node.op,
        "arguments": dict(node.attrs),
        "defaults": dict(node.defaults or ()),
        "constants": {name: _constant_record(each) for name, each in node.constants},
        "operands": [list(operand) for operand in call.operands],
        "ops": list(call.ops[:-1]),
        "shapes": [None if shape is None else list(shape) for shape in call.shapes],
        "mode": call.mode,
    }
    record = {key: value for key, value in record.items() if value or key == "id"}
    for key in _SHARED_WITH_CALLS if node.kind != "output" else ():
        if (value := getattr(node, key)) != getattr(last, key):
            record[key] = list(value) if type(value) is tuple else value
    return record


def edge_record(edge: Edge) -> Record:
    record = edge._asdict()
    if edge.label is None:
        del record["label"]
    if not edge.result:
        del record["result"]
    return record


def graph_record(graph: Graph) -> Record:
    """What belongs to the graph as a whole."""
    record = {
        "title": graph.title,
        "outputs": graph.outputs,
        "classes": graph.classes,
        "facts": graph.facts.strings(),
        "caveats": graph.caveats,
        "invocations": list(map(_invocation_record, graph.invocations)),
        "undirected": not graph.directed,
        "run": graph.run and _run_record(graph.run),
    }
    return {key: value for key, value in record.items() if value}


def _invocation_record(invocation: Invocation) -> Record:
    parent, name, is_module, ops, arguments, results = invocation
    names = {"arguments": [*map(list, arguments)], "results": [*map(list, results)]}
    record = {"parent": parent, "module" if is_module else "function": name}
    return record | {key: value for key, value in ({"ops": list(ops)} | names).items() if value}


def _invocation(record: Record, ids: dict[object, int]) -> Invocation:
    arguments, results = (
        tuple(Named(_text(name), ids[node], _count(result)) for name, node, result in each)
        for each in (record.get("arguments", ()), record.get("results", ()))
    )
    name = _text(record["module" if "module" in record else "function"])
    ops = tuple(ids[op] for op in record.get("ops", ()))
    return Invocation(
        _typed(record["parent"], int), name, "module" in record, ops, arguments, results
    )


def finding_record(finding: Finding) -> Record:
    return {key: value for key, value in finding._asdict().items() if value is not None}


def _run_record(run: Run) -> Record:
    def series(table: dict[str, list[Point]]) -> Record:
        return {
            name: [[step, _statistic(value)] for step, value in points]
            for name, points in table.items()
        }

    return vars(run) | {
        "losses": series(run.losses),
        "gradients": series(run.gradients),
        "updates": series(run.updates),
        "rates": series(run.rates),
        "findings": [*map(finding_record, run.findings)],
        "checked": [{"rules": rules, "steps": steps} for rules, steps in run.checked],
        "skipped": [skip._asdict() for skip in run.skipped],
    }


def version_of(graph: Graph) -> int:
    """The oldest version that holds the graph, so that older releases read what they can."""
    return 2 if graph.run or has_forward_flow(graph) else 1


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
        nodes, edges = _typed(data["nodes"], list), _typed(data["edges"], list)
        limits.EDGES.enforce(len(edges))
        ids: dict[object, int] = {}
        for index, record in enumerate(nodes):
            place = f"node {index}"
            if ids.setdefault(record["id"], builder.add(_node(record))) != index:
                raise ValueError(f"the id {record['id']!r} is used twice")
        place = "a node's scope"
        for index, record in enumerate(nodes):
            if "scope" in record:
                owner, branch = record["scope"]
                builder.graph.scopes[index] = Scope(ids[owner], _count(branch))
        place = "a call"
        builder.graph.calls = _calls(nodes, builder.graph.nodes, ids)
        place = "an edge"
        for record in sorted(edges, key=lambda record: _count(record.get("slot", 0))):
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


def _node(record: Record) -> Node:
    is_grouped = record.get("inferred") is not None  # `group` added the module.
    known = record | {"module": None} if is_grouped else record
    return Node(_choice(Kind)(record["kind"]), **_fields(known, _NODE_FIELDS))


def _fields(record: Record, readers: Mapping[str, Callable[[Any], Any]]) -> Record:
    """The fields that have a value and a reader. An error names its field."""
    fields = {}
    for key, value in record.items():
        if value is not None and key in readers:
            try:
                fields[key] = readers[key](value)
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"in `{key}`, {error}") from None
    return fields


def _calls(records: list[Record], nodes: list[Node], ids: dict[object, int]) -> list[Call]:
    calls = {}
    for last, record in enumerate(records):
        for each in record.get("calls", ()):
            operands = (
                Operand(source if source < 0 else ids[source], _count(slot), _count(result))
                for source, slot, result in each.get("operands", ())
            )
            calls[_count(each["id"])] = Call(
                _call_node(each, nodes[last]),
                tuple(operands),
                (*[ids[op] for op in each.get("ops", ())], last),
                tuple(None if shape is None else _shape(shape) for shape in each.get("shapes", ())),
                _text(each["mode"]) if "mode" in each else None,
            )
    return [calls[index] for index in range(len(calls))]


def _call_node(record: Record, last: Node) -> Node:
    if last.kind == "output":
        return Node("output")
    shared = {key: getattr(last, key) for key in _SHARED_WITH_CALLS}
    for key in shared.keys() & record.keys():
        shared[key] = None if record[key] is None else _NODE_FIELDS[key](record[key])
    return Node(
        "op",
        _text(record["function"]),
        attrs=_pairs(record.get("arguments", {})),
        defaults=_pairs(record.get("defaults", {})),
        constants=_constants(record.get("constants", {})),
        **shared,
    )


def _constants(table: Any) -> tuple[tuple[str, Constant], ...]:
    return tuple(
        (_text(name), Constant(**{key: read(each[key]) for key, read in _CONSTANT if key in each}))
        for name, each in _typed(table, dict).items()
    )


def _add_edge(builder: GraphBuilder, source: int, target: int, record: Record) -> None:
    kind = record.get("kind", "data")
    inferred = _typed(record.get("inferred", False), bool)
    label = _text(record["label"]) if "label" in record else None
    result = _count(record.get("result", 0))
    if kind in ("saved", "view"):
        builder.graph.links.append(Link(source, target, kind, inferred))
    elif kind == "forward":
        slot = record.get("slot", 0)
        builder.graph.links.append(Link(source, target, kind, inferred, slot, label, result))
    elif kind == "data":
        builder.connect(source, target, EdgeDetail(record.get("slot"), inferred, label, result))
    else:
        raise ValueError(f"{kind!r} is no kind of edge")


def _describe(graph: Graph, record: Record, ids: dict[object, int]) -> None:
    graph.title = _text(record["title"]) if "title" in record else None
    if "outputs" in record:
        graph.outputs = [ids[output] for output in record["outputs"]]
    graph.classes = dict(_pairs(record.get("classes", {})))
    graph.facts = Facts.from_strings(dict(_pairs(record.get("facts", {}))), len(graph.nodes))
    graph.caveats = list(_texts(record.get("caveats", [])))
    graph.invocations = [_invocation(each, ids) for each in record.get("invocations", ())]
    if any(not 0 <= each.parent < at for at, each in enumerate(graph.invocations) if at):
        raise ValueError("an invocation does not follow its caller")
    graph.directed = not record.get("undirected")
    graph.run = _run(record["run"], ids) if "run" in record else None


def _run(record: Record, ids: dict[object, int]) -> Run:
    def series(table: Any) -> dict[str, list[Point]]:
        return {_text(name): [*map(_point, points)] for name, points in table.items()}

    return Run(
        steps=_count(record["steps"]),
        shown_step=_count(record["shown_step"]),
        ending=None if record["ending"] is None else _text(record["ending"]),
        losses=series(record["losses"]),
        gradients=series(record["gradients"]),
        findings=[_finding(each, ids) for each in record["findings"]],
        skipped=[Skip(_texts(each["rules"]), _text(each["reason"])) for each in record["skipped"]],
        ignored=_count(record["ignored"]),
        checked=[
            Skip(_texts(one["rules"]), _text(one["steps"])) for one in record.get("checked", ())
        ],
        **_fields(record, {"ignoring": _texts, "updates": series, "rates": series}),
        **_fields(record, dict.fromkeys(("script", "error", "error_source"), _text)),
    )


def _point(pair: Any) -> Point:
    step, value = pair
    number = _statistic(value)
    return Point(_count(step), math.inf if number is None else number)


def _finding(record: Record, ids: dict[object, int]) -> Finding:
    return Finding(
        _text(record["rule"]),
        _choice(Severity)(record["severity"]),
        _text(record["where"]),
        _text(record["text"]),
        tuple(ids[node] for node in record["nodes"]),
        _texts(record["places"]),
        _text(record["source"]) if "source" in record else None,
        _count(record["step"]) if "step" in record else None,
    )


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _text(value: Any) -> str:
    text: str = _typed(value, str)
    if len(text) > 100:
        limits.LABEL_LENGTH.enforce(len(text))
    return text


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, _typed(value, list)))


def _pairs(value: Any) -> tuple[tuple[str, str], ...]:
    return tuple((_text(key), _text(text)) for key, text in _typed(value, dict).items())


def _count(value: Any) -> int:
    if not 0 <= _typed(value, int) < 2**63:
        raise ValueError(f"{value} cannot be a count")
    return int(value)


def _shape(value: Any) -> Shape:
    return tuple(None if size is None else _count(size) for size in _typed(value, list))


def _statistic(value: Any) -> float | None:
    return None if value is None or not math.isfinite(value) else float(value)


def _magnitude(value: Any, most: float = math.inf) -> float | None:
    number = _statistic(value)
    if number is not None and not 0 <= number <= most:
        raise ValueError(f"{number:g} is {'negative' if number < 0 else f'above {most:g}'}")
    return number


def _gradient(record: Any) -> Gradient:
    return Gradient(**_fields(record, _GRADIENT_FIELDS))


def _sketch(value: Any) -> Sketch:
    return tuple(math.inf if x is None else x for x in map(_statistic, _typed(value, list)))


def _time(record: Any) -> Time:
    seconds = _fields(record, dict.fromkeys(Time._fields, _magnitude))
    return Time(**{name: value or 0.0 for name, value in seconds.items()})


def _choice(literal: Any) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if value not in literal.__args__:
            raise ValueError(f"{value!r} is none of {', '.join(get_args(literal))}")
        return value

    return check


_GRADIENT_FIELDS: dict[str, Callable[[Any], Any]] = {
    "norm": _magnitude,
    "shape": _shape,
    "finite": lambda value: _typed(value, bool),
    "rms": _magnitude,
    "max_abs": _magnitude,
    "zero_share": lambda value: _magnitude(value, 1),
}
_NODE_FIELDS: dict[str, Callable[[Any], Any]] = {
    "op": _text,
    "name": _text,
    "shape": _shape,
    "dtype": _text,
    "device": _text,
    "module": _text,
    "call": _count,
    "source": _text,
    "saved_bytes": _count,
    "attrs": _pairs,
    "grad": _gradient,
    "role": _choice(Role),
    "status": _choice(Status),
    "aliases": _texts,
    "time": _time,
    "values": _sketch,
    "grad_values": _sketch,
    "constants": _constants,
}
_CONSTANT: list[tuple[str, Callable[[Any], Any]]] = list(
    zip(Constant._fields, (_shape, _text, _sketch, _text, _text, _texts), strict=True)
)
