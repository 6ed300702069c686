"""The text of boxes, frames and arrows, and the room that it needs, for every kind of picture.

Sizes come from a table of letters, so that a layout does not depend on the fonts at hand.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from unicodedata import east_asian_width

from dotgrad.base.wording import clipped, printable
from dotgrad.view.parts import Arrow, Box, Frame, Panel
from dotgrad.writers.geometry import Size

# The room that each box needs, and the title of each frame, and the text of each arrow with any.
Sizes = dict[Box | Frame | Arrow, Size]

CHANGE_SIGNS = {"added": "+", "removed": "−", "changed": "~"}
BOLD_ROLES = ("block", "output")

# In points.
TITLE_SIZE, DETAIL_SIZE = 11, 9
TITLE_LINE, DETAIL_LINE = 13, 11
# How far the outline of a repeated block sticks out behind its face.
STACK_DEPTH = 4

_LONG_LINE, _LONGEST_LINE = 36, 64
_MOST_DETAILS = 12
_LEAST_BOX_WIDTH = 58
_PADDING = {"port": Size(8, 2), "block": Size(28, 8)}
_USUAL_PADDING = Size(15, 6)
# Shares of the font size, rounded up from Helvetica and the fonts that stand in for it.
_WIDTHS = {
    letter: width
    for letters, width in {
        "ijl'|": 0.23,
        " .,:;!/\\[]ftI·": 0.29,
        "r-(){}": 0.34,
        "cksvxyzJ": 0.51,
        "ABEFKPSTVXYZ": 0.67,
        "CDGHNOQRUw": 0.76,
        "mMW%": 0.88,
        "→…@": 1.0,
    }.items()
    for letter in letters
}
_USUAL_WIDTH = 0.57
_BOLD = 1.08


@lru_cache(maxsize=4096)
def line(text: str) -> str:
    return clipped(printable(text), _LONGEST_LINE)


def box_lines(box: Box) -> list[str]:
    """The title, then the details."""
    title = box.title if box.change is None else f"{CHANGE_SIGNS[box.change]} {box.title}"
    return [line(title), *_details([part for text in box.details for part in _wrapped(text)])]


def frame_lines(frame: Frame) -> list[str]:
    return [line(text) for text in (frame.title, frame.subtitle) if text] if frame.title else []


def arrow_lines(arrow: Arrow) -> list[str]:
    """A change gets its sign, unless a box at either end has that already."""
    text = arrow.text
    if arrow.change is not None and arrow.change not in (arrow.source.change, arrow.target.change):
        text = f"{CHANGE_SIGNS[arrow.change]} {text}".strip()
    return _details(text.split("\n")) if text else []


def sizes_in(panels: Iterable[Panel]) -> Sizes:
    sizes: Sizes = {}
    for panel in panels:
        for box in panel.boxes():
            sizes[box] = sizes.get(box.like or box) or _box_size(box)
        sizes.update((each, text_size(frame_lines(each))) for each in (panel, *panel.frames()))
        for arrow in panel.arrows:
            if (arrow.label or arrow.count > 1 or arrow.change) and (lines := arrow_lines(arrow)):
                width = max(width_of(f" {each} ", DETAIL_SIZE) for each in lines)
                sizes[arrow] = Size(width, DETAIL_LINE * len(lines))
    return sizes


def text_size(lines: Sequence[str], bold: bool = True) -> Size:
    """Of a title and the details under it."""
    if not lines:
        return Size(0, 0)
    title, *details = lines
    widths = [width_of(title, TITLE_SIZE, bold), *[width_of(each, DETAIL_SIZE) for each in details]]
    return Size(max(widths), TITLE_LINE + DETAIL_LINE * len(details))


@lru_cache(maxsize=4096)
def width_of(text: str, size: float, bold: bool = False) -> int:
    shares = (
        _WIDTHS.get(letter, 1.0 if east_asian_width(letter) in "WF" else _USUAL_WIDTH)
        for letter in text
    )
    return math.ceil(sum(shares) * size * (_BOLD if bold else 1))


def _wrapped(detail: str) -> list[str]:
    """A long name gets lines to itself, since a box is cheaper tall than wide.

    >>> _wrapped("encoder.block.0.layer.0.SelfAttention.relative_bias · 32×4")
    ['encoder.block.0.layer.0.', 'SelfAttention.relative_bias', '32×4']
    """
    if len(detail) <= _LONG_LINE:
        return [detail]
    name, *rest = re.split(" · | (?=→ )", detail, maxsplit=1)
    dots = [at + 1 for at, letter in enumerate(name[:_LONGEST_LINE]) if letter == "."]
    if len(name) <= _LONG_LINE or " " in name or not dots:
        return [name, *rest]
    cut = min(dots, key=lambda at: abs(2 * at - len(name)))
    return [name[:cut], name[cut:], *rest]


def _details(texts: list[str]) -> list[str]:
    if len(texts) > _MOST_DETAILS:
        texts = [*texts[: _MOST_DETAILS - 1], "…"]
    return [line(text) for text in texts]


def _box_size(box: Box) -> Size:
    text = text_size(box_lines(box), box.role in BOLD_ROLES)
    padding = _PADDING.get(box.role, _USUAL_PADDING)
    width = max(text.width + padding.width, 0 if box.role == "port" else _LEAST_BOX_WIDTH)
    return Size(width, text.height + padding.height + STACK_DEPTH * (box.repeats > 1))
