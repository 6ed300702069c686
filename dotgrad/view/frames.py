"""Gathers the layers of one panel by sub-module, such as `self_attn` and `mlp`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from dotgrad.layers import TYPES
from dotgrad.model.hierarchy import Block, BlockKind, Instance, Item, ops_in
from dotgrad.model.names import common_modules, lineage
from dotgrad.view.steps import Steps

# A frame around fewer boxes is more clutter than help.
_LEAST_FRAMED = 3
# So many nameless ops in a row, such as a scan, may be one box where a page is full.
_LEAST_STRETCH = 6


class _Step(NamedTuple):
    """`modules` are those around it, outermost first. A plain step has no module of its own."""

    items: list[Item]
    item: Item
    modules: list[str]
    is_plain: bool


def framed(steps: Steps, items: Sequence[Item], is_spine: bool) -> list[Item]:
    """`items` inside blocks for the modules that hold some of them, but not all."""
    pieces = steps.split(items)
    if len(pieces) <= _LEAST_FRAMED or not steps.layers.stated:
        return list(items)
    return list(_nested(steps, [_step(steps, piece) for piece in pieces], 0, is_spine))


def _step(steps: Steps, piece: list[Item]) -> _Step:
    layers, item = steps.layers, next(filter(steps.has_box, piece))
    if isinstance(item, int):
        is_plain = layers.layer(item).type not in TYPES
        return _Step(piece, item, lineage(layers.module(item)), is_plain)
    ends = item.instances[0], item.instances[-1]
    paths = [module for instance in ends for module in instance.modules]
    first, last = (ops_in(instance.items) for instance in ends)
    edges = [next(op for op in ops if op not in steps.hidden) for ops in (first, last[::-1])]
    return _Step(piece, item, common_modules(paths + list(map(layers.module, edges))), not paths)


def _nested(steps: Steps, level: list[_Step], depth: int, is_spine: bool) -> Iterator[Item]:
    """Recursion here follows the depth of modules, which is bounded."""
    for key, alike in groupby(level, lambda step: step.modules[depth : depth + 1]):
        group = list(alike)
        if not key:
            yield from _stretches(steps, group) if depth else _flat(group)
        elif len(group) < _LEAST_FRAMED:
            yield from _flat(group)
        # A wrapper around all but a model's head says nothing.
        elif len(level) - len(group) < (_LEAST_FRAMED if is_spine else 1):
            yield from _nested(steps, group, depth + 1, is_spine)
        else:
            inside = list(_nested(steps, group, depth + 1, False))
            module = common_modules(step.modules[-1] for step in group)[-1]
            instance = Instance(module, inside, (module,))
            kind: BlockKind = "stretch" if _is_list(group, module) else "module"
            yield Block(kind, module, [instance], steps.graph.classes.get(module))


def _is_list(group: list[_Step], module: str) -> bool:
    """The numbers in the names of a list's blocks say that they belong together."""
    depth = len(lineage(module))
    children = Counter(step.modules[depth] for step in group if len(step.modules) > depth)
    layers = {step.modules[-1] for step in group if isinstance(step.item, int)}
    return module not in layers and all(
        child.rpartition(".")[2].isdigit() and (size > 1 or child not in layers)
        for child, size in children.items()
    )


def _stretches(steps: Steps, group: list[_Step]) -> Iterator[Item]:
    for is_plain, alike in groupby(group, lambda step: step.is_plain):
        stretch = list(alike)
        items = _flat(stretch)
        if not is_plain or len(stretch) < _LEAST_STRETCH:
            yield from items
            continue
        working = (op for op in ops_in(items) if op not in steps.layers.wiring.moves)
        common = [label for label, _ in Counter(map(steps.layers.label, working)).most_common()]
        yield Block("stretch", None, [Instance(None, items)], "/".join([*common[:2], "…"]))


def _flat(group: list[_Step]) -> list[Item]:
    return list(chain.from_iterable(step.items for step in group))
