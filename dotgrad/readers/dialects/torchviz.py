"""The DOT of any version of torchviz.

Colour alone does not settle what a tensor is: a parameter that an op saved is declared twice,
and the later colour wins. So a tensor that feeds an AccumulateGrad is a leaf whatever its fill,
the two become one node, and its other edges mean "saved".
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import compress, count

from dotgrad.base.wording import counted
from dotgrad.model.builder import renumbered, walk_order
from dotgrad.model.graph import Edge, Graph
from dotgrad.model.node import Kind, Node, Shape
from dotgrad.readers.diagram import Attributes, Diagram, node_lines
from dotgrad.readers.dialects.operands import name_inputs, restore_order

_SIZE = re.compile(r"(?:torch\.Size)?\(\[?((?:\d{1,18}L?, ?)*(?:\d{1,18}L?)?)\]?\)")
_AUTOGRAD_OP = re.compile(r"\w+Backward\d*|AccumulateGrad")
# SVG spells some of the colours in hex.
_KINDS: dict[str, Kind] = {
    "lightblue": "leaf",
    "#add8e6": "leaf",
    "orange": "saved",
    "#ffa500": "saved",
    "darkolivegreen1": "output",
    "#caff70": "output",
    "darkolivegreen3": "value",
    "#a2cd5a": "value",
}
_ACCUMULATOR = Node("leaf")


def interpret(diagram: Diagram, *, is_from_file: bool = True) -> Graph | None:
    """The autograd graph, or None if torchviz did not write the diagram.

    In a file, another tool may have reordered the edges.
    """
    # Nodes with equal labels share one map of attributes, which is interpreted once.
    keys = list(map(id, diagram.nodes))
    styles = dict(zip(keys, diagram.nodes, strict=True))
    meanings = {key: _meaning(attributes) for key, attributes in styles.items()}
    if not diagram.directed or not any(map(_is_distinctive, styles.values(), meanings.values())):
        return None
    nodes = list(map(meanings.__getitem__, keys))
    green = {key for key, attributes in styles.items() if _colour_kind(attributes) == "output"}
    outputs = set(compress(count(), map(green.__contains__, keys)))
    for index, earlier in diagram.restyled.items():
        for attributes in earlier:
            if nodes[index].kind == "saved":
                nodes[index] = _meaning(attributes)
            if _colour_kind(attributes) == "output":
                outputs.add(index)
    graph = Graph(nodes, outputs=sorted(outputs), reader="torchviz")
    if any(meaning.op == "" for meaning in meanings.values()):
        _label_by_id(graph, diagram)
    merged = _wire(graph, diagram)
    if is_from_file:
        restore_order(graph, diagram)
    names = {node.name for node in meanings.values() if node.kind == "leaf" and node.shape}
    if None in names and len(names) > 1:
        name_inputs(graph)
    graph.outputs = [merged.get(output, output) for output in graph.outputs]
    return renumbered(graph, [node for node in walk_order(graph) if node not in merged])


def _label_by_id(graph: Graph, diagram: Diagram) -> None:
    """torchviz labels every node, so one that is known only by its address has lost its line."""
    for index, node in enumerate(graph.nodes):
        if node.op == "":
            name = " ".join(node_lines(diagram.nodes[index], diagram.ids[index]))
            graph.nodes[index] = node._replace(op="?" if name.isdigit() else name)
    if lost := graph.nodes.count(Node("op", "?")):
        graph.caveats.append(
            f"the file has no label for {counted(lost, 'node')}; is a part cut out?"
        )


def _colour_kind(attributes: Attributes) -> Kind | None:
    return _KINDS.get(attributes.get("fillcolor", "").lower())


def _meaning(attributes: Attributes) -> Node:
    first, *rest = lines = node_lines(attributes) or [""]
    kind = _colour_kind(attributes)
    if len(lines) <= 2 and (shape := _shape(lines[-1])) is not None:
        name = first if rest and first not in ("Variable", "None") else None
        return Node(kind or "leaf", name=name, shape=shape)
    if first.rpartition("::")[2] == "AccumulateGrad":
        return _ACCUMULATOR
    if first == "NoneType":
        return Node("output")
    pairs = (line.partition(":") for line in rest)
    attrs = tuple((key.strip(), value.strip()) for key, colon, value in pairs if colon)
    return Node("op", first, attrs=attrs)


@lru_cache(maxsize=256)
def _shape(line: str) -> Shape | None:
    size = _SIZE.fullmatch(line)
    return tuple(map(int, re.findall(r"\d+", size[1]))) if size else None


def _is_distinctive(attributes: Attributes, node: Node) -> bool:
    """Whether only torchviz would write such a node."""
    if node.op is not None:
        return _AUTOGRAD_OP.fullmatch(node.op) is not None
    return node is _ACCUMULATOR or _colour_kind(attributes) is not None


def _wire(graph: Graph, diagram: Diagram) -> dict[int, int]:
    """Fill in the edges. Returns, for each tensor that is merged away, its AccumulateGrad."""
    nodes, tails, heads = graph.nodes, diagram.tails, diagram.heads
    is_tensor = [node.op is None and node is not _ACCUMULATOR for node in nodes]
    merged = {
        tail: head
        for tail, head in compress(
            zip(tails, heads, strict=True), map(is_tensor.__getitem__, tails)
        )
        if nodes[head] is _ACCUMULATOR and nodes[tail].shape is not None
    }
    for tensor, leaf in merged.items():
        node = nodes[tensor]
        nodes[leaf] = node if node.kind == "leaf" else node._replace(kind="leaf")

    inputs: list[list[int]] = [[] for _ in nodes]
    for edge, tail, head in zip(count(), tails, heads):
        if not (is_tensor[tail] or is_tensor[head]):
            inputs[head].append(tail)
            continue
        source, target = merged.get(tail, tail), merged.get(head, head)
        if source == head != tail:  # The edge from a tensor to its own AccumulateGrad.
            continue
        style = diagram.edge_attributes.get(edge, {})
        if is_tensor[tail] and is_tensor[head] and style.get("style") == "dotted":
            graph.links.append(Edge(source, target, kind="view"))
        elif is_tensor[head] and (style.get("dir") == "none" or nodes[head].kind == "saved"):
            graph.links.append(Edge(target, source, kind="saved"))
        elif is_tensor[tail] and (tail in merged or nodes[tail].kind in ("saved", "output")):
            graph.links.append(Edge(source, target, kind="saved"))
        else:
            inputs[head].append(tail)
            if is_tensor[head] and nodes[head].kind == "leaf":
                nodes[head] = nodes[head]._replace(kind="value")
    graph.inputs = list(map(tuple, inputs))
    return merged
