"""Says on a closed box how its inside differs from the panels that are drawn for its class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dotgrad.base.wording import in_place_of, listed
from dotgrad.layers.words import WINDOWED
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
        if not models:
            continue
        model, words = (
            (maker.bodies.drawn(block).instances[0], [])
            if block.body in bodies
            else _difference(maker.visible, block.instances[0], models)
        )
        windows = _other_windows(maker.visible, block, model) if model else []
        is_replaced = block.note != "dense" and (block.body not in bodies or len(models) == 1)
        old = renamed(block.note or "", names) if is_replaced else None
        box.details = [line for line in box.details if line != old]
        box.details[1:1] = [renamed(line, names) for line in in_lines(words)] + in_lines(windows)
    changed = {box for box, details in before.items() if box.details != details}
    return [each if changed.isdisjoint(each.boxes()) else replace(each) for each in panels]


def _difference(
    visible: Visible, own: Instance, models: list[Instance]
) -> tuple[Instance | None, list[str]]:
    """The one of the `models` that `own` is like, if any, and words such as `with Hardswish`."""
    pairs = [(_contents(visible, own, it), _contents(visible, it, own), it) for it in models]
    ours, theirs, model = min(pairs, key=lambda it: ((it[0] - it[1]) + (it[1] - it[0])).total())
    extra, missing = [*(ours - theirs)], [*(theirs - ours)]
    new, gone = [it for it in extra if it not in theirs], [it for it in missing if it not in ours]
    words = f"with {listed(new)}" if new and not gone else in_place_of(new, gone)
    words *= len(new + gone) <= 3
    if words and (new, gone) == (extra, missing):
        return model, [f"like {model.name}" * bool(model.name and models[1:]), words]
    return None, [f"differs from the panel{'s' * bool(models[1:])}", words * (len(models) == 1)]


def _other_windows(visible: Visible, block: Block, model: Instance) -> list[str]:
    """Such as `5×5` or `without stride 2`, where its layers differ from those of the `model`.

    A block with one convolution states that anyway, and a run states what varies inside it.
    """
    if model in block.instances:
        return []
    theirs = _windows(visible, model)
    if sum(label.startswith("Conv") for _, label in theirs) < 2:
        return []
    first, *others = [_windows(visible, each) for each in block.instances]
    words = []
    for layer, own in first.items():
        if all(each.get(layer) == own for each in others):
            drawn = theirs.get(layer, own)
            words += [word for word in own if word not in drawn]
            words += [f"without {it}" for it in drawn[1:] if it.split()[0] not in " ".join(own)]
    return words


def _windows(visible: Visible, instance: Instance) -> dict[tuple[str, str], list[str]]:
    """The kernel and stride of each convolution and pool, by its module and its type.

    Groups are left out, since they follow the width.
    """
    return {
        (path, label): [it for it in visible.words.of(visible.layer(op)) if "groups" not in it]
        for op, path in _paths(visible, instance).items()
        if (label := visible.label(op)).startswith(WINDOWED)
    }


def _paths(visible: Visible, instance: Instance) -> dict[int, str]:
    """The module of each of its layers, relative to the instance."""
    ops = (op for op in ops_in(instance.items) if op not in visible.constants)
    prefix = f"{instance.name}."
    return {
        op: visible.layers.module(op).partition(prefix)[2] for op in filter(visible.has_box, ops)
    }


def _contents(visible: Visible, instance: Instance, other: Instance) -> Counter[str]:
    """Counts its layers by type, but those of a module that the `other` lacks by that module."""
    layers, found = visible.layers, Counter[str]()
    shared = {path.partition(".")[0] for path in _paths(visible, other).values()}
    for op, path in _paths(visible, instance).items():
        child = path.partition(".")[0]
        is_activation = path == child and layers.category(layers.layer(op)) == "activation"
        if child.isidentifier() and child not in shared and not is_activation:
            found[child] = 1
        else:
            found[visible.label(op)] += 1
    return found
