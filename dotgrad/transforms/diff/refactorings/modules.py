"""Finds modules that were fused, split, or replaced by a module of another class.

q(x), k(x), v(x)        qkv(x).chunk(3, -1)
mlp = MLP(...)          mlp = MixtureOfExperts(...)
"""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import NamedTuple

from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.diff import Difference, DifferenceKind
from dotgrad.model.names import CONTAINERS, by_module, is_list_item, numbers_in, sorted_span_name
from dotgrad.model.paths import reached
from dotgrad.transforms.diff.describe.sentences import Sentence, merged
from dotgrad.transforms.diff.names import parameter_names
from dotgrad.transforms.diff.places import Location
from dotgrad.transforms.diff.side import Side


class _Projections(NamedTuple):
    """Layers of one module that take one value. `ops` include the views and splits after them."""

    module: str
    names: list[str]
    ops: list[int]
    leaves: list[int]


def fused_layers(first: Side, second: Side) -> list[Difference]:
    """Layers side by side on one input, which the other graph has as one layer and a split."""
    ours, theirs = (
        {(x.nodes[t].name, x.nodes[t].shape) for t in x.tensors} for x in (first, second)
    )
    has_same_names = parameter_names(first.whole) == parameter_names(second.whole)
    if has_same_names or ours <= theirs or theirs <= ours:
        return []
    old, new = _projections(first, theirs), _projections(second, ours)
    found: dict[tuple[DifferenceKind, str], list[tuple[_Projections, _Projections]]] = {}
    for key in old:
        for was, now in zip(old[key], new.get(key, ()), strict=False):
            side, one, many = (first, was, now) if len(was.names) == 1 else (second, now, was)
            is_split = any(ops.label(side.nodes[op].op or "") in ops.SELECTIONS for op in one.ops)
            if len(many.names) > 1 == len(one.names) and is_split:
                kind: DifferenceKind = "split" if one is was else "fused"
                text = f"{listed(was.names, 6)} {kind} into {listed(now.names, 6)}"
                found.setdefault((kind, text), []).append((was, now))
    changes = []
    for (kind, text), pairs in found.items():
        before = tuple(node for was, _ in pairs for node in _contract(first, was))
        after = tuple(node for _, now in pairs for node in _contract(second, now))
        where = sorted_span_name(now.module or "the model" for _, now in pairs)
        changes.append(Difference(kind, where, f"{text} in {where}", before, after))
    return changes


def _projections(side: Side, known: Container[object]) -> dict[object, list[_Projections]]:
    """Those with a name or shape that is not `known`. A group and its fusion have one key."""
    layers = side.layers_as_stored
    moves = {op for op in layers.wiring.moves if _is_view(side, op)}
    groups: dict[Hashable, _Projections] = {}
    for op, leaves in layers.weights.of.items():
        layer, weights = layers.layer(op), [side.nodes[leaf] for leaf in leaves]
        is_new = all(node.name and (node.name, node.shape) not in known for node in weights)
        if op != layer.main or layer.type not in ("Linear", "Conv") or not is_new:
            continue
        taken = {source for member in layer.ops for source in side.graph.inputs[member]}
        data = {layers.origins.get(each, each) for each in taken.difference(layer.ops)}
        matrix = max(weights, key=lambda node: node.elements)
        module, _, name = (matrix.name or "").removesuffix(".weight").rpartition(".")
        key = module, frozenset(each for each in data if each not in layers.weights.carried)
        group = groups.setdefault(key, _Projections(module, [], [], []))
        group.names.append(name)
        members = reached(layer.ops, lambda op: side.users_of([op]) & moves)
        group.ops.extend(sorted(filter(side.present.__getitem__, members)))
        group.leaves.extend(layers.parameters(layer))
    found: dict[object, list[_Projections]] = {}
    for group in groups.values():
        nodes = [side.nodes[leaf] for leaf in group.leaves]
        if all(side.uses[leaf] == 1 for leaf in group.leaves):
            sizes = sum(node.elements for node in nodes), *{(n.dtype, n.status) for n in nodes}
            found.setdefault((numbers_in(group.module), sizes), []).append(group)
    return found


def _is_view(side: Side, op: int) -> bool:
    """Views and splits differ with the fusion, but casts do not."""
    return ops.is_move(side.nodes[op].op or "") and side.family(op) != "Cast"


def _contract(side: Side, group: _Projections) -> list[int]:
    """Make one op of the group, and return the nodes of its layers."""
    layers = side.layers_as_stored
    host = min(op for op in group.ops if not _is_view(side, op))
    members = [*group.leaves, *[op for op in group.ops if op != host], host]
    nodes = side.contract(members, "Linear", group.module)
    own = {op for each in nodes if each in layers.weights.of for op in layers.layer(each).ops}
    side.explained.update(nodes)
    side.exclusive.update(own, group.leaves)
    return sorted(own.union(group.leaves))


def replaced_modules(first: Side, second: Side) -> list[Difference]:
    """Modules that now have another class, and mostly other parameters."""
    old, new = first.graph.classes, second.graph.classes
    # An inserted layer gives its number to another class, so a number does not name a module.
    modules = [
        module
        for module, kind in new.items()
        if old.get(module, kind) != kind and module and not is_list_item(module)
        if kind not in CONTAINERS and old[module] not in CONTAINERS
    ]
    inside = [(side, _members(side, set(modules))) for side in (first, second) if modules]
    sentences = []
    for module in modules:
        parts = [
            (side, sorted(members.get(module, []), key=side.is_op)) for side, members in inside
        ]
        sizes = [sum(map(side.is_op, nodes)) for side, nodes in parts]
        tensors = [[side.nodes[x] for x in nodes if not side.is_op(x)] for side, nodes in parts]
        ours, theirs = ({node.name for node in nodes} - {None} for nodes in tensors)
        # The ranks of the parameters stay the same if a module is only renamed or widened.
        ranks = [sorted(len(node.shape or ()) for node in nodes) for nodes in tensors]
        is_other = 2 * len(ours & theirs) < max(len(ours), len(theirs)) and ranks[0] != ranks[1]
        if is_other and min(sizes) > 1 and all(x.explained.isdisjoint(nodes) for x, nodes in parts):
            before, after = (side.contract(nodes, "Module", module) for side, nodes in parts)
            for side, nodes in ((first, before), (second, after)):
                side.explained.update(nodes)
                side.exclusive.update(nodes)
            what, place = f"{old[module]} → {new[module]}", Location("in", module)
            tail = f", {sizes[0]:,} → {counted(sizes[1], first.unit)}"
            sentences.append(Sentence("replaced", what, place, tail, before=before, after=after))
    return merged(sentences, new)


def _members(side: Side, modules: set[str]) -> dict[str, list[int]]:
    """The ops and parameters inside each of the modules."""
    starts = tuple(modules)
    return by_module(
        (index, node.owner)
        for index, node in enumerate(side.nodes)
        if (node.owner or "").startswith(starts)
        if node.is_parameter or (side.is_op(index) and side.host_of(index) == index)
    )
