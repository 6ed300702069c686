"""A diff as text for a terminal, as JSON, and as Markdown for a pull request."""

from __future__ import annotations

import click

from dotgrad.base.wording import markdown_text, printable
from dotgrad.model.diff import Diff, Difference, Pair
from dotgrad.model.graph import Graph
from dotgrad.model.records import Record, node_record
from dotgrad.writers.stored_json import json_text
from dotgrad.writers.style import Style

_SIGNS = {
    "added": "+",
    "reconnected": "+",
    "unfrozen": "+",
    "removed": "-",
    "cut": "-",
    "frozen": "-",
}
_VALUES = ("equal", "where", "text")
_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def write_text(result: Diff, style: Style) -> str:
    def paint(text: str, sign: str = "", *, bold: bool = False) -> str:
        text = printable(text)
        colour = _COLOURS.get(sign)
        dim = colour is None and not bold
        return (
            click.style(text, colour, bold=bold or None, dim=dim or None) if style.color else text
        )

    verdict, changes, summary = _parts(result)
    lines = [paint(text, bold=True) for text in verdict] + [""] * bool(verdict and changes)
    for change in changes:
        lines.append(paint(f"{_sign(change)} {change.text}", _sign(change), bold=True))
        lines += [paint(f"    {sign} {text}", sign) for sign, text in change.lines]
        lines += [""] * bool(change.lines or change is changes[-1])
    lines += [paint(text, bold=True) for text in summary]
    lines += [paint(f"note: {note}") for note in result.notes if note not in verdict]
    return "\n".join(lines) + "\n"


def _parts(result: Diff) -> tuple[list[str], list[Difference], list[str]]:
    """The verdict on the values, the other changes, and the summary if that says more."""
    verdict = [result.values.text] if result.values else []
    changes = [change for change in result.changes if change.kind != "values"]
    return verdict, changes, [result.summary] * (result.summary not in verdict)


def _sign(change: Difference) -> str:
    return _SIGNS.get(change.kind, "~")


def write_json(result: Diff, style: Style) -> str:
    before, after = result.before, result.after

    def both(pair: Pair) -> Record:
        return {"before": _record(before, pair[0]), "after": _record(after, pair[1])}

    values = result.values and {"values": {key: getattr(result.values, key) for key in _VALUES}}
    return json_text(
        {
            "equal": result.equal,
            "summary": result.summary,
            "minimal": result.minimal,
            "notes": result.notes,
            "changes": [
                {key: getattr(change, key) for key in ("kind", "where", "text", "before", "after")}
                for change in result.changes
            ],
            **(values or {}),
            "added": [_record(after, node) for node in result.added],
            "removed": [_record(before, node) for node in result.removed],
            "changed": list(map(both, result.changed)),
            "rewired": list(map(both, result.rewired)),
        }
    )


def _record(graph: Graph, node: int) -> Record:
    return node_record(graph, node) | {"inputs": graph.inputs[node]}


def write_markdown(result: Diff, style: Style) -> str:
    from dotgrad.writers import mermaid

    verdict, changes, summary = _parts(result)
    parts = [f"**{markdown_text(text)}**" for text in verdict + summary]
    if changes:
        parts.append("\n".join(f"- {markdown_text(change.text)}" for change in changes))
    parts += [f"> {markdown_text(note)}" for note in result.notes if note not in verdict]
    excerpts = [
        line
        for change in result.changes
        if change.lines
        for line in (f"@@ {change.where} @@", *map(" ".join, change.lines))
    ]
    if excerpts:
        # No line starts with a backtick, so none can close the fence.
        code = "\n".join(["```diff", *map(printable, excerpts), "```"])
        parts.append(f"<details><summary>Ops</summary>\n\n{code}\n\n</details>")
    if result.changes:
        picture = mermaid.write(result.figure, style).rstrip()
        parts.append(f"<details><summary>Picture</summary>\n\n{picture}\n\n</details>")
    return "\n\n".join(parts) + "\n"
