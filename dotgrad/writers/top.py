"""A ranking as a table for a terminal, as Markdown, LaTeX, CSV and JSON."""

from __future__ import annotations

import csv
import io

from dotgrad.base.progress import log
from dotgrad.base.wording import counted, listed, markdown_text, printable
from dotgrad.model.ranking import Ranking, Row
from dotgrad.writers.style import Style
from dotgrad.writers.texts import in_columns, json_text

_USUAL_ROWS = 20
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "×": r"$\times$", "µ": r"$\mu$", "–": "--", "…": r"\ldots{}"}
)
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA = ("=", "+", "-", "@")


def write_text(result: Ranking, style: Style) -> str:
    lines = in_columns(_table(result), ">><<")
    return "\n".join([*lines, "", *map(printable, result.notes)]).rstrip() + "\n"


def write_markdown(result: Ranking, style: Style) -> str:
    heading, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in _table(result))
    table = "\n".join([heading, "|--:|--:|---|---|", *rows])
    return "\n\n".join([table, *map(markdown_text, result.notes)]) + "\n"


def write_latex(result: Ranking, style: Style) -> str:
    """A `tabular` that needs no package. The notes are comments."""
    heading, *rows, total = (
        " & ".join(printable(cell).translate(_LATEX) for cell in row) + r" \\"
        for row in _table(result)
    )
    rule, notes = r"\hline", [f"% {printable(note)}" for note in result.notes]
    lines = [r"\begin{tabular}{rrll}", rule, heading, rule, *rows, rule, total, rule]
    return "\n".join([*notes, *lines, r"\end{tabular}", ""])


def write_csv(result: Ranking, style: Style) -> str:
    """Numbers are not rounded. The file has no place for notes, so those go to the log."""

    def text(cell: str) -> str:
        return "'" * cell.startswith(_FORMULA) + printable(cell)

    rows, rest = _split(result, len(result.rows))
    table = [[result.per, "type", "repeats", result.unit, "share"]]
    for row in rows:
        numbers = [str(row.repeats), str(row.value), f"{row.share:.6f}"]
        table.append([text(row.where), text(" ".join(row.types)), *numbers])
    if rest:
        value, name = sum(row.value for row in rest), counted(len(rest), "more row")
        table.append([name, "", "", str(value), f"{value / result.total:.6f}"])
    for note in result.notes:
        if note != result.measure.leaves_out:
            log.warning(printable(note))
    csv.writer(output := io.StringIO(), lineterminator="\n").writerows(table)
    return output.getvalue()


def write_json(result: Ranking, style: Style) -> str:
    rows, rest = _split(result, len(result.rows))
    left_out = {"rows": len(rest), "value": sum(row.value for row in rest)}
    table = {"rows": [row._asdict() for row in rows], "left_out": left_out}
    return json_text(total=result.total, unit=result.unit, **table, notes=result.notes)


def _split(result: Ranking, usual: int) -> tuple[list[Row], list[Row]]:
    count = result.shown or usual
    return result.rows[:count], result.rows[count:]


def _table(result: Ranking) -> list[list[str]]:
    def line(value: float, where: str, types: str = "") -> list[str]:
        return [result.measure.number_text(value), f"{value / result.total:.1%}", where, types]

    rows, rest = _split(result, _USUAL_ROWS)
    table = [[result.measure.title, "Share", result.per.title(), "Type" * (result.per != "op")]]
    for row in rows:
        is_said = row.where == row.types[0] or row.where.startswith(f"{row.types[0]} ")
        table.append(line(row.value, row.label, "" if is_said else listed(row.types, most=2)))
    if rest:
        table.append(line(sum(row.value for row in rest), counted(len(rest), "more row")))
    return [*table, line(result.total, "total")]
