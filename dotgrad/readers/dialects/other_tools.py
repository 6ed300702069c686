"""The graphs of torchview, torch.fx, Keras, micrograd and hiddenlayer.

Each tool is known by the text of its labels, which is the same in its DOT and in its SVG. A tool
is recognised only if every node is written as that tool writes them.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail, Graph
from dotgrad.model.node import Gradient, Kind, Node, Shape
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects.labels import label_lines, node_lines
from dotgrad.readers.lines import portable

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

Meaning = Callable[[list[str], str, str], Node | None]


def interpret(diagram: Diagram) -> Graph | None:
    """The graph, or None if no known tool wrote the diagram."""
    if not diagram.directed or not diagram.nodes:
        return None
    for tool, read in _TOOLS.items():
        if graph := read(diagram):
            graph.reader = tool
            return graph
    return None


def _nodes(diagram: Diagram, meaning: Meaning) -> list[Node] | None:
    """A node for each label, id and fill; None if any of them is not in the tool's style."""
    nodes = []
    for node_id, attributes in zip(diagram.ids, diagram.nodes, strict=True):
        lines = node_lines(attributes, node_id)
        node = meaning(lines, node_id, attributes.get("fillcolor", "").lower()) if lines else None
        if node is None:
            return None
        nodes.append(node)
    return nodes


def _wired(diagram: Diagram, nodes: list[Node], *, labelled: bool = False) -> GraphBuilder:
    builder = GraphBuilder()
    for node in nodes:
        builder.add(node)
    for edge, (tail, head) in enumerate(zip(diagram.tails, diagram.heads, strict=True)):
        label = _edge_label(diagram, edge) if labelled else ""
        builder.connect(tail, head, EdgeDetail(label=label or None))
    if not builder.graph.outputs:
        used = set(diagram.tails)
        builder.graph.outputs = [index for index in range(len(nodes)) if index not in used]
    return builder


def _edge_label(diagram: Diagram, edge: int) -> str:
    return " ".join(label_lines(diagram.edge_attributes.get(edge, {}).get("label", "")))


def _shape(text: str) -> Shape | None:
    """The shape in the text, if it holds just one.

    >>> _shape("[(None, 28)]"), _shape("(1, 3), (1, 4)")
    ((None, 28), None)
    """
    tuples = _TUPLE.findall(text)
    if len(tuples) != 1:
        return None
    sizes = tuples[0].replace(",", " ").split()
    return tuple(int(size) if size.isdecimal() and len(size) < 19 else None for size in sizes)


def _torchview(diagram: Diagram) -> Graph | None:
    nodes = _nodes(diagram, _torchview_node)
    if nodes is None:
        return None
    # A cluster is labelled with its module's class, and has no name.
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
    builder = _wired(diagram, nodes, labelled=True)
    builder.graph.classes = classes
    return builder.build()


def _torchview_node(lines: list[str], node_id: str, fill: str) -> Node | None:
    if len(lines) < 2 or not re.fullmatch(r"depth:\d+", lines[1]):
        return None
    shape = _shape(lines[-1])
    if kind := _TORCHVIEW_TENSORS.get(lines[0]):
        return Node(kind, shape=shape, role="input" if lines[0] == "input-tensor" else None)
    return Node("op", lines[0], shape=shape)


def _fx(diagram: Diagram) -> Graph | None:
    nodes = _nodes(diagram, _fx_node)
    if nodes is None:
        return None
    builder = _wired(diagram, nodes)
    builder.graph.caveats.append(_UNORDERED.format("a torch.fx drawing"))
    return builder.build()


def _fx_node(lines: list[str], node_id: str, fill: str) -> Node | None:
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
        role = "input" if code == "placeholder" else None
        return node._replace(kind="value", name=target, role=role)  # type: ignore[arg-type]
    if code == "call_module" and len(lines) > 2:
        settings = (line.partition(": ") for line in lines[3:])
        attrs = {key: value for key, colon, value in settings if colon and key.isidentifier()}
        module = rows["name"].lstrip("%")
        class_name = lines[2].rpartition(".")[2]
        return node._replace(op=class_name, module=module, attrs=tuple(attrs.items()))
    aten = _FX_ATEN.fullmatch(target)
    return node._replace(op=f"{aten[1]}::{aten[2]}" if aten else target.rpartition(".")[2])


def _keras(diagram: Diagram) -> Graph | None:
    nodes = _nodes(diagram, _keras_node)
    if nodes is None:
        return None
    if (
        not any(node.role or node.shape for node in nodes)
        and "concentrate" not in diagram.attributes
    ):
        return None
    return _wired(diagram, nodes).build()


def _keras_node(lines: list[str], node_id: str, fill: str) -> Node | None:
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


def _micrograd(diagram: Diagram) -> Graph | None:
    """An op and the value that it makes are drawn as two nodes, and become one."""
    nodes = _nodes(diagram, _micrograd_node)
    if nodes is None or all(node.kind == "op" for node in nodes):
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
    feeds = [(numbers[tail], numbers[results[head]]) for tail, head in edges if head in results]
    for source, target in feeds:
        builder.connect(source, target)
    builder.graph.outputs = sorted(set(numbers.values()) - {source for source, _ in feeds})
    builder.graph.caveats.append(_UNORDERED.format("micrograd"))
    return builder.build()


def _micrograd_node(lines: list[str], node_id: str, fill: str) -> Node | None:
    """People retype this label from a lecture, so its punctuation and its fields vary."""
    text = "\n".join(lines)
    fields = {key[0].lower(): value for key, value in _MICROGRAD_FIELD.findall(text)}
    if not fields:
        return Node("op", text) if len(lines) == 1 and node_id != text else None
    name = " ".join(_MICROGRAD_FIELD.sub("", text).replace("|", " ").split()).strip(" ,;:")
    size = abs(float(fields["g"])) if fields.get("g", "None") != "None" else None
    grad = Gradient(size, ()) if math.isfinite(size or 0) else Gradient(None, (), finite=False)
    return Node("leaf", name=name or None, shape=(), grad=None if size is None else grad)


def _hiddenlayer(diagram: Diagram) -> Graph | None:
    nodes = _nodes(diagram, _hiddenlayer_node)
    if nodes is None:
        return None
    for edge, tail in enumerate(diagram.tails):
        if sizes := _HIDDENLAYER_SHAPE.fullmatch(_edge_label(diagram, edge)):
            nodes[tail] = nodes[tail]._replace(shape=tuple(map(int, sizes[0].split("x"))))
    builder = _wired(diagram, nodes)
    if any(node.attrs or " > " in (node.op or "") for node in nodes):
        builder.graph.caveats.append("hiddenlayer folded some layers; each fold counts as one op")
    return builder.build()


def _hiddenlayer_node(lines: list[str], node_id: str, fill: str) -> Node | None:
    if fill not in _HIDDENLAYER_FILLS or not _HIDDENLAYER_ID.fullmatch(node_id):
        return None
    repeats = re.fullmatch(r"x(\d+)", lines[-1]) if len(lines) > 1 else None
    return Node("op", lines[0], attrs=(("repeats", repeats[1]),) if repeats else ())


_TOOLS = {
    "torchview": _torchview,
    "fx": _fx,
    "hiddenlayer": _hiddenlayer,
    "keras": _keras,
    "micrograd": _micrograd,
}
