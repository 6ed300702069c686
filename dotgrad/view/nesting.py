"""Adds blocks that only a drawing needs: sub-modules from parameter names, and sections."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from dotgrad.model.hierarchy import Block, Instance, Item, ops_in
from dotgrad.model.names import common_modules, is_list_item, lineage
from dotgrad.view.visible import Visible

# A frame around fewer boxes is more clutter than help.
_LEAST_FRAMED = 3


class _Piece(NamedTuple):
    """The items of one box, and the modules around them, outermost first."""

    items: list[Item]
    is_layer: bool
    modules: list[str]


def in_modules(visible: Visible, items: Sequence[Item], is_spine: bool) -> Sequence[Item]:
    """For a file where only parameters have names: `items` inside sub-modules, such as `mlp`."""
    if not visible.layers.stated or len(pieces := visible.split(items)) <= _LEAST_FRAMED:
        return items
    return list(_nested([_piece(visible, each) for each in pieces], 0, is_spine))


def _piece(visible: Visible, items: list[Item]) -> _Piece:
    module_of, item = visible.layers.module, next(filter(visible.has_box, items))
    if isinstance(item, int):
        return _Piece(items, True, lineage(module_of(item)))
    first, last = item.instances[0], item.instances[-1]
    ends = ops_in(first.items), ops_in(last.items)[::-1]
    paths = [module_of(next(op for op in ops if op not in visible.hidden)) for ops in ends]
    return _Piece(items, False, common_modules([*first.modules, *last.modules, *paths]))


def _nested(level: list[_Piece], depth: int, is_spine: bool) -> Iterator[Item]:
    """Wraps the pieces in blocks by module. It recurses on module depth, which is limited."""
    for key, alike in groupby(level, lambda piece: piece.modules[depth : depth + 1]):
        group = list(alike)
        if not key or len(group) < _LEAST_FRAMED:
            yield from (item for piece in group for item in piece.items)
        # A wrapper around all but a model's head says nothing.
        elif len(level) - len(group) < (_LEAST_FRAMED if is_spine else 1):
            yield from _nested(group, depth + 1, is_spine)
        else:
            inside = list(_nested(group, depth + 1, False))
            module = common_modules(piece.modules[-1] for piece in group)[-1]
            block = Block("module", module, [Instance(module, inside, (module,))])
            yield from inside if _is_list(group, module) else [block]


def _is_list(group: list[_Piece], module: str) -> bool:
    """Whether the module is a list. It then needs no frame, since its items are numbered."""
    depth = len(lineage(module))
    children = Counter(piece.modules[depth] for piece in group if len(piece.modules) > depth)
    layers = {piece.modules[-1] for piece in group if piece.is_layer}
    return module not in layers and all(
        is_list_item(child) and (size > 1 or child not in layers)
        for child, size in children.items()
    )


def in_sections(visible: Visible, items: Sequence[Item], longest: int, most: int) -> Sequence[Item]:
    """Cut a level of over `longest` boxes into nested sections that hold at most `most`."""
    pieces = visible.split(items) if len(items) > longest else []
    if len(pieces) <= max(longest, most):
        return items
    while len(pieces) > most:
        count = -(-len(pieces) // most)
        size, last, sections = -(-len(pieces) // count), 0, list[list[Item]]()
        for start in range(0, len(pieces), size):
            inside = [item for piece in pieces[start : start + size] for item in piece]
            first, last = last + 1, last + len(ops_in(inside))
            name = f"ops {first:,}–{last:,}"
            sections.append([Block("section", name, [Instance(name, inside)])])
        pieces = sections
    return [section for (section,) in pieces]
