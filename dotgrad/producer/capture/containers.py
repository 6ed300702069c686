"""Undoing what a forward pass did to Python containers and random generators.

A container that did not change is not written to. In one that did, only the entries that differ
are, and through the built-in type's methods, since a subclass may refuse a write or react to it.
"""

from __future__ import annotations

import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, MemberDescriptorType
from typing import Any

import torch

Undo = Callable[[], object]

_MISSING = object()
_MOST_FLAGS = 64


def saved_content(value: Any) -> tuple[Collection[Any], Undo] | None:
    """What a dict, list, deque or set holds, and a function that makes it hold that again."""
    kind = type(value)
    if issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        entries = dict(base.items(value))
        return entries.values(), partial(_restore_dict, base, value, entries)
    for base in (list, deque):
        if issubclass(kind, base):
            items = [*base.__iter__(value)]
            return items, partial(_restore_sequence, base, value, items)
    if issubclass(kind, set):
        members = set.copy(value)
        return members, partial(_restore_set, value, members)
    return None


def empty_again(containers: list[Any]) -> None:
    """Restore built-in containers that were empty."""
    for container in filter(None, containers):
        container.clear()


def saved_slots(value: Any) -> tuple[Collection[Any], Undo]:
    """The same for the `__slots__` of an object."""
    slots = {
        slot: _slot_value(slot, value)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for slot in vars(kind).values()
        if isinstance(slot, MemberDescriptorType)
    }
    return slots.values(), partial(_restore_slots, value, slots)


def saved_cells(cells: Sequence[CellType]) -> Undo:
    """Restores the variables that a function closes over, and flags in their lists and dicts.

    One that has grown is a log or a cache, which the caller may want to read.
    """
    held = []
    for cell in cells:
        with suppress(ValueError):  # It has no value yet.
            value = cell.cell_contents
            is_small = type(value) in (list, dict) and len(value) <= _MOST_FLAGS
            held.append((cell, value, saved_content(value) if is_small else None))
    sizes = [content and len(value) for _, value, content in held]

    def restore() -> None:
        for (cell, value, content), size in zip(held, sizes, strict=True):
            cell.cell_contents = value
            if content and len(value) == size:
                content[1]()

    return restore


def saved_generator(value: Any) -> Undo | None:
    """For a random generator of Python, torch or NumPy: a function that rewinds it to now."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if issubclass(kind, torch.Generator):
        return partial(value.set_state, value.get_state())
    if numpy := sys.modules.get("numpy.random"):
        if issubclass(kind, numpy.RandomState):
            return partial(value.set_state, value.get_state(legacy=False))
        if issubclass(kind, numpy.Generator):
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def global_generators() -> list[Any]:
    """Those behind the functions of `random` and `numpy.random`."""
    modules = (random, sys.modules.get("numpy.random"))
    return [module.shuffle.__self__ for module in modules if module is not None]


def _are_identical(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _restore_dict(base: Any, table: dict[Any, Any], before: dict[Any, Any]) -> None:
    if _are_identical(base.keys(table), before) and _are_identical(
        base.values(table), before.values()
    ):
        return
    for key in [key for key in base.keys(table) if key not in before]:
        base.__delitem__(table, key)
    for key, value in before.items():
        if base.get(table, key, _MISSING) is not value:
            base.__setitem__(table, key, value)
    if not _are_identical(base.keys(table), before):  # The order of hooks and layers matters.
        for key, value in before.items():
            base.__delitem__(table, key)
            base.__setitem__(table, key, value)


def _restore_sequence(base: Any, sequence: Any, before: Sequence[Any]) -> None:
    now = [*base.__iter__(sequence)]
    same = [*map(operator.is_, now, before), False].index(False)
    for _ in now[same:]:
        base.pop(sequence)
    for item in before[same:]:
        base.append(sequence, item)


def _restore_set(members: set[Any], before: set[Any]) -> None:
    if changed := set.symmetric_difference(members, before):
        set.symmetric_difference_update(members, changed)


def _slot_value(slot: MemberDescriptorType, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _MISSING


def _restore_slots(owner: Any, before: dict[MemberDescriptorType, Any]) -> None:
    for slot, value in before.items():
        if _slot_value(slot, owner) is value:
            continue
        if value is _MISSING:
            slot.__delete__(owner)
        else:
            slot.__set__(owner, value)
