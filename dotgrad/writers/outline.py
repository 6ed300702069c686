"""An indented outline for the terminal. A body is spelled out under its first use."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from dotgrad.base.wording import printable
from dotgrad.layers.digest import digest_of
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Box, Frame, View
from dotgrad.writers.style import Style

_INDENT = "    "


def write_text(result: Drawable, style: Style) -> str:
    view = view_of(result, style.color_by)
    lines = [*map(printable, filter(None, [view.title])), printable(view.summary), ""]
    lines += _Outline(view, style).lines()
    remarks = list(map(printable, view.remarks(with_marks=False)))
    # With this, `git diff` on two outlines shows every change, also one that they leave out.
    graph = result.graph if isinstance(result, Figure) else result
    if isinstance(graph, Graph):
        remarks.append(f"Digest of the whole graph: {digest_of(graph)}")
    lines += ["", *remarks] if remarks else []
    return "\n".join(lines) + "\n"


class _Outline:
    """Each line takes its input from the line above, unless it names others after `←`."""

    def __init__(self, view: View, style: Style) -> None:
        self.view, self.paint = view, style.paint
        self.bodies = {each.body: each for each in view.panels if each.body is not None}
        self.incoming: dict[Box, list[Arrow]] = {box: [] for box in view.boxes()}
        for arrow in view.arrows():
            self.incoming[arrow.target].append(arrow)
        self.irregular = {
            box
            for panel in view.panels
            for previous, box in pairwise([None, *panel.boxes()])
            if box and [(it.source, it.text) for it in self.incoming[box]] != [(previous, "")]
            if self.incoming[box] or (previous and box.role in ("op", "block"))
        }
        named = {arrow.source for box in self.irregular for arrow in self.incoming[box]}
        tagged = (box for box in self.incoming if box in named)
        self.tags = {box: f"#{number}" for number, box in enumerate(tagged, 1)}

    def lines(self) -> list[str]:
        tops = (panel for panel in self.view.panels if panel.body is None)
        return [line for panel in tops for line in self._frame(panel, "")]

    def _frame(self, frame: Frame, indent: str) -> Iterator[str]:
        if frame.title:
            yield indent + self.paint(printable(frame.title), bold=True) + self._dim(frame.subtitle)
            indent += _INDENT
        for part in frame.contents:
            if isinstance(part, Frame):
                yield from self._frame(part, indent)
                continue
            yield indent + "".join(self._box(part))
            if part.block is not None and part.block.body in self.bodies:
                yield from self._frame(self.bodies.pop(part.block.body), indent + _INDENT)

    def _box(self, box: Box) -> Iterator[str]:
        arrows = self.incoming[box]
        yield self.paint(printable(box.title), bold=box.role == "block")
        yield self._dim(" · ".join(box.details))
        if box in self.irregular:
            sources = ", ".join(f"{self.tags[it.source]} {it.text}".rstrip() for it in arrows)
            yield self.paint(printable(f"  ← {sources or 'nothing'}"), "cyan")
        if any(arrow.inferred for arrow in arrows):
            yield self._dim("(inferred input)")
        if arrows and not any(arrow.has_gradient for arrow in arrows):
            yield self._dim("(no gradient to its input)")
        if box.inferred:
            yield self._dim("(inferred)")
        if box in self.tags:
            yield self.paint(f"  = {self.tags[box]}", "cyan")

    def _dim(self, text: str) -> str:
        return self.paint(f"  {printable(text)}", dim=True) if text else ""
