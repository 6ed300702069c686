"""The graph of an export's calls, which is the same whether the model is trained or frozen.

    autograd's graph    x ··> View --> Addmm --> View --> Mul           (and a buffer, and a T)
    the calls           x --> aten::linear --> aten::mul  other=<the buffer's content>

A constant is an argument here, not a node, so it does not matter how or where it was built.
"""

from __future__ import annotations

from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from dotgrad.model import ops
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.derived import once_per_graph
from dotgrad.model.facts import Facts
from dotgrad.model.graph import Call, EdgeDetail, Graph, Operand
from dotgrad.model.node import Node, Shape

_VIEW, _COPY = "aten::view", "aten::clone"
_source = attrgetter("source")


class CallGraph(NamedTuple):
    """The graph of calls, and how its nodes map to those of the export.

    Attributes:
        graph: The export's tensors and calls. Each call is an `op`, each parameter a `leaf` and
            each input a `value`, whatever needs a gradient. An edge is `forward` only where the
            call ran with gradients off.
        held: For each of its nodes, those of the export that it stands for, oldest first.
        places: For each of its nodes, the main one among those.
        shapes: For the calls that have several results, the shape of each.
        ending_in: By a node of the export, the calls whose last node it is.
    """

    graph: Graph
    held: list[list[int]]
    places: list[int]
    shapes: dict[int, tuple[Shape | None, ...]]
    ending_in: dict[int, list[int]]


@once_per_graph
def call_graph(stored: Graph) -> CallGraph:
    """Copies are left out and a chain of reshapes is one, since neither changes any value."""
    builder, numbers = GraphBuilder(), dict[int, int]()
    found = CallGraph(builder.graph, [], [], {}, {})

    def add_tensor(index: int) -> int:
        numbers[index] = builder.add(_tensor(stored.nodes[index]))
        found.held.append([index])
        found.places.append(index)
        return numbers[index]

    for index, call in _simplified(stored).items():
        sources = [numbers[x] if x in numbers else add_tensor(x) for x, _, _ in call.operands]
        target = numbers[~index] = builder.add(_measured(call, stored), *sources)
        made = stored.calls[index].ops
        computing = made[1:] and [op for op in made if not ops.is_move(stored.nodes[op].op or "")]
        found.places.append((computing or made)[-1])
        found.held.append(list(call.ops))
        found.ending_in.setdefault(made[-1], []).append(target)
        if call.shapes:
            found.shapes[target] = call.shapes
        for at, (_, slot, result) in enumerate(call.operands):
            if slot != at or result or call.mode:
                builder.graph.details[target, at] = EdgeDetail(
                    None if slot == at else slot, False, call.mode, result, bool(call.mode)
                )
    for index, node in enumerate(stored.nodes):
        is_argument = node.kind == "value" and node.role == "input" and node.name
        if (node.role == "parameter" or is_argument) and index not in numbers:
            add_tensor(index)
    graph = builder.build(keep_order=True)
    graph.classes, graph.title = stored.classes, stored.title
    graph.facts = Facts(all_parameters=stored.facts.all_parameters, cuts=stored.facts.cuts)
    return found


def _simplified(stored: Graph) -> dict[int, Call]:
    """The calls that stay, by index. The ops of a dropped call go to its first consumer."""
    uses = Counter([source for call in stored.calls for source, _, _ in call.operands])
    kept: dict[int, Call] = {}
    # For each dropped call, the operand that takes the place of its result, and its ops.
    passed: dict[int, Operand] = {}
    spare: dict[int, tuple[int, ...]] = {}
    for index, call in enumerate(stored.calls):
        if not passed.keys().isdisjoint(map(_source, call.operands)):
            made = [op for source, _, _ in call.operands for op in spare.pop(source, ())]
            operands = [passed.get(x.source, x)._replace(slot=x.slot) for x in call.operands]
            call = call._replace(operands=tuple(operands), ops=(*made, *call.ops))
        if call.node.op in (_VIEW, _COPY) and len(call.operands) == 1:
            source = call.operands[0].source
            earlier = kept.get(~source) if uses[source] == 1 else None
            if earlier and _is_one_reshape(earlier, call):
                del kept[~source]
                call = call._replace(operands=earlier.operands, ops=(*earlier.ops, *call.ops))
            if call.mode is None and call.node.shape == _shape(stored, call.operands[0]):
                passed[~index], spare[~index] = call.operands[0], call.ops
                uses[call.operands[0].source] += uses[~index] - 1
                continue
        kept[index] = call
    return kept


def _is_one_reshape(first: Call, second: Call) -> bool:
    is_alike = (first.node.module, first.mode) == (second.node.module, second.mode)
    return is_alike and first.node.op == second.node.op == _VIEW and len(first.operands) == 1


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
