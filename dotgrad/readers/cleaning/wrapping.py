"""Joins the lines that a terminal broke at its last column."""

from __future__ import annotations

import re

from dotgrad.readers.brackets import depth_change

_NARROWEST_TERMINAL = 30
# The end of a full row and the start of the next.
_BROKEN_WORD = re.compile(r"[\w%.=\[-]\n\S")
_BROKEN_CLASS_OR_RULE = re.compile(r"\): [\w.]+\n[\w.]*\(|[=_ -]{20}\n *[=_-][=_ -]*$")
# A row of a table, or a statement, that fills the width by chance.
_WHOLE = re.compile(r"\n[│├└|]|[^=]\n==|(?:\)|None)\n {2,}[%\w]")


def rejoined(rows: list[str]) -> list[str]:
    """Blank rows take the place of the pieces, so that all lines keep their numbers.

    >>> rejoined(["(head): Linear(in_features=16, bia", "s=True)", ")"])
    ['(head): Linear(in_features=16, bias=True)', '', ')']
    """
    width = max(map(len, rows))
    full = [at for at, row in enumerate(rows[:-1]) if len(row) == width >= _NARROWEST_TERMINAL]
    if not any(_is_broken(rows[at], rows[at + 1]) for at in full):
        return rows
    rows = list(rows)
    for at in reversed(full):
        if not _WHOLE.search(f"{rows[at][-4:]}\n{rows[at + 1]}"):
            rows[at : at + 2] = rows[at] + rows[at + 1], ""
    return rows


def _is_broken(row: str, following: str) -> bool:
    if _BROKEN_CLASS_OR_RULE.search(f"{row[-200:]}\n{following}"):
        return len(following) < len(row) or depth_change(following) > 0
    # Rows that start alike have a prefix, so each is a line of its own.
    is_open = depth_change(row) > 0 and row[:3] != following[:3]
    return is_open and bool(_BROKEN_WORD.match(f"{row[-1]}\n{following}"))
