"""Checks the options that tidy a figure, and applies those that change its hierarchy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby
from typing import TypedDict

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import listed
from dotgrad.layers import Layers
from dotgrad.model.hierarchy import Block, Controls, Instance, Item, blocks_in, name_of, ops_in
from dotgrad.model.names import lineage

_NEAR_NAMES = 5


class ControlOptions(TypedDict, total=False):
    """The keyword arguments of `controlled`, for type checkers."""

    focus: str | None
    close: str | Iterable[str]
    hide: str | Iterable[str]
    rename: Mapping[str, str] | Iterable[str]
    dim: Mapping[str, int] | Iterable[str]
    legend: bool


def wording(
    rename: Mapping[str, str] | Iterable[str] = (),
    dim: Mapping[str, int] | Iterable[str] = (),
    legend: bool = True,
    **others: object,
) -> Controls:
    """Checks the options that only change a figure's text. A diff accepts no others."""
    for option in filter(others.get, others):
        raise DotgradError(
            f"--{option} cannot be used with two graphs, since it could hide a change"
        )
    names = _pairs("rename", rename, "OLD=NEW")
    return Controls(names=names, dimensions=_dimensions(dim), legend=legend)


def controlled(
    layers: Layers,
    fold: Callable[[Mapping[int, Hashable]], list[Item]],
    focus: str | None = None,
    close: str | Iterable[str] = (),
    hide: str | Iterable[str] = (),
    rename: Mapping[str, str] | Iterable[str] = (),
    dim: Mapping[str, int] | Iterable[str] = (),
    legend: bool = True,
) -> tuple[list[Item], Controls]:
    """`fold` makes the hierarchy, given marks for the ops that must not fold with unmarked ones."""
    controls = wording(rename, dim, legend)
    if not (focus or close or hide or controls.names):
        return fold({}), controls
    model = _NameIndex(layers)
    closed = {module for glob in _listed(close) for module in model.modules("close", glob)}
    hidden = frozenset(op for glob in _listed(hide) for op in model.ops_to_hide(glob))
    holders = {op: module for module in sorted(closed, reverse=True) for op in model.ops[module]}
    items = fold({op: (op in holders, op in hidden) for op in hidden.union(holders)})
    words = model.words | {block.title or "" for block in blocks_in(items)}
    for old in controls.names:
        if old not in words and not any(f".{each}.".count(f".{old}.") for each in model.ops):
            raise _no_match("rename", old, words)
    if focus:
        focus, *others = model.modules("focus", focus)
        if others := [each for each in others if focus not in lineage(each)]:
            log.warning(f"drawing {focus}, the first match; the others are {listed(others)}")
        items = _within(items, set(model.ops[focus]), focus)
    items = _closed(items, holders, layers) if holders else items
    return items, controls._replace(focus=focus, hidden=hidden)


class _NameIndex:
    """The names that a pattern can match. `ops` has those of each module, in forward order."""

    def __init__(self, layers: Layers) -> None:
        self.classes = layers.graph.classes
        self.ops: dict[str, list[int]] = {}
        self.types: dict[str, list[int]] = {}
        for layer in layers:
            self.types.setdefault(layer.type, []).extend(layer.ops)
            for module in lineage(layers.name(layer)):
                self.ops.setdefault(module, []).extend(layer.ops)
        for mixture in layers.mixtures:
            self.types.setdefault("Router", []).extend(mixture.router)
            self.types.setdefault("Experts", []).extend(mixture.experts)
        self.names = {module: self._names(module) for module in self.ops}
        self.words = {*self.types, *self.classes.values()}.union(*self.names.values())

    def _names(self, module: str) -> list[str]:
        """Its path, each end of that, and its class."""
        steps = module.split(".")
        ends = (".".join(steps[start:]) for start in range(len(steps)))
        return [module, self.classes.get(module, ""), *(x for x in ends if not x[:1].isdigit())]

    def matching(self, glob: str) -> list[str]:
        """The modules whose whole path matches; or else those whose class or end of path does."""
        whole = [module for module in self.ops if fnmatchcase(module, glob)]
        return whole or [x for x in self.ops if any(fnmatchcase(y, glob) for y in self.names[x])]

    def modules(self, option: str, glob: str) -> list[str]:
        if found := self.matching(glob):
            return found
        raise _no_match(option, glob, {name for names in self.names.values() for name in names})

    def ops_to_hide(self, glob: str) -> list[int]:
        groups = [ops for kind, ops in self.types.items() if fnmatchcase(kind, glob)]
        if groups := groups + [self.ops[module] for module in self.matching(glob)]:
            return [op for ops in groups for op in ops]
        raise _no_match("hide", glob, self.words)


