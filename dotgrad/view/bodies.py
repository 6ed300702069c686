"""Which instance of a template is drawn in its panel, and what that panel is called."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from dotgrad.model.hierarchy import Block, ops_in
from dotgrad.model.names import CONTAINERS, without_digits
from dotgrad.view.parts import dotted
from dotgrad.view.visible import Visible


class Bodies:
    """Titles each body by its class, or else by its module, or else by a letter."""

    def __init__(self, visible: Visible) -> None:
        self._visible, self._layers = visible, visible.layers
        self._drawn: dict[int | None, Block] = {}
        levels = [visible.figure.items]
        for items in levels:
            for block in [item for item in items if isinstance(item, Block) and not item.is_closed]:
                if block.template not in self._drawn:
                    levels.append(block.instances[0].items)
                    self._drawn |= {} if block.template is None else {block.template: block}
        self._drawn = {template: self._typical(block) for template, block in self._drawn.items()}
        self._titles = Counter(map(class_of, self._drawn.values()))

    def drawn(self, block: Block) -> Block:
        """The block whose first instance stands for all of this template."""
        return self._drawn.get(block.template, block)

    def has_panel(self, block: Block) -> bool:
        """Whether a block can have a panel. One that is a single layer needs none."""
        items = block.instances[0].items
        is_flat = block.title is not None and all(isinstance(item, int) for item in items)
        is_one_layer = is_flat and len(self._visible.split(items)) == 1
        return block.kind != "section" and not is_one_layer and not block.is_closed

    def title(self, block: Block) -> str:
        drawn = self.drawn(block)
        name, items, modules, _ = drawn.instances[0]
        # A module's name does not cover the ops of the model itself that are folded with it.
        modules += ("",) * ("" in map(self._layers.stated.get, ops_in(items)))
        # Only a loop that the author wrote goes by the names of several modules.
        is_named = len(set(map(without_digits, modules))) <= 1 or self._layers.has_modules
        return class_of(drawn) or (is_named and name) or f"Block {drawn.letter}"

    def subtitle(self, block: Block) -> str:
        """Says which instance the panel shows, since it has that one's names and shapes."""
        name = block.instances[0].name
        origin = f"as in {name}" if name and name != self.title(block) else None
        return dotted(self._letter(block), origin)

    def pointer(self, block: Block, title: str) -> str | None:
        """Which panel has a block's body, where the `title` of its box does not say."""
        first = self.drawn(block).instances[0]
        is_clear = title == self.title(block) or any(first is it for it in block.instances[:2])
        return self._letter(block) or (None if is_clear else f"like {self.title(block)}")

    def _letter(self, block: Block) -> str | None:
        """Tells apart bodies with one title, in a file that has no names for them."""
        drawn = self.drawn(block)
        is_nameless = not (self._layers.has_modules or drawn.name)
        is_ambiguous = is_nameless and drawn.title and self._titles[drawn.title] > 1
        return f"block {drawn.letter}" if is_ambiguous and drawn.letter else None

    def _typical(self, block: Block) -> Block:
        """A run without its first instance, if that starts from zeros or has fewer gradients."""
        forward, inputs = self._layers.wiring.forward, self._layers.graph.inputs
        if not forward or len(block.instances) == 1:
            return block
        first, second = (
            sum(len(forward.intersection([op, *inputs[op]])) for op in ops_in(each.items))
            for each in block.instances[:2]
        )
        return replace(block, instances=block.instances[1:]) if first > second else block


def class_of(block: Block) -> str | None:
    """A block's title, or None if that is only a container such as `Sequential`."""
    return None if block.title in CONTAINERS else block.title
