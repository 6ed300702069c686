"""The fields of which a prefix is made, and which of them names the process that wrote a line.

A `stamp` is a time, a level or a worker, bare or in brackets; no data starts with one. A `tag` is
anything else in brackets, and a `mark` is one character of punctuation.
"""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

_LEVEL = r"(?:TRACE|DEBUG|INFO|NOTICE|SUCCESS|WARNING|WARN|ERROR|CRITICAL|FATAL|DUMP|UPDATE)"
_TIME = r"\d\d?:\d\d:\d\d(?:[.,:]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_WORKER = re.compile(
    r"(?<![a-z])(rank|worker|replica|process|default|gpu|pid)[ _=:#-]{0,2}(\d{1,9})", re.IGNORECASE
)
_STAMP = (
    rf"(?:[\d/.-]{{5,10}}[T_-])?{_TIME}|{_LEVEL}\b|[VDIWEF]\d{{4}}(?= {_TIME})"
    rf"|(?i:{_WORKER.pattern})\b"
)
_FIELD = re.compile(
    rf"\s{{0,80}}(?:(?P<stamp>{_STAMP})"
    r"|(?P<tag>\[[^\[\]]{0,200}\]|\([^()]{0,200}\)|<[\w .:=-]{1,40}>|\{[^{}\"']{1,80}\})"
    r"|(?P<word>[\w/~.][\w./\\@~+-]{0,200})"
    r"""|(?P<mark>[^\w\s%"'(\[{<\u251c\u2514\u2500]))"""
)
_HOLDS_STAMP = re.compile(rf"(?<![A-Za-z])(?:{_STAMP})|^\[ ?(?:info|debug|warning|error) *\]")
_NAMED_VALUE = re.compile(
    rf"(?i:\b{_LEVEL}\b)|\b(?:[AP]M|Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep"
    r"|Oct|Nov|Dec|stdout|stderr)\b|^[VDIWEF](?=\d*$)"
)
_DIGITS = re.compile(r"\s*\d+")
_NUMBER = re.compile(r"(?<![\w.])[-+]?\d[\w.+-]*|(?<=0x)\w+|\bnan\b|\binf\b")
_FRACTION_OR_POSITION = re.compile(r"\d[./]\d+\W*$|\.py\b|^\W*line")


class Field(NamedTuple):
    """`shape` is the same for fields that differ only in digits, levels and the names of months."""

    kind: str
    text: str
    shape: str
    end: int


class FieldColumn(NamedTuple):
    """One field of each line of a group; it is empty where a line has ended before it.

    `kind` and `text` are those of the first line that has the field.
    """

    kind: str
    text: str
    fields: list[Field]


def field_at(row: str, position: int, limit: int) -> Field | None:
    """The field that starts at `position`, if it ends by `limit`.

    >>> field_at("[rank12]: step 1", 0, 16)
    Field(kind='stamp', text='[rank12]', shape='[rank0]', end=8)
    """
    found = _FIELD.match(row, position)
    if found is None or found.end() > limit:
        return None
    return _field(found.lastgroup, found[0], found.end())


@lru_cache(maxsize=4096)
def _field(kind: str, spaced: str, end: int) -> Field:
    """Most fields are the same on many lines of a log."""
    text = spaced.lstrip()
    shape = _DIGITS.sub("0", _NAMED_VALUE.sub("L", text)).replace(" ", "")
    return Field("stamp" if kind == "tag" and _HOLDS_STAMP.search(text) else kind, text, shape, end)


def workers_of(columns: list[FieldColumn], texts: list[str], is_records: bool) -> list[str]:
    """Each line's worker, or nothing if the prefix names none. `texts` are without the prefix.

    `[rank1]` says that it is a worker. A bare number may as well count lines, so it is one only if
    the lines of each of its values look like the output of one program.
    """
    values = [[field.text for field in column.fields] for column in columns]
    named = [
        [f"{found[1].lower()} {found[2]}" if found else "" for found in map(_WORKER.search, each)]
        for each in values
        if _WORKER.search(each[0])
    ]
    if varying := [each for each in named if len(set(each) - {""}) > 1]:
        return varying[0]
    for index, column in enumerate(columns):
        follows_file = any(".py" in earlier.text for earlier in columns[max(0, index - 2) : index])
        is_position = follows_file or _FRACTION_OR_POSITION.search(column.text)
        if column.kind in ("stamp", "mark") or is_position:
            continue
        if _are_workers(values[index], texts, is_label=index == 0 and not is_records):
            return [value and f"worker {value.strip('[]()<>')}" for value in values[index]]
    return next((each for each in named if each[0].startswith("rank")), [])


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
