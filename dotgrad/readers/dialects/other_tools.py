"""The graphs of torchview, torch.fx, Keras, micrograd and hiddenlayer.

Each tool is known by the text of its labels, which is the same in its DOT and in its SVG. A tool
is recognised only if every node is written as that tool writes them.
"""

from __future__ import annotations

import re
from collections import Counter

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import Graph
from dotgrad.model.node import Kind, Node, Role, Shape
from dotgrad.readers.brackets import shape_of
from dotgrad.readers.diagram import Diagram, label_lines, node_lines
from dotgrad.readers.lines import portable
from dotgrad.readers.printed_values import with_norm

_TUPLE = re.compile(r"[(\[]((?:[\w?*]{1,40},? ?(?<![\w?*](?=[\w?*])))*)[)\]]")
_TORCHVIEW_TENSORS: dict[str, Kind] = {
    "input-tensor": "value",
    "hidden-tensor": "value",
    "auxiliary-tensor": "value",
    "output-tensor": "output",
}
_FX_TENSOR = re.compile(r"(?:buffer|.*\n(op_code=get_parameter))\n?torch\.(\w+)(\[[\d, ]*\])")
_FX_ATEN = re.compile(r"(?:torch\.ops\.)?(aten|prims?)\.(\w+)(?:\.\w+)?")
_KERAS_HEAD = re.compile(r"(?:([^\s:(]+)(?::? | ?\())?([A-Z]\w*(?:\(\w+\))?)\)?(?: ([a-z]\w*))?")
_KERAS_DETAILS = re.compile(r" (?=input:|(?:Input|Output) (?:shape|dtype):|Activation:)")
_KERAS_ID = re.compile(r"\d{8,}")
_MICROGRAD_FIELD = re.compile(
    r"\b(data|val(?:ue)?|grad(?:ient)?)(?: ?[:=] ?|\s)(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)|None)",
    re.IGNORECASE,
)
_HIDDENLAYER_ID = re.compile(r"\d{10,}|.*/outputs/[\d/]+")
_HIDDENLAYER_FILLS = ("#e8e8e8", "#bcd6fc")
_HIDDENLAYER_SHAPE = re.compile(r"\d{1,18}(?:x\d{1,18})*")
_UNORDERED = "{} does not record the order of an op's inputs"


def interpret(diagram: Diagram) -> Graph | None:
    """The graph, or None if no known tool wrote the diagram."""
    for tool, (read_node, read_graph) in _TOOLS.items() if diagram.directed else ():
        nodes = []
        for node_id, attributes in zip(diagram.ids, diagram.nodes, strict=True):
            lines = node_lines(attributes, node_id)
            if not lines or (node := read_node(lines, node_id)) is None:
                break
            nodes.append(node)
        if 0 < len(nodes) == len(diagram.nodes) and (builder := read_graph(diagram, nodes)):
            graph = builder.build()
            used = {source for sources in graph.inputs for source in sources}
            graph.outputs = graph.outputs or sorted(set(range(len(graph.nodes))) - used)
            graph.reader = tool
            return graph
    return None


def _shape(text: str) -> Shape | None:
    """The shape in the text, if it holds just one.

    >>> _shape("[(None, 28)]"), _shape("(1, 3), (1, 4)")
    ((None, 28), None)
    """
    tuples = _TUPLE.findall(text)
    return shape_of(tuples[0].replace(" ", ",")) if len(tuples) == 1 else None


def _torchview(diagram: Diagram, nodes: list[Node]) -> GraphBuilder:
    """A cluster is labelled with its module's class and has no name, so modules are numbered."""
    paths: dict[str, str] = {}
    classes: dict[str, str] = {}
    siblings: Counter[str] = Counter()
    for index in sorted(diagram.clusters):
        path = ""
        for cluster, label in diagram.clusters[index]:
            if cluster not in paths:
                class_name = " ".join(label_lines(label))
                stem = f"{path}.{class_name}" if path else class_name
                siblings[stem] += 1
                paths[cluster] = f"{stem}_{siblings[stem]}"
                classes[paths[cluster]] = class_name
            path = paths[cluster]
        nodes[index] = nodes[index]._replace(module=path)
    builder = diagram.builder(nodes, with_labels=True)
    builder.graph.classes = classes
    return builder


def _torchview_node(lines: list[str], node_id: str) -> Node | None:
    if len(lines) < 2 or not re.fullmatch(r"depth:\d+", lines[1]):
        return None
    shape = _shape(lines[-1])
    if kind := _TORCHVIEW_TENSORS.get(lines[0]):
        return Node(kind, shape=shape, role="input" if lines[0] == "input-tensor" else None)
    return Node("op", lines[0], shape=shape)


def _fx(diagram: Diagram, nodes: list[Node]) -> GraphBuilder:
    builder = diagram.builder(nodes)
    builder.graph.caveats.append(_UNORDERED.format("a torch.fx drawing"))
    return builder


