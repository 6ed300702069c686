"""The instance that is drawn for each template, and what its panel is called."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from dotgrad.layers import Layers
from dotgrad.model.hierarchy import Block, Figure, ops_in
from dotgrad.model.names import CONTAINERS, without_digits


class Bodies:
    """A body is called by its class, or else by its module, or else by a letter."""

    def __init__(self, figure: Figure, layers: Layers) -> None:
        self._has_modules = layers.has_modules
        self._drawn: dict[int, Block] = {}
        levels = [figure.items]
        for items in levels:
            for block in [item for item in items if isinstance(item, Block) and not item.is_closed]:
                if block.template is None or block.template not in self._drawn:
                    levels.append(block.instances[0].items)
                if block.template is not None:
                    self._drawn.setdefault(block.template, _typical(block, layers))
        self._titles = Counter(map(class_of, self._drawn.values()))

    def drawn(self, block: Block) -> Block:
        """The block whose first instance stands for all of this template."""
        return block if block.template is None else self._drawn.get(block.template, block)

    def title(self, block: Block) -> str:
        drawn = self.drawn(block)
        return class_of(drawn) or self._own_name(drawn) or f"Block {drawn.letter}"

    def subtitle(self, block: Block) -> str:
        """A body shows the names and shapes of one instance, so it says which."""
        name = block.instances[0].name
        origin = f"as in {name}" if name and name != self.title(block) else None
        return " · ".join(filter(None, [self._letter(self.drawn(block)), origin]))

    def pointer(self, block: Block, title: str) -> str | None:
        """Which panel has a block's body, where the `title` of its box does not say."""
        drawn = self.drawn(block)
        if letter := self._letter(drawn):
            return letter
        if title == self.title(block) or any(
            drawn.instances[0] is each for each in block.instances[:2]
        ):
            return None
        return f"like {self.title(block)}"

    def _own_name(self, block: Block) -> str | None:
        """Only a loop of the author's goes by the names of several modules."""
        first = block.instances[0]
        is_one = len(set(map(without_digits, first.modules))) <= 1
        return first.name if is_one or self._has_modules else None

    def _letter(self, drawn: Block) -> str | None:
        """Tells apart bodies with one title, in a file that has no names for them."""
        is_nameless = not (self._has_modules or drawn.name)
        is_ambiguous = is_nameless and drawn.title and self._titles[drawn.title] > 1
        return f"block {drawn.letter}" if is_ambiguous and drawn.letter else None


def class_of(block: Block) -> str | None:
    """Its title, unless that is one like `Sequential`, which says nothing."""
    return None if block.title in CONTAINERS else block.title


def _typical(block: Block, layers: Layers) -> Block:
    """A run less its first instance, if that starts from zeros or has fewer gradients."""
    forward, inputs = layers.wiring.forward, layers.graph.inputs
    if not forward or len(block.instances) == 1:
        return block
    first, second = (
        sum(len(forward.intersection([op, *inputs[op]])) for op in ops_in(each.items))
        for each in block.instances[:2]
    )
    return replace(block, instances=block.instances[1:]) if first > second else block
