"""The graph of an export's calls, which is the same whether the model is trained or frozen.

    autograd's graph    x ··> View --> Addmm --> View --> Mul           (and a buffer, and a T)
    the calls           x --> aten::linear --> aten::mul  other=<the buffer's content>

A constant is an argument here, not a node, so it does not matter how or where it was built.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from dotgrad.model import ops
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.derived import once_per_graph
from dotgrad.model.facts import Facts
from dotgrad.model.graph import Call, EdgeDetail, Graph, Operand
from dotgrad.model.node import Node, Shape

_VIEW, _COPY = "aten::view", "aten::clone"


class CallGraph(NamedTuple):
    """
    Attributes:
        graph: The export's tensors and calls. Each call is an `op`, each parameter a `leaf` and
            each input a `value`, whatever needs a gradient. An edge is `forward` only where the
            call ran with gradients off.
        held: For each of its nodes, those of the export that it stands for, oldest first.
        places: For each of its nodes, the one among those that stands for it best.
        shapes: For the calls that have several results, the shape of each.
        ending_in: By a node of the export, the calls whose last node it is.
    """

    graph: Graph
    held: list[list[int]]
    places: list[int]
    shapes: dict[int, tuple[Shape | None, ...]]
    ending_in: dict[int, list[int]]

    def operand_shapes(self, node: int) -> list[Shape | None]:
        graph, found = self.graph, []
        for at, source in enumerate(graph.inputs[node]):
            result = graph.details[node, at].result if (node, at) in graph.details else 0
            several = self.shapes.get(source, ())
            found.append(several[result] if result < len(several) else graph.nodes[source].shape)
        return found


@once_per_graph
def call_graph(stored: Graph) -> CallGraph:
    """Copies are left out and a chain of reshapes is one, since neither changes any value."""
    builder, calls = GraphBuilder(), _simplified(stored)
    held: list[list[int]] = []
    places: list[int] = []
    shapes = {}
    ending_in: dict[int, list[int]] = {}
    numbers: dict[int, int] = {}

    def number(source: int) -> int:
        if source not in numbers:
            numbers[source] = builder.add(_tensor(stored.nodes[source]))
            held.append([source])
            places.append(source)
        return numbers[source]

    for index, call in calls.items():
        sources = [number(source) for source, _, _ in call.operands]
        made = stored.calls[index].ops
        computing = (op for op in reversed(made) if not ops.is_move(stored.nodes[op].op or ""))
        places.append(next(computing, made[-1]))
        held.append(list(call.ops))
        target = numbers[~index] = builder.add(_measured(call, stored))
        ending_in.setdefault(made[-1], []).append(target)
        if call.shapes:
            shapes[target] = call.shapes
        for source, (_, slot, result) in zip(sources, call.operands, strict=True):
            detail = EdgeDetail(slot, False, call.mode, result, call.mode is not None)
            builder.connect(source, target, detail)
    for index, node in enumerate(stored.nodes):
        if node.role == "parameter" or (
            node.kind == "value" and node.role == "input" and node.name
        ):
            number(index)
    graph = builder.build(keep_order=True)
    facts = Facts(all_parameters=stored.facts.all_parameters, cuts=stored.facts.cuts)
    graph = replace(graph, classes=stored.classes, facts=facts, title=stored.title)
    return CallGraph(graph, held, places, shapes, ending_in)


def _simplified(stored: Graph) -> dict[int, Call]:
    """The calls that stay, by index. The first to take the result of one that goes gets its ops."""
    uses = Counter([source for call in stored.calls for source, _, _ in call.operands])
    kept: dict[int, Call] = {}
    passed: dict[int, Operand] = {}
    spare: dict[int, tuple[int, ...]] = {}
    for index, call in enumerate(stored.calls):
        if any(source in passed for source, _, _ in call.operands):
            made = [op for source, _, _ in call.operands for op in spare.pop(source, ())]
            operands = [
                passed.get(one.source, one)._replace(slot=one.slot) for one in call.operands
            ]
            call = call._replace(operands=tuple(operands), ops=(*made, *call.ops))
        if call.node.op in (_VIEW, _COPY) and len(call.operands) == 1:
            source = call.operands[0].source
            earlier = kept.get(~source) if call.node.op == _VIEW and uses[source] == 1 else None
            if earlier and earlier.node.op == _VIEW and _is_plain_pair(earlier, call):
                del kept[~source]
                call = call._replace(operands=earlier.operands, ops=(*earlier.ops, *call.ops))
            if call.mode is None and call.node.shape == _shape(stored, call.operands[0]):
                passed[~index], spare[~index] = call.operands[0], call.ops
                uses[call.operands[0].source] += uses[~index] - 1
                continue
        kept[index] = call
    return kept


def _is_plain_pair(first: Call, second: Call) -> bool:
    is_alike = (first.node.module, first.mode) == (second.node.module, second.mode)
    return is_alike and len(first.operands) == 1


def _shape(stored: Graph, operand: Operand) -> Shape | None:
    if operand.source >= 0:
        return stored.nodes[operand.source].shape
    call = stored.calls[~operand.source]
    return call.shapes[operand.result] if operand.result < len(call.shapes) else call.node.shape


def _tensor(node: Node) -> Node:
    if node.role == "input":
        return node._replace(kind="value")
    return node._replace(kind="leaf") if node.role == "parameter" else node


def _measured(call: Call, stored: Graph) -> Node:
    """The call's node, with what was measured of its result."""
    last = stored.nodes[call.ops[-1]]
    if call.node.kind == "output":
        return last
    if not (last.grad or last.values) or last.shape != call.node.shape:
        return call.node
    return call.node._replace(grad=last.grad, values=last.values, grad_values=last.grad_values)
