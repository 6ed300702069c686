"""The boxes and arrows of a torchviz picture, and the order in which Graphviz paints them.

torchviz mentions nodes depth first from the outputs. Graphviz goes through them in that order,
and paints each one and then its consumers. Here `x` pulls `cos` ahead of its turn:

>>> add, sin, x, cos, exp = range(5)
>>> TorchvizPicture([[sin, exp], [x], [], [x], [cos]], roots=[add]).paint_order()
[0, 1, 2, 3, 4]
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain

from dotgrad.readers.diagram import Attributes, Diagram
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
        # For each box, in the order of their first mention, the heads of its arrows.
        heads: dict[int, list[int]] = {}
        stack = self.roots[::-1]
        while stack:
            box = stack.pop()
            if box not in heads:
                heads[box] = []
                arrows = reversed(self._arrows(box))
                stack += [tail if head == box else head for tail, head, _ in arrows]
        rank = {box: index for index, box in enumerate(heads)}
        for box in heads:
            for tail, head, _ in self._arrows(box):
                heads[tail].append(head)
        painted = ((tail, *sorted(heads[tail], key=rank.__getitem__)) for tail in heads)
        return list(dict.fromkeys(chain.from_iterable(painted)))

    def _arrows(self, box: int) -> list[tuple[int, int, Attributes]]:
        """The tail, head and style of each arrow that torchviz writes when it visits a box."""
        plain: Attributes = {}
        return [
            *((box, tensor, {"dir": "none"}) for tensor in self.saved.get(box, ())),
            *((source, box, plain) for source in self.inputs[box]),
            *((tensor, box, {"dir": "none"}) for tensor in self.kept.get(box, ())),
            *([(self.bases[box], box, {"style": "dotted"})] if box in self.bases else []),
        ]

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
        for index in range(len(boxes)):
            for arrow in self._arrows(index):
                diagram.connect(*arrow)
        return diagram


def _label(box: ListedBox) -> str:
    if box.shape is None:
        lines = [box.op or "", *(f"{key}: {value}" for key, value in box.attrs)]
    else:
        lines = [box.name or "", f"({', '.join(map(str, box.shape))})"]
    return "\n".join(lines).replace("\\", "\\\\")
