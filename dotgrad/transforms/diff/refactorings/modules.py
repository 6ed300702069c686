"""A module that gave way to one of another class, with mostly other parameters.

mlp = MLP(...)        mlp = MixtureOfExperts(...)
"""

from __future__ import annotations

from dotgrad.base.wording import counted
from dotgrad.model.names import CONTAINERS, by_module
from dotgrad.model.node import Node
from dotgrad.transforms.diff.describe.places import Location
from dotgrad.transforms.diff.describe.sentences import Sentence, merged
from dotgrad.transforms.diff.refactorings import Refactoring
from dotgrad.transforms.diff.side import Side


def find_replaced_modules(first: Side, second: Side) -> list[Refactoring]:
    old, new = first.graph.classes, second.graph.classes
    # An inserted layer gives its number to another class, so a number names no module.
    modules = {
        module: None
        for module, kind in new.items()
        if old.get(module, kind) != kind and module and not module.rpartition(".")[2].isdigit()
        if kind not in CONTAINERS and old[module] not in CONTAINERS
    }
    inside = [_members(side) for side in (first, second) if modules]
    sentences = []
    for module in modules:
        parts = (first, inside[0].get(module, [])), (second, inside[1].get(module, []))
        steps = [[op for op in nodes if side.is_op(op)] for side, nodes in parts]
        is_free = all(side.explained.isdisjoint(nodes) for side, nodes in parts)
        ours, theirs = ({side.nodes[x].name for x in nodes} - {None} for side, nodes in parts)
        is_other = 2 * len(ours & theirs) < max(len(ours), len(theirs))
        if (
            is_free
            and is_other
            and min(map(len, steps)) > 1
            and _ranks(*parts[0]) != _ranks(*parts[1])
        ):
            before, after = (_contracted(*part, module) for part in parts)
            what, place = f"{old[module]} → {new[module]}", Location("in", module)
            tail = f", {len(steps[0]):,} → {counted(len(steps[1]), first.unit)}"
            sentences.append(Sentence("replaced", what, place, before, after, [], tail))
    return [Refactoring(each, [*each.before], [*each.after]) for each in merged(sentences, new)]


def _members(side: Side) -> dict[str, list[int]]:
    """The ops and parameters inside each module."""
    return by_module(
        (index, node.owner)
        for index, node in enumerate(side.nodes)
        if node.is_parameter or (side.is_op(index) and side.host_of(index) == index)
    )


def _ranks(side: Side, nodes: list[int]) -> list[int]:
    """Those of the parameters, which stay the same if a module is only renamed or widened."""
    return sorted(len(side.nodes[x].shape or ()) for x in nodes if not side.is_op(x))


def _contracted(side: Side, nodes: list[int], module: str) -> list[int]:
    whole = side.with_parts(nodes)
    side.contract(sorted(nodes, key=side.is_op), Node("op", "Module", module=module))
    side.explained.update(whole)
    return whole
