"""The boxes and arrows of a torchviz picture, and the order in which Graphviz paints them.

torchviz mentions nodes depth first from the outputs. Graphviz goes through them in that order,
and paints each one and then its consumers. Here `x` pulls `cos` ahead of its turn:

>>> add, sin, x, cos, exp = range(5)
>>> TorchvizPicture([[sin, exp], [x], [], [x], [cos]], roots=[add]).paint_order()
[0, 1, 2, 3, 4]
"""

from __future__ import annotations

from dataclasses import dataclass, field

from dotgrad.readers.diagram import Diagram
from dotgrad.readers.listing.boxes import ListedBox


@dataclass
class TorchvizPicture:
    """Nodes are the indices of a listing's boxes.

    Attributes:
        roots: The outputs, in order.
        saved: For an op, the tensors that `show_saved` hangs on it.
        kept: For a Python function, its saved tensors, whose arrows point at it.
        bases: For an output that is a view, its base.
    """

    inputs: list[list[int]]
    roots: list[int] = field(default_factory=list)
    saved: dict[int, list[int]] = field(default_factory=dict)
    kept: dict[int, list[int]] = field(default_factory=dict)
    bases: dict[int, int] = field(default_factory=dict)

    def paint_order(self) -> list[int]:
        """The boxes as Graphviz would paint them. One that no output reaches is left out."""
        mentioned = self._mention_order()
        heads: dict[int, list[int]] = {box: [] for box in mentioned}
        savers: dict[int, list[int]] = {}
        for op in mentioned:
            for tensor in self.saved.get(op, ()):
                savers.setdefault(tensor, []).append(op)
        for head in mentioned:
            for tail in [*self._sources(head), *savers.get(head, ())]:
                heads[tail].append(head)
        return list(dict.fromkeys(box for tail in mentioned for box in (tail, *heads[tail])))

    def _sources(self, box: int) -> list[int]:
        base = [self.bases[box]] if box in self.bases else []
        return [*self.inputs[box], *self.kept.get(box, ()), *base]

    def _mention_order(self) -> list[int]:
        mentioned: dict[int, None] = {}
        stack = self.roots[::-1]
        while stack:
            box = stack.pop()
            if box not in mentioned:
                mentioned[box] = None
                stack += reversed([*self.saved.get(box, ()), *self._sources(box)])
        return list(mentioned)

    def diagram(self, boxes: list[ListedBox]) -> Diagram:
        """The DOT that torchviz would have written."""
        colours = dict.fromkeys([i for i, box in enumerate(boxes) if not box.op], "lightblue")
        for tensors in [*self.saved.values(), *self.kept.values()]:
            colours |= dict.fromkeys(tensors, "orange")
        colours |= dict.fromkeys(self.roots, "darkolivegreen1")
        colours |= dict.fromkeys(self.bases.values(), "darkolivegreen3")
        diagram = Diagram(ids=list(map(str, range(len(boxes)))))
        diagram.nodes = [
            {"label": _label(box), "fillcolor": colours.get(index, "")}
            for index, box in enumerate(boxes)
        ]

        def connect(tail: int, head: int, **attributes: str) -> None:
            if attributes:
                diagram.edge_attributes[len(diagram.tails)] = attributes
            diagram.tails.append(tail)
            diagram.heads.append(head)

        for box, sources in enumerate(self.inputs):
            for tensor in self.saved.get(box, ()):
                connect(box, tensor, dir="none")
            for source in sources:
                connect(source, box)
            for tensor in self.kept.get(box, ()):
                connect(tensor, box, dir="none")
            if box in self.bases:
                connect(self.bases[box], box, style="dotted")
        return diagram


def _label(box: ListedBox) -> str:
    if box.shape is None:
        lines = [box.op or "", *(f"{key}: {value}" for key, value in box.attrs)]
    else:
        lines = [box.name or "", f"({', '.join(map(str, box.shape))})"]
    return "\n".join(lines).replace("\\", "\\\\")
