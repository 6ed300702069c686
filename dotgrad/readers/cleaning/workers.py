"""Finds the field of a prefix that says which process wrote each line.

`[rank1]` says so itself. A bare number may as well be a line of the file or of the source, so it
counts only if the lines of its values look like the output of one program.
"""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import groupby

from dotgrad.readers.cleaning.fields import WORKER, Field

_NUMBER = re.compile(r"(?<![\w.])[-+]?\d[\w.+-]*|(?<=0x)\w+|\bnan\b|\binf\b")
_FRACTION_OR_POSITION = re.compile(r"\d[./]\d+\W*$|\.py\b|^\W*line")


def workers_of(columns: list[list[Field | None]], texts: list[str], is_records: bool) -> list[str]:
    """Each line's worker, or nothing if the prefix names none. `texts` are without the prefix."""
    values = [[field.text if field else "" for field in column] for column in columns]
    kinds = [next(filter(None, column)).kind for column in columns]
    named = [
        [f"{found[1].lower()} {found[2]}" if found else "" for found in map(WORKER.search, column)]
        for column in values
        if WORKER.search(column[0])
    ]
    for column in named:
        if len(set(column) - {""}) > 1:
            return column
    for index, (column, kind) in enumerate(zip(values, kinds, strict=True)):
        is_position = any(".py" in earlier[0] for earlier in values[max(0, index - 2) : index])
        if kind in ("stamp", "mark") or is_position or _FRACTION_OR_POSITION.search(column[0]):
            continue
        if _are_workers(column, texts, is_label=index == 0 and not is_records):
            return [value and f"worker {value.strip('[]()<>')}" for value in column]
    return next((column for column in named if column[0].startswith("rank")), [])


def _are_workers(column: list[str], texts: list[str], *, is_label: bool) -> bool:
    """With `is_label`, any numbers from 0 are enough, as Slurm puts them before the lines."""
    streams: dict[str, list[str]] = defaultdict(list)
    for value, text in zip(column, texts, strict=True):
        if text.strip():
            streams[value].append(text)
    if len(streams) < 2 or 2 * len(streams) > len(column):
        return False
    from_zero = any(value.strip("[]0") == "" for value in streams)
    alternate = sum(1 for _ in groupby(column)) > len(streams)
    beginnings = {tuple(_NUMBER.sub("", text) for text in lines[:2]) for lines in streams.values()}
    begin_alike = len(beginnings) == 1
    is_repeated = all(len(set(lines)) > 1 for lines in streams.values())
    return (is_label and from_zero) or (begin_alike and (alternate or is_repeated))
