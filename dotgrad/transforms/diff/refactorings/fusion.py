"""Layers side by side on one input, which the other graph has as one layer and a split.

q(x), k(x), v(x)        qkv(x).chunk(3, -1)
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from dotgrad.base.wording import listed
from dotgrad.model import ops
from dotgrad.model.diff import Difference, Kind
from dotgrad.model.names import numbers_in, sorted_span_name
from dotgrad.model.node import Node
from dotgrad.model.paths import reached
from dotgrad.transforms.diff.refactorings import Refactoring
from dotgrad.transforms.diff.side import Side
from dotgrad.transforms.diff.wrappers import parameter_names


class _Group(NamedTuple):
    """Layers of one module that take one value. `ops` include the moves of their results."""

    module: str
    names: list[str]
    ops: list[int]
    leaves: list[int]


def find_fusions(first: Side, second: Side) -> list[Refactoring]:
    if parameter_names(first.file) == parameter_names(second.file):
        return []
    old, new = _groups(first, second), _groups(second, first)
    found: dict[tuple[Kind, str], list[tuple[_Group, _Group]]] = {}
    for key in old:
        for was, now in zip(old[key], new.get(key, ()), strict=False):
            many, one = sorted((was, now), key=lambda group: -len(group.names))
            side = first if one is was else second
            is_split = any(ops.label(side.nodes[op].op or "") in ops.SELECTIONS for op in one.ops)
            if len(many.names) > 1 == len(one.names) and is_split:
                kind: Kind = "split" if one is was else "fused"
                text = f"{listed(was.names, 6)} {kind} into {listed(now.names, 6)}"
                found.setdefault((kind, text), []).append((was, now))
    refactorings = []
    for (kind, text), pairs in found.items():
        before = [node for was, _ in pairs for node in _contracted(first, was)]
        after = [node for _, now in pairs for node in _contracted(second, now)]
        where = sorted_span_name(now.module or "the model" for _, now in pairs)
        change = Difference(kind, where, f"{text} in {where}", tuple(before), tuple(after))
        refactorings.append(Refactoring(change, before, after))
    return refactorings


def _groups(side: Side, other: Side) -> dict[Hashable, list[_Group]]:
    """Of the layers that `other` lacks. The key is the same for a group and for its fusion."""
    known = {(other.nodes[leaf].name, other.nodes[leaf].shape) for leaf in other.tensors}
    layers = side.layers_as_stored
    groups: dict[Hashable, _Group] = {}
    for op, leaves in layers.weights.of.items():
        layer, weights = layers.layer(op), [side.nodes[leaf] for leaf in leaves]
        is_new = all(node.name and (node.name, node.shape) not in known for node in weights)
        if op != layer.main or layer.type not in ("Linear", "Conv") or not is_new:
            continue
        taken = {source for member in layer.ops for source in side.graph.inputs[member]}
        data = {layers.origins.get(each, each) for each in taken.difference(layer.ops)}
        matrix = max(weights, key=lambda node: node.elements)
        module, _, name = (matrix.name or "").removesuffix(".weight").rpartition(".")
        key = (module, frozenset(each for each in data if each not in layers.weights.carried))
        group = groups.setdefault(key, _Group(module, [], [], []))
        group.names.append(name)
        group.ops.extend(_with_moves(side, layer.ops))
        group.leaves.extend(layers.parameters(layer))
    found: dict[Hashable, list[_Group]] = {}
    for group in groups.values():
        nodes = [side.nodes[leaf] for leaf in group.leaves]
        if all(side.uses[leaf] == 1 for leaf in group.leaves):
            sizes = sum(node.elements for node in nodes), *{(n.dtype, n.status) for n in nodes}
            found.setdefault((numbers_in(group.module), sizes), []).append(group)
    return found


def _with_moves(side: Side, members: list[int]) -> list[int]:
    """And the views and splits that follow, which differ with the fusion. Casts do not."""
    moves = side.layers_as_stored.wiring.moves
    found = reached(members, lambda op: filter(side.is_move, side.users_of([op]) & moves.keys()))
    return sorted(op for op in found if side.present[op])


def _contracted(side: Side, group: _Group) -> list[int]:
    """Make one op of the group, and return the nodes of its layers."""
    layers, nodes = side.layers_as_stored, side.with_parts([*group.ops, *group.leaves])
    host = min(op for op in group.ops if not side.is_move(op))
    parts = [op for op in group.ops if op != host]
    side.contract([*group.leaves, *parts, host], Node("op", "Linear", module=group.module))
    side.explained.update(nodes)
    products = [op for op in nodes if op in layers.weights.of]
    return sorted({*group.leaves, *[op for each in products for op in layers.layer(each).ops]})
