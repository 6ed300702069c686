"""Says on a closed box how its inside differs from the panels that are drawn for its class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dotgrad.base.wording import in_place_of, listed
from dotgrad.model.hierarchy import Block, Instance, ops_in
from dotgrad.view.bodies import class_of
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Panel
from dotgrad.view.tidying import in_lines, renamed
from dotgrad.view.visible import Visible


def with_variants(maker: PanelMaker, panels: Sequence[Panel]) -> list[Panel]:
    """Replaces a box's note, which compares it with its siblings, by one about the panels.

    A panel that changes is returned as a copy, since writers keep the layout of each panel.
    """
    boxes = [(box, box.block) for panel in panels for box in panel.boxes() if box.block]
    bodies, names = {panel.body for panel in panels}, maker.figure.controls.names
    drawn: dict[str | None, dict[Block, None]] = {}
    for _, block in boxes:
        if block.body in bodies and class_of(block):
            drawn.setdefault(block.title, {})[maker.bodies.drawn(block)] = None
    before = {box: box.details for box, _ in boxes}
    for box, block in boxes:
        models = [each.instances[0] for each in drawn.get(block.title, ())]
        if not models or (block.body in bodies and len(models) > 1):
            continue
        own = block.instances[0]
        words = [] if block.body in bodies else _difference(maker.visible, own, models)
        old = None if block.note == "dense" else renamed(block.note or "", names)
        box.details = [line for line in box.details if line != old]
        box.details[1:1] = [renamed(line, names) for line in in_lines(words)]
    changed = {box for box, details in before.items() if box.details != details}
    return [each if changed.isdisjoint(each.boxes()) else replace(each) for each in panels]


def _difference(visible: Visible, own: Instance, models: list[Instance]) -> list[str]:
    """Such as `with Hardswish`, compared with the nearest of the `models`."""
    pairs = [(_contents(visible, own, it), _contents(visible, it, own), it) for it in models]
    ours, theirs, model = min(pairs, key=lambda it: ((it[0] - it[1]) + (it[1] - it[0])).total())
    extra, missing = [*(ours - theirs)], [*(theirs - ours)]
    new, gone = [it for it in extra if it not in theirs], [it for it in missing if it not in ours]
    words = f"with {listed(new)}" if new and not gone else in_place_of(new, gone)
    words *= len(new + gone) <= 3
    if words and (new, gone) == (extra, missing):
        return [f"like {model.name}" * bool(model.name and models[1:]), words]
    return [f"differs from the panel{'s' * bool(models[1:])}", words * (len(models) == 1)]


def _contents(visible: Visible, instance: Instance, other: Instance) -> Counter[str]:
    """Counts its layers by type, but those of a module that the `other` lacks by that module."""
    layers = visible.layers

    def paths(each: Instance) -> dict[int, str]:
        ops = (op for op in ops_in(each.items) if op not in visible.constants)
        boxes = filter(visible.has_box, ops)
        return {op: layers.module(op).partition(f"{each.name}.")[2] for op in boxes}

    shared, found = {path.partition(".")[0] for path in paths(other).values()}, Counter[str]()
    for op, path in paths(instance).items():
        child = path.partition(".")[0]
        is_activation = path == child and layers.category(layers.layer(op)) == "activation"
        if child.isidentifier() and child not in shared and not is_activation:
            found[child] = 1
        else:
            found[visible.label(op)] += 1
    return found
