"""The ops of a layer, as a panel that a click on the layer opens.

Names in it are relative to the layer's module, and a box refers to nodes by their position among
those of the layer's box. So every RMSNorm of a model can share one panel.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from dotgrad.base.wording import counted
from dotgrad.model.hierarchy import Block, Figure, Instance
from dotgrad.view.panels import PanelMaker
from dotgrad.view.parts import Box, Panel


@dataclass(eq=False)
class LayerBody:
    """`positions` has, for each box, where its nodes are among those of the layer's box."""

    panel: Panel
    name: str
    about: str
    positions: tuple[tuple[int, ...], ...]


class LayerBodies:
    def __init__(self, figure: Figure) -> None:
        self._maker = PanelMaker(
            replace(figure, level="op", groups=None, params="inline", before=None)
        )
        self.distinct: dict[Hashable, LayerBody] = {}

    def of(self, layer: Box, ops: list[int]) -> LayerBody | None:
        """None if the layer's `ops` would be one box."""
        maker, steps = self._maker, self._maker.steps
        if sum(map(steps.has_box, ops)) < 2:
            return None
        module = steps.layers.stated.get(steps.layers.layer(layer.nodes[0]).ops[-1], "")
        panel = maker.body(Block("module", module, [Instance(module, ops, (module,))], layer.title))
        position = {node: at for at, node in enumerate(layer.nodes)}
        positions = tuple(
            tuple(position[node] for node in box.nodes if node in position) for box in panel.boxes()
        )
        body = LayerBody(panel, layer.title, counted(len(ops), "op"), positions)
        return self.distinct.setdefault((body.name, body.about, positions, _said(panel)), body)


def _said(panel: Panel) -> Hashable:
    """Equal for panels that are drawn alike."""
    index = {box: at for at, box in enumerate(panel.boxes())}
    boxes = [
        (box.title, *box.details, box.tooltip.partition("\n")[0], box.severity, box.frozen)
        for box in index
    ]
    arrows = [
        (index[each.source], index[each.target], each.text, each.inferred, each.has_gradient)
        for each in panel.arrows
    ]
    return *boxes, *arrows
