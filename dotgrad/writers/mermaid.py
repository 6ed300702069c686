"""Markdown with a Mermaid flowchart, which GitHub draws."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count

from dotgrad.base.progress import log
from dotgrad.base.wording import markdown_text
from dotgrad.model.drawable import Drawable
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Box, Frame, View
from dotgrad.writers import labels
from dotgrad.writers.style import Style
from dotgrad.writers.theme import THEMES, Palette

_MERMAID_MOST_EDGES = 500
_SPECIAL = re.compile(r"[^\w .,()×→·–…+/?-]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=\d)\.(?= )")
_BRACKETS = {"op": ("(", ")"), "block": ("[[", "]]"), "port": ("([", "])")}


def write(result: Drawable, style: Style) -> str:
    view = view_of(result, style.color_by)
    if len(view.arrows()) > _MERMAID_MOST_EDGES:
        log.warning(f"Mermaid draws at most {_MERMAID_MOST_EDGES} edges; write SVG or HTML")
    words = [*filter(None, [view.title]), view.summary, *view.remarks]
    words *= view.has_legend
    lines = ["```mermaid", *_flowchart(view, style), "```", ""]
    return "\n".join(lines) + "\n" + "\n\n".join(map(markdown_text, words)) + "\n"


def _flowchart(view: View, style: Style) -> Iterator[str]:
    theme, numbers = THEMES[style.theme], count()
    is_alone = len(view.panels) == 1
    # Panels stand side by side only as frames in a chart that runs across them.
    across = "LR" if style.rankdir in ("TB", "BT") else "TB"
    yield f"flowchart {style.rankdir if is_alone else across}"
    for number, panel in enumerate(view.panels):
        yield from _frame(panel, None if is_alone else f"panel{number}", "  ", numbers, style)
        yield from (_arrow(arrow, view.directed) for arrow in panel.arrows)
    if not is_alone:
        yield "  " + " ~~~ ".join(f"panel{number}" for number in range(len(view.panels)))
    boxes = view.boxes()
    palette = Palette(view, theme)
    painted: dict[tuple[str, str], list[str]] = {}
    for box in boxes:
        fills, line = palette.of_box(box)
        painted.setdefault((fills[-1], line), []).append(_id(box))
    for number, ((fill, line), ids) in enumerate(painted.items()):
        yield f"  classDef paint{number} fill:{fill},stroke:{line},color:{theme.text}"
        yield f"  class {','.join(ids)} paint{number}"


def _frame(
    frame: Frame, name: str | None, indent: str, numbers: Iterator[int], style: Style
) -> Iterator[str]:
    inner = indent + "  " * bool(name)
    if name:
        theme = THEMES[style.theme]
        heading = " · ".join(labels.frame_lines(frame))
        fill, line = (theme.panel, theme.rule) if heading else ("none", "none")
        yield f'{indent}subgraph {name} ["{_text(heading)}"]'
        yield f"{inner}direction {style.rankdir}"
        yield f"{inner}style {name} fill:{fill},stroke:{line},color:{theme.text}"
    for part in frame.contents:
        if isinstance(part, Frame):
            yield from _frame(part, f"frame{next(numbers)}", inner, numbers, style)
        else:
            opening, closing = _BRACKETS.get(part.role, ("[", "]"))
            label = "<br>".join(map(_text, labels.box_lines(part)))
            yield f'{inner}{_id(part)}{opening}"{label}"{closing}'
    if name:
        yield f"{indent}end"


def _arrow(arrow: Arrow, directed: bool) -> str:
    solid = arrow.kind == "data" and not arrow.inferred
    line = ("-->" if solid else "-.->") if directed else ("---" if solid else "-.-")
    line = line if arrow.has_gradient else "--o"
    text = " ".join(labels.arrow_lines(arrow))
    label = f'|"{_text(text)}"|' if text else ""
    return f"  {_id(arrow.source)} {line}{label} {_id(arrow.target)}"


def _id(box: Box) -> str:
    return f"n{box.id.removeprefix('n')}"


def _text(text: str) -> str:
    """Mermaid reads labels as Markdown and HTML, so punctuation is written as character codes."""
    return _SPECIAL.sub(lambda mark: f"#{ord(mark[0])};", text) or " "
