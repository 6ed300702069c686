"""Findings as text for a terminal, as JSON, and as Markdown for a pull request."""

from __future__ import annotations

import textwrap

import click

from dotgrad.base.wording import markdown_text, printable
from dotgrad.model.checkup import Checkup
from dotgrad.model.findings import Finding
from dotgrad.model.records import finding_record
from dotgrad.writers.stored_json import json_text
from dotgrad.writers.style import Style

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}
_WIDTH = 100


def write_text(result: Checkup, style: Style) -> str:
    parts = [finding_text(finding, style) for finding in result.findings]
    return "\n".join([*parts, summary_text(result, style)])


def finding_text(finding: Finding, style: Style) -> str:
    heading = _paint(f"{finding.severity}[{finding.rule}]", style, _COLOURS[finding.severity])
    where = _paint(printable(finding.where), style)
    return f"{heading} {where}{printable(finding.when)}\n{_wrapped(finding.text, '    ')}\n"


def summary_text(result: Checkup, style: Style) -> str:
    notes = [f"not run: {skip}" for skip in result.skipped]
    notes += [f"note: {caveat}" for caveat in result.graph.caveats]
    lines = [_paint(_wrapped(note, ""), style, bold=False) for note in notes]
    return "\n".join([_paint(printable(result.summary), style), *lines]) + "\n"


def _paint(text: str, style: Style, colour: str | None = None, *, bold: bool = True) -> str:
    painted = click.style(text, colour, bold=bold or None, dim=not bold or None)
    return painted if style.color else text


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def write_json(result: Checkup, style: Style) -> str:
    return json_text(
        {
            "summary": result.summary,
            "findings": [*map(finding_record, result.findings)],
            "skipped": [
                {"rule": rule, "reason": skip.reason}
                for skip in result.skipped
                for rule in skip.rules
            ],
            "caveats": result.graph.caveats,
        }
    )


def write_markdown(result: Checkup, style: Style) -> str:
    items = [
        f"- **{finding.severity}** `{finding.rule}` "
        + markdown_text(f"{finding.where}{finding.when}: {finding.text}")
        for finding in result.findings
    ]
    notes = [*(f"Not run: {skip}" for skip in result.skipped), *result.graph.caveats]
    parts = [f"**{markdown_text(result.summary)}**", "\n".join(items)]
    parts += [f"> {markdown_text(note)}" for note in notes]
    if result.findings:
        from dotgrad.writers import mermaid

        picture = mermaid.write(result.figure, style).rstrip()
        parts.append(f"<details><summary>Picture</summary>\n\n{picture}\n\n</details>")
    return "\n\n".join(filter(None, parts)) + "\n"
