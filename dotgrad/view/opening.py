"""Decides which blocks are drawn open, in the place of their box."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from dotgrad.model.hierarchy import Block, Item, blocks_in, ops_in
from dotgrad.model.names import CONTAINERS, is_list_item, lineage
from dotgrad.view.bodies import class_of
from dotgrad.view.visible import Visible

_NEARLY_ALL = 0.85

# Whether the instance of a block with some index is drawn open.
Opens = Callable[[Block, int], bool]


class Opening:
    """`unmatched` has the `--open` patterns that have matched nothing so far."""

    def __init__(self, visible: Visible) -> None:
        self.visible, self.figure = visible, visible.figure
        self.unmatched = set(self.figure.open)

    def by_default(self, block: Block, index: int = 0, on_spine: bool = False) -> bool:
        """Whether a module is better drawn in place than as a box with a panel of its own.

        That is so for a list of blocks, for a Sequential that occurs once, and on the spine for a
        main part of the model, such as an encoder.
        """
        if block.kind != "module" or block.is_closed or block.template is None:
            return block.kind == "module" and not block.is_closed
        if class_of(block) is None:
            drawn = filter(self.visible.has_box, block.instances[0].items)
            is_list = all(isinstance(item, Block) for item in drawn)
            return is_list or not on_spine or self.uses[block.template] == 1
        return on_spine and block in self._main_parts

    def is_frameless(self, block: Block) -> bool:
        """A list needs no frame, nor does a wrapper around all of a model but its head."""
        if block.kind != "module" or self.visible.is_diff:
            return block.kind == "module"
        return block.template is not None and (block.title in CONTAINERS or block in self._wrappers)

    def with_globs(self, opens: Opens) -> Opens:
        """Also open the instances that `--open` names, and those around them."""
        return lambda block, index: opens(block, index) or self._is_asked_for(block, index)

    def _is_asked_for(self, block: Block, index: int) -> bool:
        inner = blocks_in(block.instances[index].items) if self.figure.open else ()
        named = [(block, index), *[(it, at) for it in inner for at in range(len(it.instances))]]
        matching = {glob for glob in self.figure.open for it in named if _matches(glob, *it)}
        self.unmatched -= matching
        return bool(matching)

    @cached_property
    def uses(self) -> Counter[int | str | None]:
        """How often each template and each class occurs."""
        blocks = [each for each in blocks_in(self.figure.items) for _ in each.instances]
        return Counter(key for each in blocks for key in (each.template, each.title))

    @cached_property
    def _wrappers(self) -> list[Block]:
        """The modules that hold nearly all of the model, outermost first."""
        found, level = [], self.figure.items
        least = _NEARLY_ALL * len(ops_in(level))
        while inner := [block for block in _modules(level) if len(block.ops()) >= least]:
            found += inner
            level = inner[0].instances[0].items
        return found

    @cached_property
    def _main_parts(self) -> set[Block]:
        """The wrappers, and first-level modules that occur at most twice and stack some blocks."""
        levels = [self.figure.items, *[block.instances[0].items for block in self._wrappers]]
        weights = self.visible.layers.weights.of.keys()
        return {*self._wrappers} | {
            block
            for level in levels
            for block in _modules(level)
            if self.uses[block.title] <= 2 and not is_list_item(block.name or "")
            if any(
                inner.kind == "run" and inner.name and not weights.isdisjoint(inner.ops())
                for inner in blocks_in([block])
            )
        }


def _modules(items: Sequence[Item]) -> list[Block]:
    return [item for item in items if isinstance(item, Block) and item.kind == "module"]


def _matches(glob: str, block: Block, index: int) -> bool:
    """By an instance's name, a module around it or inside it, or its letter and index (`B.2`)."""
    name = block.instances[index].name or ""
    names = [*lineage(name), block.name or "", block.letter or "", f"{block.letter}.{index}"]
    return glob.startswith(f"{name}.") or any(fnmatchcase(each, glob) for each in names)