def _fx_node(lines: list[str], node_id: str) -> Node | None:
    rows = {key: value for key, _, value in (line.partition("=") for line in lines)}
    code = rows.get("op_code")
    if stored := _FX_TENSOR.fullmatch("\n".join(lines)):
        kind: Kind = "leaf" if stored[1] else "value"
        return Node(kind, name=node_id, shape=_shape(stored[3]), dtype=stored[2])
    if code is None or "name" not in rows:
        return None
    dtype = rows.get("dtype", "").removeprefix("torch.") or None
    node = Node("op", shape=_shape(rows.get("shape", "")), dtype=dtype)
    target = portable(rows.get("target", code))
    if code == "output":
        return node._replace(kind="output")
    if code in ("placeholder", "get_attr"):
        role: Role | None = "input" if code == "placeholder" else None
        return node._replace(kind="value", name=target, role=role)
    if code == "call_module" and len(lines) > 2:
        settings = (line.partition(": ") for line in lines[3:])
        attrs = {key: value for key, colon, value in settings if colon and key.isidentifier()}
        module = rows["name"].lstrip("%")
        class_name = lines[2].rpartition(".")[2]
        return node._replace(op=class_name, module=module, attrs=tuple(attrs.items()))
    aten = _FX_ATEN.fullmatch(target)
    return node._replace(op=f"{aten[1]}::{aten[2]}" if aten else target.rpartition(".")[2])


def _keras(diagram: Diagram, nodes: list[Node]) -> GraphBuilder | None:
    is_sure = "concentrate" in diagram.attributes or any(node.role or node.shape for node in nodes)
    return diagram.builder(nodes) if is_sure else None


def _keras_node(lines: list[str], node_id: str) -> Node | None:
    """Versions differ in where the cells go, but the name and the class always come first."""
    if not _KERAS_ID.fullmatch(node_id):
        return None
    if "input:" in lines[1:2] and len(lines) == 6 and "output:" in lines[4:5]:
        lines = [lines[0], lines[3], "input:", lines[2], "output:", lines[5]]
    head, *details = _KERAS_DETAILS.split(" ".join(lines))
    found = _KERAS_HEAD.fullmatch(head)
    if found is None:
        return None
    name, class_name, activation = found.groups()
    shape = _shape(lines[-1]) if "output:" in lines else None
    for detail in details:
        key, _, value = detail.partition(": ")
        shape = _shape(value) if key == "Output shape" else shape
        activation = value if key == "Activation" else activation
    if class_name == "InputLayer":
        return Node("value", name=name, shape=shape, role="input")
    attrs = (("activation", activation),) if activation else ()
    return Node("op", class_name, shape=shape, module=name, attrs=attrs)


def _micrograd(diagram: Diagram, nodes: list[Node]) -> GraphBuilder | None:
    """An op and the value that it makes are drawn as two nodes, and become one."""
    if all(node.kind == "op" for node in nodes):
        return None
    edges = list(zip(diagram.tails, diagram.heads, strict=True))
    results = {tail: head for tail, head in edges if nodes[tail].kind == "op"}
    alternating = all(nodes[tail].kind != nodes[head].kind for tail, head in edges)
    if not alternating or len(results) != sum(node.kind == "op" for node in nodes):
        return None
    makers = {value: nodes[op].op for op, value in results.items()}
    builder = GraphBuilder()
    numbers = {
        index: builder.add(node._replace(kind="op", op=makers[index]) if index in makers else node)
        for index, node in enumerate(nodes)
        if node.kind != "op"
    }
    for tail, head in edges:
        if head in results:
            builder.connect(numbers[tail], numbers[results[head]])
    builder.graph.caveats.append(_UNORDERED.format("micrograd"))
    return builder


def _micrograd_node(lines: list[str], node_id: str) -> Node | None:
    """People retype this label from a lecture, so its punctuation and its fields vary."""
    text = "\n".join(lines)
    fields = {key[0].lower(): value for key, value in _MICROGRAD_FIELD.findall(text)}
    if not fields:
        return Node("op", text) if len(lines) == 1 and node_id != text else None
    name = " ".join(_MICROGRAD_FIELD.sub("", text).replace("|", " ").split()).strip(" ,;:")
    size = fields.get("g", "None")
    grad = None if size.lower() == "none" else with_norm(float(size), ())
    return Node("leaf", name=name or None, shape=(), grad=grad)


def _hiddenlayer(diagram: Diagram, nodes: list[Node]) -> GraphBuilder | None:
    if any(each.get("fillcolor", "").lower() not in _HIDDENLAYER_FILLS for each in diagram.nodes):
        return None
    for edge, tail in enumerate(diagram.tails):
        if sizes := _HIDDENLAYER_SHAPE.fullmatch(" ".join(diagram.edge_lines(edge))):
            nodes[tail] = nodes[tail]._replace(shape=shape_of(sizes[0].replace("x", ",")))
    builder = diagram.builder(nodes)
    if any(node.attrs or " > " in (node.op or "") for node in nodes):
        builder.graph.caveats.append("hiddenlayer folded some layers; each fold counts as one op")
    return builder


def _hiddenlayer_node(lines: list[str], node_id: str) -> Node | None:
    if not _HIDDENLAYER_ID.fullmatch(node_id):
        return None
    repeats = re.fullmatch(r"x(\d+)", lines[-1]) if len(lines) > 1 else None
    return Node("op", lines[0], attrs=(("repeats", repeats[1]),) if repeats else ())


# For each tool, what one label means, and how the nodes make a graph. Each may reject the diagram.
_TOOLS = {
    "torchview": (_torchview_node, _torchview),
    "fx": (_fx_node, _fx),
    "hiddenlayer": (_hiddenlayer_node, _hiddenlayer),
    "keras": (_keras_node, _keras),
    "micrograd": (_micrograd_node, _micrograd),
}
