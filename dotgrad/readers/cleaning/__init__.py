"""The one step before every reader: text as it was before a logger or a terminal wrapped it.

`cleaned` removes colour codes and the `prefixes` of the lines, joins lines that a terminal broke,
and separates the lines of different workers. That is safe for any format. `Source.lines` then
takes off what would be data in DOT or SVG, such as `&lt;` and `# `.
"""

from __future__ import annotations

import re
from collections import defaultdict

from dotgrad.base.wording import clipped, counted, listed, printable
from dotgrad.readers.brackets import depth_change
from dotgrad.readers.cleaning.documents import OPENING, is_bare_document
from dotgrad.readers.source import Source

_COLOUR = r"\x1b(?:\[[0-9;?]{0,40}[mKA-Ghl]|\(B)"
# The escape character as editors and consoles show it.
_SHOWN_COLOUR = r"(?:\^\[|[\u241b\u2190])\[[0-9;]{0,40}[mK]"

_NARROWEST_TERMINAL = 30
# These match the end of a row that fills the terminal, and the start of the next.
_BROKEN_WORD = r"[\w%.=\[-]\n\S"
_BROKEN_CLASS_OR_RULE = r"\): [\w.]+\n[\w.]*\(|[=_ -]{20}\n *[=_-][=_ -]*$"
_FULL_BY_CHANCE = r"\n[│├└|]|[^=]\n==|(?:\)|None)\n {2,}[%\w]"


def cleaned(source: Source) -> list[Source]:
    """The text of each worker that wrote to `source`, or else the one text."""
    text = source.text
    if "\x1b" in text:
        text = re.sub(_COLOUR, "", text)
    if "[0m" in text:
        text = re.sub(_SHOWN_COLOUR, "", text)
    if len(text) < len(source.text):
        source.notes.append("removed colour codes")
    if '"' not in text:  # A word processor may have made all quotes typographic.
        text = re.sub("[“”″]", '"', text)
    if is_bare_document(text):
        return [source.with_text(text)]

    from dotgrad.readers.cleaning.prefixes import without_prefixes

    texts = text.split("\n")
    rows = without_prefixes(texts if re.search(OPENING, text) else _rejoined(texts))
    prefixes = [row.prefix for row in rows if row.prefix]
    prefix = printable(clipped(max(prefixes[:9], key=len, default=""), 80).expandtabs(1))
    if prefixes:
        lines = counted(len(prefixes), "line")
        source.notes.append(f"removed a prefix like `{prefix}` from {lines}")
    # A line that names no worker continues the message above it.
    worker = next((row.worker for row in rows if row.worker), "")
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, row in enumerate(rows, 1):
        worker = row.worker or worker
        numbers[worker].append(number)
    workers = sorted(numbers, key=lambda name: (len(name), name))
    if len(workers) < 2:
        return [source.with_text("\n".join(row.text for row in rows), prefix)]
    source.notes.append(f"separated the lines of {listed(workers)}")
    own = {name: "\n".join(rows[at - 1].text for at in numbers[name]) for name in workers}
    return [source.with_text(own[name], prefix, name, numbers[name]) for name in workers]


def _rejoined(rows: list[str]) -> list[str]:
    """Join the rows that a terminal broke. Blank rows fill in, so that lines keep their numbers.

    >>> _rejoined(["(head): Linear(in_features=16, bia", "s=True)", ")"])
    ['(head): Linear(in_features=16, bias=True)', '', ')']
    """
    width = max(map(len, rows))
    full = [at for at, row in enumerate(rows[:-1]) if len(row) == width >= _NARROWEST_TERMINAL]
    if not any(_is_broken(rows[at], rows[at + 1]) for at in full):
        return rows
    rows = list(rows)
    for at in reversed(full):
        if not re.search(_FULL_BY_CHANCE, f"{rows[at][-4:]}\n{rows[at + 1]}"):
            rows[at : at + 2] = rows[at] + rows[at + 1], ""
    return rows


def _is_broken(row: str, following: str) -> bool:
    if re.search(_BROKEN_CLASS_OR_RULE, f"{row[-200:]}\n{following}"):
        return len(following) < len(row) or depth_change(following) > 0
    # Rows that start alike have a prefix, so each is a line of its own.
    is_open = depth_change(row) > 0 and row[:3] != following[:3]
    return is_open and bool(re.match(_BROKEN_WORD, f"{row[-1]}\n{following}"))
