"""Markdown with a Mermaid flowchart, which GitHub draws."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count

from dotgrad.base.progress import log
from dotgrad.base.wording import markdown_text
from dotgrad.model.drawable import Drawable
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Frame, View
from dotgrad.writers import labels
from dotgrad.writers.geometry import flows_vertically
from dotgrad.writers.style import Style
from dotgrad.writers.theme import THEMES, Palette

_MERMAID_MOST_EDGES = 500
_SPECIAL = re.compile(r"[^\w .,()×→·–…+/?-]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=\d)\.(?= )")
_SHAPES = {"op": "({})", "block": "[[{}]]", "port": "([{}])"}


def write_markdown(result: Drawable, style: Style) -> str:
    view = view_of(result, style.color_by)
    if len(view.arrows()) > _MERMAID_MOST_EDGES:
        log.warning(f"Mermaid draws at most {_MERMAID_MOST_EDGES} edges; write SVG or HTML")
    words = [*filter(None, [view.title]), view.summary, *view.remarks()]
    words *= view.has_legend
    lines = ["```mermaid", *_flowchart(view, style), "```", ""]
    return "\n".join(lines) + "\n" + "\n\n".join(map(markdown_text, words)) + "\n"


def _flowchart(view: View, style: Style) -> Iterator[str]:
    theme, is_alone, numbers = THEMES[style.theme], len(view.panels) == 1, count()
    ids = {box: f"n{at}" for at, box in enumerate(view.boxes())}

    def frame_lines(frame: Frame, name: str | None, indent: str) -> Iterator[str]:
        inner = indent + "  " * bool(name)
        if name:
            heading = " · ".join(labels.frame_lines(frame))
            fill, line = (theme.panel, theme.rule) if heading else ("none", "none")
            yield f'{indent}subgraph {name} ["{_text(heading)}"]'
            yield f"{inner}direction {style.rankdir}"
            yield f"{inner}style {name} fill:{fill},stroke:{line},color:{theme.text}"
        for part in frame.contents:
            if isinstance(part, Frame):
                yield from frame_lines(part, f"frame{next(numbers)}", inner)
            else:
                label = "<br>".join(map(_text, labels.box_lines(part)))
                yield inner + ids[part] + _SHAPES.get(part.role, "[{}]").format(f'"{label}"')
        if name:
            yield f"{indent}end"

    # Panels stand side by side only as frames in a chart that runs across them.
    across = "LR" if flows_vertically(style.rankdir) else "TB"
    yield f"flowchart {style.rankdir if is_alone else across}"
    for number, panel in enumerate(view.panels):
        yield from frame_lines(panel, None if is_alone else f"panel{number}", "  ")
        for arrow in panel.arrows:
            yield f"  {ids[arrow.source]} {_link(arrow, view.directed)} {ids[arrow.target]}"
    if not is_alone:
        yield "  " + " ~~~ ".join(f"panel{number}" for number in range(len(view.panels)))
    palette, painted = Palette(view, theme), dict[str, list[str]]()
    for box, name in ids.items():
        fills, line = palette.of_box(box)
        painted.setdefault(f"fill:{fills[-1]},stroke:{line},color:{theme.text}", []).append(name)
    for number, (paint, names) in enumerate(painted.items()):
        yield f"  classDef paint{number} {paint}\n  class {','.join(names)} paint{number}"


def _link(arrow: Arrow, directed: bool) -> str:
    solid = arrow.kind == "data" and not arrow.inferred
    line = ("-->" if solid else "-.->") if directed else ("---" if solid else "-.-")
    text = " ".join(labels.arrow_lines(arrow))
    return (line if arrow.has_gradient else "--o") + (f'|"{_text(text)}"|' if text else "")


def _text(text: str) -> str:
    """Mermaid reads labels as Markdown and HTML, so punctuation is written as character codes."""
    return _SPECIAL.sub(lambda mark: f"#{ord(mark[0])};", text) or " "
