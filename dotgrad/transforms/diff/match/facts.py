"""Compares the shapes, settings and names of matched nodes, where both files record them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

from dotgrad.base.wording import listed
from dotgrad.layers.sameness import OTHER_VALUES, UNSET, Change, constant_change, setting_changes
from dotgrad.model import ops
from dotgrad.model.diff import Pair
from dotgrad.model.names import numbers_in, without_digits, without_indices
from dotgrad.model.node import Constant, Shape
from dotgrad.transforms.diff.side import Side

# The names that inputs get where a wrapper takes `*args`.
_POSITIONAL = re.compile("input[0-9]*")


def shapes_differ(ours: Shape | None, theirs: Shape | None) -> bool:
    if ours is None or theirs is None or ours == theirs:
        return False
    return len(ours) != len(theirs) or any(
        size != other and None not in (size, other)
        for size, other in zip(ours, theirs, strict=True)
    )


def attribute_changes(
    first: Side, a: int, second: Side, b: int, ignore: Collection[str] = ()
) -> list[Change]:
    """The settings that differ, less those that are reported as shapes or wiring."""
    ours, theirs = first.nodes[a], second.nodes[b]
    if first.is_printout and second.is_printout:
        # A printed module leaves out just the settings that have their default.
        unset = tuple((name, "default") for name, _ in (*ours.attrs, *theirs.attrs))
        ours, theirs = ours._replace(defaults=unset), theirs._replace(defaults=unset)
    changes = setting_changes(ours, theirs, [*ignore, "constants"])
    if ours.constants != theirs.constants and "constants" not in ignore:
        others = dict(theirs.constants)
        pairs = [(name, one, others[name]) for name, one in ours.constants if name in others]
        changes += filter(None, [_constant_change(first, second, *pair) for pair in pairs])
    if not changes:
        return []
    is_reshaped = "shapes" in ignore or shapes_differ(ours.shape, theirs.shape)
    is_plain = a not in first.absorbed and b not in second.absorbed
    slots = [
        [side.detail(port).slot if is_plain else 0 for port in side.ports(op)]
        for side, op in ((first, a), (second, b))
    ]
    # Such as the `end` of a range, which only a file of ops has as a node.
    sizes = zip(ours.shape or (), theirs.shape or (), strict=False)
    resized = {
        (str(was), str(now)) for was, now in sizes if a in first.forward and not first.inputs[a]
    }

    def is_reported(change: Change) -> bool:
        if UNSET in (change.old, change.new) and change.name != "mask":
            return slots[0] != slots[1] if first.has_flow else change.name in ops.SCALARS
        return (change.is_size and is_reshaped) or (change.old, change.new) in resized

    return [change for change in changes if not is_reported(change)]


def _constant_change(
    first: Side, second: Side, argument: str, ours: Constant, theirs: Constant
) -> Change | None:
    """Names just the buffers that differ. Those can be compared even if the input is longer."""
    change = constant_change(argument, ours, theirs)
    if change is None or not (change.is_size or change.new == OTHER_VALUES):
        return change
    own = {
        name: constant_change(argument, first.buffers[old], second.buffers[name])
        for old, name in zip(ours.buffers, theirs.buffers, strict=False)
        if old in first.buffers and name in second.buffers
    }
    if names := [name for name, each in own.items() if each and not each.is_size]:
        return Change(listed(names), argument, OTHER_VALUES)
    is_derived = own and not any(own.values())
    return change._replace(name=f"a constant made of {change.name}") if is_derived else change


def renamed_among(first: Side, second: Side, tensors: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The tensors that have another name, and those that merely have another number.

    A new number is no change while the order holds: `layers.3` and `layers.4` may become 4 and
    5, but not 4 and 3. `fc2` may become `fc3` only if an `fc` came or went. And where both
    graphs list the same names, another number means that another layer ran.
    """
    named = [(first.nodes[a].name, second.nodes[b].name, (a, b)) for a, b in tensors]
    if all(old == new or not old or not new for old, new, _ in named):
        return [], []
    counts = [
        Counter(without_digits(side.nodes[x].name or "") for x in side.tensors if side.present[x])
        for side in (first, second)
    ]

    is_same_model = first.names == second.names

    def skeleton(name: str) -> str:
        bare = without_digits(name)
        return without_indices(name) if counts[0][bare] == counts[1][bare] else bare

    renamed: list[Pair] = []
    renumbered: list[Pair] = []
    series: dict[str, list[tuple[tuple[int, ...], tuple[int, ...], Pair]]] = {}
    for old, new, pair in named:
        if not old or not new:
            continue
        is_input = first.nodes[pair[0]].role == "input"
        if is_input and bool(_POSITIONAL.fullmatch(old)) != bool(_POSITIONAL.fullmatch(new)):
            continue
        is_leaf = first.nodes[pair[0]].kind == "leaf"
        if skeleton(old) != skeleton(new) or (is_leaf and is_same_model and old != new):
            renamed.append(pair)
        elif is_leaf:
            series.setdefault(skeleton(old), []).append((numbers_in(old), numbers_in(new), pair))
    for members in series.values():
        members.sort()
        in_order = sorted(numbers for _, numbers, _ in members)
        for (old_numbers, numbers, pair), expected in zip(members, in_order, strict=True):
            if numbers != old_numbers:
                (renumbered if numbers == expected else renamed).append(pair)
    return sorted(renamed), sorted(renumbered)
