"""Decides which instances are drawn in place, and cuts runs around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby

from dotgrad.model.hierarchy import Block, Instance, Item, blocks_in, name_of, ops_in
from dotgrad.model.names import lineage
from dotgrad.view.steps import Steps


class Globs:
    """`--open` patterns. They match an instance's name, a module around it or inside it, or its
    template's letter and its index in the run, as in `B.2`."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self.unmatched = set(patterns)

    def opens(self, block: Block, index: int) -> bool:
        if not self.patterns:
            return False
        inner = blocks_in(block.instances[index].items)
        candidates = [(each, at) for each in inner for at in range(len(each.instances))]
        return sum(self._matches(*candidate) for candidate in [(block, index), *candidates]) > 0

    def _matches(self, block: Block, index: int) -> bool:
        name = block.instances[index].name or ""
        names = [*lineage(name), block.name or "", block.letter or "", f"{block.letter}.{index}"]
        matching = {
            pattern
            for pattern in self.patterns
            if pattern.startswith(f"{name}.") or any(fnmatchcase(each, pattern) for each in names)
        }
        self.unmatched -= matching
        return bool(matching)


def split(block: Block, opens: Callable[[int], bool]) -> Iterator[Block | tuple[int, Instance]]:
    """The block's open instances, by index, and shorter blocks for the closed ones between."""
    for is_open, indexes in groupby(range(len(block.instances)), opens):
        chosen = [(index, block.instances[index]) for index in indexes]
        if is_open:
            yield from chosen
        elif len(chosen) == len(block.instances):
            yield block
        else:
            instances = [instance for _, instance in chosen]
            yield replace(block, name=name_of(instances), instances=instances)


def sectioned(steps: Steps, items: Sequence[Item], longest: int, most: int) -> Sequence[Item]:
    """A level of over `longest` steps, in nested sections of which none holds more than `most`."""
    pieces = steps.split(items) if len(items) > longest else []
    if len(pieces) <= max(longest, most):
        return items
    while len(pieces) > most:
        count = -(-len(pieces) // most)
        size = -(-len(pieces) // count)
        sections: list[list[Item]] = []
        first = 1
        for start in range(0, len(pieces), size):
            inside = [item for piece in pieces[start : start + size] for item in piece]
            last = first + len(ops_in(inside)) - 1
            name = f"ops {first:,}–{last:,}"
            sections.append([Block("section", name, [Instance(name, inside)])])
            first = last + 1
        pieces = sections
    return [section for (section,) in pieces]
