"""Chooses which differences of two matched nodes to report. `layers.sameness` finds them."""

from __future__ import annotations

from collections.abc import Collection

from dotgrad.base.wording import listed
from dotgrad.layers.sameness import (
    OTHER_VALUES,
    UNSET,
    SettingChange,
    constant_change,
    setting_changes,
    with_kept_mask,
)
from dotgrad.model import ops
from dotgrad.model.node import Constant, Shape
from dotgrad.transforms.diff.side import Side


def shapes_differ(ours: Shape | None, theirs: Shape | None) -> bool:
    """A shape or a size that one file does not know is no difference."""
    if ours is None or theirs is None or ours == theirs:
        return False
    pairs = zip(ours, theirs, strict=False)
    return len(ours) != len(theirs) or any(x != y and None not in (x, y) for x, y in pairs)


def reported_changes(
    first: Side, a: int, second: Side, b: int, ignore: Collection[str]
) -> list[SettingChange]:
    """The settings that differ, without those that are reported as shapes or as wiring."""
    ours, theirs = first.nodes[a], second.nodes[b]
    if first.graph.facts.printed_settings and second.graph.facts.printed_settings:
        # A printed module leaves out just the settings that have their default.
        unset = tuple((name, "default") for name, _ in (*ours.attrs, *theirs.attrs))
        ours, theirs = ours._replace(defaults=unset), theirs._replace(defaults=unset)
    changes = setting_changes(ours, theirs, ["constants"])
    if ours.constants != theirs.constants and "constants" not in ignore:
        old, new = (dict(with_kept_mask(node).constants) for node in (ours, theirs))
        pairs = [(name, one, new[name]) for name, one in old.items() if name in new]
        changes += filter(None, [_constant_change(first, second, *pair) for pair in pairs])

    def is_reported_otherwise(change: SettingChange) -> bool:
        if UNSET in (change.old, change.new) and change.name != "mask":
            if not first.has_flow:
                return change.name in ops.SCALARS
            if a in first.absorbed or b in second.absorbed:
                return len(first.inputs[a]) != len(second.inputs[b])
            was = [first.detail(port).slot for port in first.ports(a)]
            return was != [second.detail(port).slot for port in second.ports(b)]
        if first.stored.nodes[a].kind == "forward" and not first.inputs[a]:
            # Such as the `end` of a range, which only a file of ops has as a node.
            sizes = (map(str, node.shape or ()) for node in (ours, theirs))
            if (change.old, change.new) in zip(*sizes, strict=False):
                return True
        return change.is_size and ("shapes" in ignore or shapes_differ(ours.shape, theirs.shape))

    return [change for change in changes if not is_reported_otherwise(change)]


def _constant_change(
    first: Side, second: Side, argument: str, ours: Constant, theirs: Constant
) -> SettingChange | None:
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
        return SettingChange(listed(names), argument, OTHER_VALUES)
    is_derived = own and not any(own.values())
    return change._replace(name=f"a constant made of {change.name}") if is_derived else change
