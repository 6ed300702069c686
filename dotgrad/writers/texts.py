"""Helpers for the writers of terminal text, JSON and Markdown."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Sequence

from dotgrad.base.wording import printable
from dotgrad.model.hierarchy import Figure
from dotgrad.writers.style import Style

_WIDTH = 100
_encode = json.JSONEncoder(allow_nan=False).encode


def json_text(**data: object) -> str:
    """Strict JSON with one list element to a line, which keeps line-based diffs useful."""
    fields = []
    for key, value in data.items():
        lines = ",\n    ".join(map(_encode, value)) if isinstance(value, list) else ""
        fields.append(f"  {_encode(key)}: " + (f"[\n    {lines}\n  ]" if lines else _encode(value)))
    return "{\n" + ",\n".join(fields) + "\n}\n"


def wrapped(text: str, first: str, later: str) -> list[str]:
    """Lines for a terminal, indented by `first` and then by `later`. No name is cut in two."""
    wrapper = textwrap.TextWrapper(_WIDTH, first, later, break_long_words=False)
    wrapper.break_on_hyphens = False
    return wrapper.wrap(printable(text))


def in_columns(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """The lines of a table. `sides` aligns each column, with `<` or `>`."""
    cells = [[*map(printable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip()


def details(summary: str, markdown: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{markdown.rstrip()}\n\n</details>"


def picture_details(figure: Figure, style: Style) -> str:
    from dotgrad.writers.mermaid import write_markdown  # Text and JSON need no view.

    return details("Picture", write_markdown(figure, style))
