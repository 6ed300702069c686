"""Puts any text into DOT so that Graphviz shows it as it is."""

from __future__ import annotations

from functools import lru_cache

from dotgrad.base.wording import clipped, printable

_TOOLTIP_LENGTH = 1500
# Graphviz cannot read a quoted string of more than about 16,000 characters.
_PIECE = 8000
_MARKUP = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\\": "\\\\", "]": "&#93;"}
)
_TOOLTIP = str.maketrans({"&": "&amp;", '"': "&quot;", "\\": "\u2216"})


@lru_cache(maxsize=4096)
def markup(text: str) -> str:
    """One line of an HTML-like label. Graphviz rejects an empty one."""
    return printable(text).translate(_MARKUP) or " "


def font(inner: str, size: float, colour: str) -> str:
    return f'<font point-size="{size:g}" color="{colour}">{inner}</font>'


def table(rows: list[str], align: str = "center", attributes: str = "") -> str:
    """Lines of different sizes. A table spaces them alike in every Graphviz; `<br/>` does not."""
    side = "" if align == "center" else f' align="{align}"'
    cells = "".join(f"<tr><td{side}>{row}</td></tr>" for row in rows)
    return f'<table border="0" cellspacing="0" cellpadding="0"{attributes}>{cells}</table>'


@lru_cache(maxsize=4096)
def tooltip(text: str) -> str:
    """Graphviz versions differ in how often they unescape a tooltip, so it holds no backslash."""
    lines = clipped(text, _TOOLTIP_LENGTH).split("\n")
    return '"' + "&#10;".join(printable(line).translate(_TOOLTIP) for line in lines) + '"'


def quoted(plain: str) -> str:
    """A string that holds no quote or backslash, of any length."""
    return " + ".join(f'"{plain[at : at + _PIECE]}"' for at in range(0, len(plain), _PIECE)) or '""'
