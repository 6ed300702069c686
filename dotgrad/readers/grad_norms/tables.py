"""Rewrites JSON records and the rows of tables as the lines of a log.

step,grad_norm/fc.weight,loss                    step 3
3,0.25,1.9                              ->       grad_norm/fc.weight: 0.25
{"step": 3, "grad_norms": {"fc.weight": 0.25}}
"""

from __future__ import annotations

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import clipped
from dotgrad.readers.grad_norms.sentences import MENTION, NUMBER, has_number, is_path
from dotgrad.readers.lines import TextLine
from dotgrad.readers.source import Source

_COUNTER = re.compile(r"(?:\w+[/_]){0,2}(epoch|step|iter|iteration|batch)", re.IGNORECASE)
_COLUMN_GAP = re.compile(r"\s*[|│]\s*|\s{2,}")
_VALUE_COLUMN = re.compile(r"\bvalue\b", re.IGNORECASE)
_NAME_COLUMN = re.compile(r"name|layer|param|module|model|net|tag|key|metric|^$", re.IGNORECASE)
_NO_VALUE = ("", "-", "--", "n/a", "na")
# What a printed dict has that JSON has not.
_PYTHON = re.compile(
    r"""\b(?:tensor|np\.float\d+)\(([^,()]*)[^()]*\)|(?<=[ \[])(-?\w+)(?=[,}\]])|,(?=\s*[}\]])"""
)
_WORDS = {"nan": "NaN", "inf": "Infinity", "None": "null", "True": "true", "False": "false"}

Fields = list[tuple[str, str]]


def as_sentences(source: Source, *, all_are_norms: bool) -> Iterator[tuple[TextLine, str]]:
    """Each line of `source`, with its text or with each sentence that its record amounts to.

    `all_are_norms` takes a bare name such as `fc.weight` for the caption of a gradient's norm.
    """
    lines = source.lines
    if len(lines) > 1 and _json_records(source.joined):  # One JSON value on many lines.
        source.understood.update(range(len(lines)))
        lines = [lines[0]._replace(text=source.joined)]
    rows = source.text.split("\n")
    heading: list[str] = []
    separator = None
    for line in lines:
        # Stripping a line takes its empty cells too, if tabs separate them.
        row = rows[line.number - 1] if "\t" in rows[line.number - 1] else line.text
        records = _json_records(line.text)
        may_be_heading = MENTION.search(row) or _VALUE_COLUMN.search(row) or len(heading) < 2
        if may_be_heading and not records and not has_number(row):
            separator = next((mark for mark in "\t;," if mark in row.strip()), None)
            heading = _cells(row, separator)
            source.understood.update([line.position] if MENTION.search(row) else [])
        elif not records and len(heading) > 1:
            records = _row_record(heading, _cells(row, separator), line, line is lines[-1])
        texts = [text for each in records for text in _sentences(each, line, all_are_norms)]
        if texts:
            source.understood.add(line.position)
        yield from ((line, text) for text in texts or [line.text])


def _cells(row: str, separator: str | None) -> list[str]:
    if separator is None:
        return _COLUMN_GAP.split(row.strip("|│ "))
    try:
        cells = next(csv.reader([row], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    # Where commas do not separate cells, they are a spreadsheet's decimal points.
    return [cell.strip() if separator == "," else cell.strip().replace(",", ".") for cell in cells]


def _row_record(
    heading: list[str], cells: list[str], line: TextLine, is_last: bool
) -> list[Fields]:
    """The last row may be unfinished, since the program may still be writing it."""
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    if len(cells) == len(heading):
        return [list(zip(heading, cells, strict=True))] if numbers else []
    is_unfinished = is_last and len(cells) < len(heading)
    if numbers > 1 and not is_unfinished and any(map(MENTION.search, heading)):
        raise DotgradError(
            f"this row has {len(cells)} values for {len(heading)} columns; "
            "is it cut short, or does a number hold a comma?",
            line=line.number,
        )
    return []


def _json_records(text: str) -> list[Fields]:
    """Each object is a record, in which nested keys are joined by `/`. So is a Python dict.

    Lists of numbers are columns: their first items make one record, their second the next.
    """
    if text[0] not in "{[":
        return []
    text = _PYTHON.sub(lambda found: _WORDS.get(word := found[1] or found[2] or "", word), text)
    try:
        data = json.loads(text.rstrip(",") if '"' in text else text.replace("'", '"'))
    except (ValueError, RecursionError):
        return []
    records: dict[object, Fields] = defaultdict(list)
    stack: list[tuple[object, str, Any]] = [((), "", data)]
    while stack:
        record, path, value = stack.pop()
        if isinstance(value, dict):
            stack += [(record, f"{path}/{key}", item) for key, item in reversed(value.items())]
        elif isinstance(value, list):
            stack += [((record, at), path, item) for at, item in enumerate(value)][::-1]
        else:
            records[record].append((path[1:], str(value)))
    return list(records.values())


def _sentences(fields: Fields, line: TextLine, all_are_norms: bool) -> Iterator[str]:
    """In a table with a row for each parameter, a cell holds the name, or the whole caption."""
    names = " ".join(
        value
        for key, value in fields
        if _NAME_COLUMN.search(key) and not (NUMBER.fullmatch(value) or MENTION.search(key))
    )
    counters = ((_COUNTER.fullmatch(key), value.removesuffix(".0")) for key, value in fields)
    if step := " ".join(f"{key[1]} {value}" for key, value in counters if key and value.isdigit()):
        yield step
    for caption, value in fields:
        if value.lower() in _NO_VALUE:
            continue
        number = value.lower().removesuffix("inity") if value != "None" else value
        if MENTION.search(caption):
            if is_path(caption.rpartition("/")[2]) and not NUMBER.fullmatch(value):
                raise DotgradError(
                    f"{caption} is {clipped(value, 40)!r}, not a number", line=line.number
                )
            yield f"{names} {caption}: {number}"
        elif _VALUE_COLUMN.fullmatch(caption) and MENTION.search(names):
            yield f"{names}: {number}"
        elif all_are_norms and is_path(name := caption.rpartition("/")[2]):
            yield f"{name} grad_norm: {number}"
