"""Findings as text for a terminal, as JSON, and as Markdown for a pull request."""

from __future__ import annotations

from dotgrad.base.wording import markdown_text, printable
from dotgrad.model.checkup import Checkup
from dotgrad.model.findings import Finding
from dotgrad.model.records import finding_record
from dotgrad.writers.style import Style
from dotgrad.writers.texts import json_text, picture_details, wrapped

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}


def write_text(result: Checkup, style: Style) -> str:
    parts = [finding_text(finding, style) for finding in result.findings]
    return "\n".join([*parts, summary_text(result, style)])


def finding_text(finding: Finding, style: Style) -> str:
    kind = style.paint(f"{finding.severity}[{finding.rule}]", _COLOURS[finding.severity], bold=True)
    where = style.paint(printable(finding.where), bold=True)
    return f"{kind} {where}{printable(finding.when)}\n{_wrapped(finding.text, '    ')}\n"


def summary_text(result: Checkup, style: Style) -> str:
    notes = [f"not run: {skip}" for skip in result.skipped]
    notes += [f"note: {caveat}" for caveat in result.graph.caveats]
    lines = [style.paint(_wrapped(note, ""), dim=True) for note in notes]
    return "\n".join([style.paint(printable(result.summary), bold=True), *lines]) + "\n"


def _wrapped(text: str, indent: str) -> str:
    return "\n".join(wrapped(text, indent, "    "))


def write_json(result: Checkup, style: Style) -> str:
    findings = [*map(finding_record, result.findings)]
    skipped = [{"rule": rule, "reason": it.reason} for it in result.skipped for rule in it.rules]
    caveats = result.graph.caveats
    return json_text(summary=result.summary, findings=findings, skipped=skipped, caveats=caveats)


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
        parts.append(picture_details(result.figure, style))
    return "\n\n".join(filter(None, parts)) + "\n"
