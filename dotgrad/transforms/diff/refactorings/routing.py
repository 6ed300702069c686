"""Finds a mixture of experts whose code is the same, but ran other experts or other tokens.

The experts' part is what lies between a router's choice and the ops that gather their results. It
is taken out only if both graphs have the same parameters there, and the same kinds of step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from dotgrad.model import ops
from dotgrad.model.diff import Difference
from dotgrad.model.names import by_module, lineage, sorted_span_name, without_indices
from dotgrad.model.node import Node
from dotgrad.model.paths import reached
from dotgrad.transforms.diff.side import Side

_CHOICES = ("Topk", "Argmax", "Max", "Max/1", "Multinomial", "Sort", "Sort/1", "Argsort")
_GATHERS = ("IndexAdd", "IndexPut", "IndexPutImpl", "IndexCopy", "ScatterAdd")
# Their settings are an expert's number, or a count of tokens.
_PICKS = ("Select", "Slice", "Index", "Eq")

_ModuleAndCall = tuple[str, int | None]


def other_routing(first: Side, second: Side, ignore: Collection[str]) -> list[Difference]:
    old = _experts(first)
    new = _experts(second) if old else {}
    sides, touched = (first, second), (list[int](), list[int]())
    tensors = [by_module((x, side.nodes[x].module) for x in side.tensors if new) for side in sides]
    modules, others_ran = [], False
    for call in [call for call in old if call in new]:
        module, parts = call[0], ((first, old[call]), (second, new[call]))
        held = [*map(_parameters, sides, (each.get(module, []) for each in tensors))]
        if _steps(*parts[0]) != _steps(*parts[1]) or held[0].keys() != held[1].keys():
            continue
        ran, other = (_ran(*part) for part in parts)
        sizes, other_sizes = (
            Counter((side.nodes[op].module, side.nodes[op].shape) for op in members)
            for side, members in parts
        )
        if ran == other and ("shapes" in ignore or sizes == other_sizes):
            continue
        others_ran |= ran != other
        modules.append(module or "the model")
        names = {side.nodes[x].name for side, members in parts for x in _weights(side, members)}
        for (side, members), leaves, nodes in zip(parts, held, touched, strict=True):
            weights = [leaf for leaf in leaves.values() if side.nodes[leaf].name in names]
            nodes += side.with_parts([*members, *filter(side.present.__getitem__, weights)])
            side.explained.update(side.contract([*weights, *members], "Experts", module))
    # Only the experts that ran on one side alone count as added or removed.
    for at, side in enumerate(sides):
        theirs = {sides[1 - at].graph.nodes[node].module for node in touched[1 - at]}
        side.exclusive.update(x for x in touched[at] if side.graph.nodes[x].module not in theirs)
    where = sorted_span_name(modules)
    text = f"other experts ran in {where}"
    text = text if others_ran else f"the experts of {where} got other tokens"
    return [Difference("routed", where, text, (*touched[0],), (*touched[1],))] if modules else []


def _experts(side: Side) -> dict[_ModuleAndCall, list[int]]:
    """The ops of the experts, by the call of the innermost module that also holds the router."""
    gathers = side.of_family(*_GATHERS)
    choices = by_module((op, side.nodes[op].module) for op in gathers and side.of_family(*_CHOICES))
    ends: dict[_ModuleAndCall, list[int]] = {}
    for op in gathers:
        holders = [module for module in _holders(side.nodes[op]) if module in choices]
        if holders and (holders[-1] or not side.nodes[op].module):
            ends.setdefault((holders[-1], side.nodes[op].call), []).append(op)
    found = {
        (module, call): sorted(_behind(side, last, module) - _behind(side, choices[module], module))
        for (module, call), last in ends.items()
    }
    return {call: members for call, members in found.items() if members}


def _holders(node: Node) -> list[str]:
    return [] if node.module is None else ["", *lineage(node.module)]


def _behind(side: Side, ends: list[int], module: str) -> set[int]:
    """These ops, and those of the module that lead to them."""

    def is_inside(op: int) -> bool:
        return side.is_op(op) and module in _holders(side.nodes[op])

    return set(reached(ends, side.inputs.__getitem__, is_inside))


def _steps(side: Side, members: list[int]) -> set[Hashable]:
    """Each kind of op with the kinds of its inputs, whichever expert runs it and however often."""

    def is_view(index: int) -> bool:
        """torch adds one where an expert has a single token."""
        sources = side.inputs[index]
        has_one_source = len(sources) == 1 and sources[0] < index
        return has_one_source and ops.family(side.nodes[index].op or "") == "Reshape"

    def kind(index: int) -> Hashable:
        while is_view(index):
            (index,) = side.inputs[index]
        node = side.nodes[index]
        label = ops.label(node.op or "")
        if label in _GATHERS or (node.op and not side.inputs[index]):
            return "the sum so far"
        attrs = () if label in _PICKS else node.attrs
        return without_indices(node.name or node.module), node.op, node.dtype, attrs, node.constants

    steps = (op for op in members if not is_view(op))
    return {(side.nodes[op].op, kind(op), *map(kind, side.inputs[op])) for op in steps}


def _parameters(side: Side, tensors: list[int]) -> dict[Hashable, int]:
    nodes = ((leaf, side.nodes[leaf]) for leaf in tensors)
    return {
        (node.name, node.shape, node.dtype, node.status == "frozen"): leaf
        for leaf, node in nodes
        if node.is_parameter and node.module is not None
    }


def _weights(side: Side, members: list[int]) -> Iterable[int]:
    """The parameters that only these ops use."""
    uses = Counter(source for op in members for source in side.inputs[op])
    return (x for x in uses if side.nodes[x].is_parameter and uses[x] == side.uses[x])


def _ran(side: Side, members: list[int]) -> Counter[Hashable]:
    """The ops with their settings, without those that count tokens."""
    return Counter(
        (node.module, node.op, *[each for each in node.attrs if "size" not in each[0]])
        for node in map(side.nodes.__getitem__, members)
    )
