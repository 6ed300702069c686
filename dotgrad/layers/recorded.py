"""The layers of an export's ops, as its recorded calls give them.

A layer is found among the calls, so it is the same whether it is trained or frozen. It then holds
the ops that those calls made.
"""

from __future__ import annotations

from collections.abc import Iterable

from dotgrad.layers.layer import Layer
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.calls import CallGraph

# It holds several layers, which are found among its ops.
_OPENED = "aten::multi_head_attention_forward"


def recorded_layers(wiring: Wiring, calls: CallGraph, matched: Iterable[Layer]) -> list[Layer]:
    """`matched` has the layers of several calls. Any other call that computes is one layer."""
    nodes = calls.graph.nodes
    owners = {op: call for call, held in enumerate(calls.held) if nodes[call].op for op in held}
    own: dict[int, list[int]] = {}
    for op in sorted(owners):
        own.setdefault(owners[op], []).append(op)
    groups = {call: layer for layer in matched for call in layer.ops}
    for call, node in enumerate(nodes):
        if node.op and call not in groups:
            write = _write_behind(calls, call)
            if write in groups and groups[write].ops == [write]:
                groups[write].ops.append(call)
            elif not (ops.is_move(node.op) or _is_opened(wiring, calls, call)):
                groups[call] = Layer(ops.label(node.op), [call], call)
    found = []
    for layer in {layer.main: layer for layer in groups.values()}.values():
        members = sorted(op for call in layer.ops for op in own.get(call, ()))
        members = _without_leading_copies(wiring, members, calls.places[layer.ops[0]])
        if not wiring.constants.issuperset(members):
            steps = [op for op in own.get(layer.main, members) if op not in wiring.constants]
            main = min(steps or members, key=wiring.ranks.__getitem__)
            members.sort(key=lambda op: op not in wiring.constants)
            found.append(layer._replace(ops=members, main=main, formula=(), operands={}))
    return found


def _without_leading_copies(wiring: Wiring, members: list[int], first: int) -> list[int]:
    """A call also holds the copies before it, which others may use too."""
    inside, module = set(members), wiring.nodes[first].module
    for op in reversed(members):
        if op in wiring.moves and op < first:
            is_shared = wiring.uses[op] > sum(wiring.inputs[user].count(op) for user in inside)
            if is_shared or wiring.nodes[op].module != module:
                inside.remove(op)
    return [op for op in members if op in inside]


def _write_behind(calls: CallGraph, call: int) -> int | None:
    """Autograd has one node for a write into a view and for its change to the base."""
    node, sources = calls.graph.nodes[call], calls.graph.inputs[call]
    return sources[-1] if node.op == "aten::copy_slices" and sources and not node.attrs else None


def _is_opened(wiring: Wiring, calls: CallGraph, call: int) -> bool:
    """So is a custom Function that shows the modules inside it, as a frozen checkpoint does."""
    modules = {wiring.nodes[op].module for op in calls.held[call] if op not in wiring.moves}
    return calls.graph.nodes[call].op == _OPENED or len(modules) > 1
