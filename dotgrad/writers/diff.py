"""A diff as text for a terminal, as JSON, and as Markdown for a pull request."""

from __future__ import annotations

from dotgrad.base.wording import markdown_text, printable
from dotgrad.model.diff import Diff, Difference, Pair
from dotgrad.model.graph import Graph
from dotgrad.model.records import Record, node_record
from dotgrad.writers.style import Style
from dotgrad.writers.texts import details, json_text, picture_details

_SIGNS = dict.fromkeys(["added", "reconnected", "unfrozen"], "+")
_SIGNS |= dict.fromkeys(["removed", "cut", "frozen"], "-")
_VALUES = ("equal", "where", "text")
_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def write_text(result: Diff, style: Style) -> str:
    def paint(text: str, sign: str = "", *, bold: bool = False) -> str:
        is_dim = sign not in _COLOURS and not bold
        return style.paint(printable(text), _COLOURS.get(sign), bold=bold, dim=is_dim)

    verdict, changes, summary = _parts(result)
    lines = [paint(text, bold=True) for text in verdict] + [""] * bool(verdict and changes)
    for change in changes:
        sign = _SIGNS.get(change.kind, "~")
        lines.append(paint(f"{sign} {change.text}", sign, bold=True))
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


def write_json(result: Diff, style: Style) -> str:
    before, after = result.before, result.after

    def both(pair: Pair) -> Record:
        return {"before": _record(before, pair[0]), "after": _record(after, pair[1])}

    keys = "kind", "where", "text", "before", "after"
    return json_text(
        equal=result.equal,
        summary=result.summary,
        minimal=result.minimal,
        notes=result.notes,
        changes=[{key: getattr(change, key) for key in keys} for change in result.changes],
        **{"values": {key: getattr(result.values, key) for key in _VALUES}}
        if result.values
        else {},
        added=[_record(after, node) for node in result.added],
        removed=[_record(before, node) for node in result.removed],
        changed=list(map(both, result.changed)),
        rewired=list(map(both, result.rewired)),
    )


def _record(graph: Graph, node: int) -> Record:
    return node_record(graph, node) | {"inputs": graph.inputs[node]}


def write_markdown(result: Diff, style: Style) -> str:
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
        parts.append(details("Ops", "\n".join(["```diff", *map(printable, excerpts), "```"])))
    if result.changes:
        parts.append(picture_details(result.figure, style))
    return "\n\n".join(parts) + "\n"
