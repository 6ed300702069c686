"""Turns the layers found among an export's calls into layers of the ops that those calls made.

The calls are the same whether a layer is trained or frozen, and so its type is too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dotgrad.base.groups import grouped
from dotgrad.layers.layer import Layer
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.calls import CallGraph

# The one call behind `nn.MultiheadAttention`. Its projections are layers of their own.
MULTI_HEAD_ATTENTION = "aten::multi_head_attention_forward"


def recorded_layers(wiring: Wiring, calls: CallGraph, matched: Iterable[Layer]) -> Iterator[Layer]:
    """`matched` has the layers of several calls. Any other call that computes is one layer."""
    nodes, constants = calls.graph.nodes, wiring.constants
    owners = {op: call for call, held in enumerate(calls.held) if nodes[call].op for op in held}
    made = grouped(sorted(owners), owners.__getitem__)
    groups = {call: layer for layer in matched for call in layer.ops}
    for call, node in enumerate(nodes):
        if node.op and call not in groups:
            # Autograd has one node for a write into a view and for its change to the base.
            is_write = node.op == "aten::copy_slices" and not node.attrs
            write = calls.graph.inputs[call][-1:] if is_write else ()
            if write and write[0] in groups and groups[write[0]].ops == [*write]:
                groups[write[0]].ops.append(call)
            elif not (ops.is_move(node.op) or _holds_layers(wiring, calls, call)):
                groups[call] = Layer(ops.label(node.op), [call], call)
    for kind, own, main, inferred in {layer.main: layer for layer in groups.values()}.values():
        members = sorted([op for call in own for op in made.get(call, ())])
        members = _without_leading_copies(wiring, members, calls.places[own[0]])
        if not constants.issuperset(members):
            steps = [op for op in made.get(main, members) if op not in constants]
            members.sort(key=constants.__contains__, reverse=True)
            yield Layer(kind, members, wiring.most_typical(steps or members), inferred)


def _without_leading_copies(wiring: Wiring, members: list[int], first: int) -> list[int]:
    """A call also holds the copies before it. Leaves out those of other ops and modules."""
    nodes, module = wiring.nodes, wiring.nodes[first].module
    kept, uses = [], dict[int, int]()
    for op in reversed(members):
        is_copy = op < first and op in wiring.moves
        if not (is_copy and (wiring.uses[op] > uses.get(op, 0) or nodes[op].module != module)):
            kept.append(op)
            for source in wiring.inputs[op]:
                uses[source] = uses.get(source, 0) + 1
    return kept[::-1]


def _holds_layers(wiring: Wiring, calls: CallGraph, call: int) -> bool:
    """True also for a custom Function that shows the modules in it, as a frozen checkpoint does."""
    modules = {wiring.nodes[op].module for op in calls.held[call] if op not in wiring.moves}
    return calls.graph.nodes[call].op == MULTI_HEAD_ATTENTION or len(modules) > 1
