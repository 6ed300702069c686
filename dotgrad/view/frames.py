"""Gathers a panel's layers by sub-module, such as `mlp`, where only parameters have names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from dotgrad.model.hierarchy import Block, Instance, Item, ops_in
from dotgrad.model.names import common_modules, lineage
from dotgrad.view.steps import Steps

# A frame around fewer boxes is more clutter than help.
_LEAST_FRAMED = 3


class _Step(NamedTuple):
    """`modules` are those around it, outermost first."""

    items: list[Item]
    item: Item
    modules: list[str]


def framed(steps: Steps, items: Sequence[Item], is_spine: bool) -> list[Item]:
    """`items` inside blocks for the modules that hold some of them, but not all."""
    pieces = steps.split(items)
    if len(pieces) <= _LEAST_FRAMED or not steps.layers.stated:
        return list(items)
    return list(_nested(steps, [_step(steps, piece) for piece in pieces], 0, is_spine))


def _step(steps: Steps, piece: list[Item]) -> _Step:
    layers, item = steps.layers, next(filter(steps.has_box, piece))
    if isinstance(item, int):
        return _Step(piece, item, lineage(layers.module(item)))
    ends = item.instances[0], item.instances[-1]
    paths = [module for instance in ends for module in instance.modules]
    first, last = (ops_in(instance.items) for instance in ends)
    edges = [next(op for op in ops if op not in steps.hidden) for ops in (first, last[::-1])]
    return _Step(piece, item, common_modules(paths + list(map(layers.module, edges))))


def _nested(steps: Steps, level: list[_Step], depth: int, is_spine: bool) -> Iterator[Item]:
    """Recursion here follows the depth of modules, which is bounded."""
    for key, alike in groupby(level, lambda step: step.modules[depth : depth + 1]):
        group = list(alike)
        if not key or len(group) < _LEAST_FRAMED:
            yield from _flat(group)
        # A wrapper around all but a model's head says nothing.
        elif len(level) - len(group) < (_LEAST_FRAMED if is_spine else 1):
            yield from _nested(steps, group, depth + 1, is_spine)
        else:
            inside = list(_nested(steps, group, depth + 1, False))
            module = common_modules(step.modules[-1] for step in group)[-1]
            block = Block("module", module, [Instance(module, inside, (module,))])
            yield from inside if _is_list(group, module) else [block]


def _is_list(group: list[_Step], module: str) -> bool:
    """The numbers in the names of a list's blocks say that they belong together."""
    depth = len(lineage(module))
    children = Counter(step.modules[depth] for step in group if len(step.modules) > depth)
    layers = {step.modules[-1] for step in group if isinstance(step.item, int)}
    return module not in layers and all(
        child.rpartition(".")[2].isdigit() and (size > 1 or child not in layers)
        for child, size in children.items()
    )


def _flat(group: list[_Step]) -> list[Item]:
    return list(chain.from_iterable(step.items for step in group))
