"""The text of a box and the room that it needs, without asking any font."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple
from unicodedata import east_asian_width

from dotgrad.view.parts import Box
from dotgrad.wording import clipped, printable
from dotgrad.writers.dot_legend import CHANGE_SIGNS

# In pixels, as in picture.css.
TITLE_SIZE, DETAIL_SIZE = 13, 11
TITLE_LINE, DETAIL_LINE = 16, 14
STACK_OFFSET = 6

_LONGEST_LINE = 56
_MOST_DETAILS = 12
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


class Size(NamedTuple):
    width: float
    height: float


def line(text: str) -> str:
    return clipped(printable(text), _LONGEST_LINE)


@lru_cache(maxsize=4096)
def width_of(text: str, size: float, bold: bool = False) -> float:
    shares = (
        _WIDTHS.get(letter, 1.0 if east_asian_width(letter) in "WF" else _USUAL_WIDTH)
        for letter in text
    )
    return sum(shares) * size * (_BOLD if bold else 1)


def lines_of(box: Box) -> list[str]:
    """The title, then the details."""
    title = box.title if box.change is None else f"{CHANGE_SIGNS[box.change]} {box.title}"
    details = box.details
    if len(details) > _MOST_DETAILS:
        details = [*details[: _MOST_DETAILS - 1], "…"]
    return [line(text) for text in (title, *details)]


def is_stack(box: Box) -> bool:
    return box.block is not None and len(box.block.instances) > 1


def size_of(box: Box) -> Size:
    title, *details = lines_of(box)
    widths = [width_of(title, TITLE_SIZE, True), *(width_of(each, DETAIL_SIZE) for each in details)]
    height = TITLE_LINE + DETAIL_LINE * len(details)
    if box.role == "port":
        return Size(max(widths) + 12, height + 2)
    if box.role == "block":
        return Size(max(max(widths) + 48, 150), height + 16 + STACK_OFFSET * is_stack(box))
    return Size(max(max(widths) + 24, 76), height + 10)


def heading_width(title: str, subtitle: str) -> float:
    return max(width_of(line(title), TITLE_SIZE, True), width_of(line(subtitle), DETAIL_SIZE))
