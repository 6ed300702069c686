"""An indented outline for the terminal. A body is spelled out under its first use."""

from __future__ import annotations

from collections.abc import Iterator

import click

from dotgrad.base.wording import printable
from dotgrad.layers.digest import digest_of
from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Box, Frame, Panel, View
from dotgrad.writers.style import Style

_INDENT = "    "


def write(result: Drawable, style: Style) -> str:
    view = view_of(result, style.color_by)
    lines = [*filter(None, [view.title]), view.summary, ""]
    lines = [*map(printable, lines), *_Outline(view, style.color).lines()]
    remarks = list(map(printable, view.remarks(with_marks=False)))
    # With this, `git diff` on two outlines shows every change, also one that they leave out.
    graph = result.graph if isinstance(result, Figure) else result
    if isinstance(graph, Graph):
        remarks.append(f"Digest of the whole graph: {digest_of(graph)}")
    lines += ["", *remarks] if remarks else []
    return "\n".join(lines) + "\n"


class _Outline:
    """Each line takes its input from the line above, unless it names others after `←`."""

    def __init__(self, view: View, color: bool) -> None:
        self.view, self.color = view, color
        self.bodies = {each.body: each for each in view.panels if each.body is not None}
        self.incoming: dict[Box, list[Arrow]] = {}
        self.irregular: set[Box] = set()
        self.tags: dict[Box, str] = {}
        for panel in view.panels:
            self.tag(panel)

    def tag(self, panel: Panel) -> None:
        for arrow in panel.arrows:
            self.incoming.setdefault(arrow.target, []).append(arrow)
        previous = None
        named: set[Box] = set()
        for box in panel.boxes():
            arrows = self.incoming.get(box, [])
            is_chain = [(each.source, each.text) for each in arrows] == [(previous, "")]
            if not is_chain and (arrows or (previous and box.role in ("op", "block"))):
                self.irregular.add(box)
                named.update(arrow.source for arrow in arrows)
            previous = box
        for box in [box for box in panel.boxes() if box in named]:
            self.tags[box] = f"#{len(self.tags) + 1}"

    def lines(self) -> Iterator[str]:
        for panel in self.view.panels:
            if panel.body is None:
                yield from self.frame(panel, "")

    def frame(self, frame: Frame, indent: str) -> Iterator[str]:
        if frame.title:
            yield indent + self.styled(frame.title, bold=True) + self.aside(frame.subtitle)
            indent += _INDENT
        for part in frame.contents:
            if isinstance(part, Frame):
                yield from self.frame(part, indent)
                continue
            yield indent + self.box(part)
            if part.block is not None and part.block.body in self.bodies:
                yield from self.frame(self.bodies.pop(part.block.body), indent + _INDENT)

    def box(self, box: Box) -> str:
        line = self.styled(box.title, bold=box.role == "block") + self.aside(
            " · ".join(box.details)
        )
        if box in self.irregular:
            sources = [
                self.tags[arrow.source] + (f" {arrow.text}" if arrow.text else "")
                for arrow in self.incoming.get(box, [])
            ]
            line += self.styled(f"  ← {', '.join(sources) or 'nothing'}", fg="cyan")
        if any(arrow.inferred for arrow in self.incoming.get(box, [])):
            line += self.aside("(inferred input)")
        if {arrow.has_gradient for arrow in self.incoming.get(box, [])} == {False}:
            line += self.aside("(no gradient to its input)")
        if box.inferred:
            line += self.aside("(inferred)")
        return line + (self.styled(f"  = {self.tags[box]}", fg="cyan") if box in self.tags else "")

    def aside(self, text: str) -> str:
        return self.styled(f"  {text}", dim=True) if text else ""

    def styled(
        self, text: str, *, fg: str | None = None, bold: bool = False, dim: bool = False
    ) -> str:
        text = printable(text)
        return click.style(text, fg, bold=bold or None, dim=dim or None) if self.color else text
