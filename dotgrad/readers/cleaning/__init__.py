"""The one step before every reader: text as it was before a logger or a terminal wrapped it.

`cleaned` removes colour codes and the `prefixes` of the lines, undoes a terminal's `wrapping`, and
separates the lines of different `workers`. That is safe for any format. `Source.lines` then takes
off what would be data in DOT or SVG, such as `&lt;` and `# `.
"""

from __future__ import annotations

import re
from collections import defaultdict

from dotgrad.base.wording import clipped, counted, listed, printable
from dotgrad.readers.cleaning.documents import OPENING, is_bare_document
from dotgrad.readers.source import Source

_COLOUR = r"\x1b(?:\[[0-9;?]{0,40}[mKA-Ghl]|\(B)"
# The escape character as editors and consoles show it.
_SHOWN_COLOUR = r"(?:\^\[|[\u241b\u2190])\[[0-9;]{0,40}[mK]"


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
    from dotgrad.readers.cleaning.wrapping import rejoined

    texts = text.split("\n")
    rows = without_prefixes(texts if OPENING.search(text) else rejoined(texts))
    prefixes = [row.prefix for row in rows if row.prefix]
    prefix = printable(clipped(max(prefixes[:9], key=len, default=""), 80).expandtabs(1))
    if prefixes:
        lines = counted(len(prefixes), "line")
        source.notes.append(f"removed a prefix like `{prefix}` from {lines}")
    # A line that names no worker continues the message above it.
    worker = next((row.worker for row in rows if row.worker), None)
    numbers: dict[str | None, list[int]] = defaultdict(list)
    for number, row in enumerate(rows, 1):
        worker = row.worker or worker
        numbers[worker].append(number)
    workers = sorted(filter(None, numbers), key=lambda name: (len(name), name))
    if len(workers) < 2:
        return [source.with_text("\n".join(row.text for row in rows), prefix)]
    source.notes.append(f"separated the lines of {listed(workers)}")
    return [
        source.with_text(
            "\n".join(rows[number - 1].text for number in numbers[name]),
            prefix,
            name,
            numbers[name],
        )
        for name in workers
    ]