def _no_match(option: str, pattern: str, names: Collection[str]) -> DotgradError:
    from difflib import get_close_matches

    by_case = {name.lower(): name for name in sorted(names) if name}
    near = get_close_matches(pattern.lower().strip("*"), by_case, _NEAR_NAMES, cutoff=0)
    hint = f"near names: {', '.join(map(by_case.__getitem__, near))}"
    return DotgradError(
        f"--{option} {pattern} matches nothing; {hint if near else 'this graph names no modules'}"
    )


def _listed(globs: str | Iterable[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _pairs(option: str, given: Mapping[str, object] | Iterable[str], form: str) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {key: str(value) for key, value in given.items()}
    pairs = [text.partition("=") for text in _listed(given)]
    for pair in pairs:
        if not all(pair):
            raise DotgradError(f"--{option} takes {form}, not {''.join(pair)!r}")
    return {key: value for key, _, value in pairs}


def _dimensions(given: Mapping[str, int] | Iterable[str]) -> dict[int, str]:
    dimensions: dict[int, str] = {}
    for name, size in _pairs("dim", given, "NAME=SIZE").items():
        if not size.isdecimal() or not int(size):
            raise DotgradError(f"--dim takes NAME=SIZE, such as B=2, not '{name}={size}'")
        if (other := dimensions.setdefault(int(size), name)) != name:
            raise DotgradError(f"--dim calls the size {size} both {other} and {name}")
    return dimensions


def _within(items: Sequence[Item], kept: set[int], module: str) -> list[Item]:
    """Cuts the hierarchy down to one block with the ops `kept`."""

    def cut(level: Sequence[Item]) -> list[Item]:
        found: list[Item] = []
        for item in level:
            if isinstance(item, int) or kept.issuperset(item.ops()):
                found += [item] if isinstance(item, Block) or item in kept else []
            elif whole := [each for each in item.instances if kept.issuperset(ops_in(each.items))]:
                found.append(replace(item, name=name_of(whole), instances=whole))
            else:
                found += [inner for each in item.instances for inner in cut(each.items)]
        return found

    first, *others = inside = cut(items)
    if isinstance(first, Block) and not others and len(first.instances) == 1:
        return inside
    return [Block("module", module, [Instance(module, inside, (module,))])]


def _closed(items: Sequence[Item], holders: Mapping[int, str], layers: Layers) -> list[Item]:
    """Makes one closed block of each module. `holders` has the module of each op to close."""

    def holder(item: Item) -> str | None:
        """The one closed module that has all of an item; "" if several have it between them."""
        ops = [op for op in ops_in([item]) if op not in layers.hosts] or ops_in([item])
        found = set(map(holders.get, ops))
        return None if None in found else found.pop() if len(found) == 1 else ""

    result: list[Item] = []
    for module, alike in groupby(items, holder):
        row = list(alike)
        steps = {each if isinstance(each, Block) else layers.layer(each).main for each in row}
        if module and len(steps) > 1:
            instances = [Instance(module, row, (module,))]
            row = [Block("module", module, instances, layers.graph.classes.get(module))]
        for item in row:
            if isinstance(item, Block) and module is None:
                inner = [
                    x._replace(items=_closed(x.items, holders, layers)) for x in item.instances
                ]
                item = replace(item, instances=inner)
            elif isinstance(item, Block):
                item = replace(item, is_closed=True)
            result.append(item)
    return result
