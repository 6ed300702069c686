"""Finds the prefix that a logger or another tool put before the lines, from what they share.

    01/02/2025 10:00:01 - INFO - __main__ - fc2 | grad_output norm: 1.0
    01/02/2025 10:00:02 - DEBUG - __main__ - fc1 | grad_output norm: 0.5

Lines are grouped by the shape of their first field, and each group is followed field by field for
as long as all of its lines agree. Data can agree too, so the prefix ends before any word of `DATA`,
and before the name that such a word follows. Prefixes are often stacked, so this is repeated.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from dotgrad.readers.cleaning.documents import OPENING, is_bare_document
from dotgrad.readers.cleaning.fields import DATA, LABEL, MEASURED, Field, field_at
from dotgrad.readers.cleaning.workers import workers_of

_MOST_PREFIXES = 4
_MOST_FIELDS = 40
_LONGEST_PREFIX = 400
_FEW_LINES = 3
_CLOSING_MARKS = (":", "|", "]", ">")
# The tags that follow a stamp may differ from message to message: `[0/0] [__aot_graphs]`.
_TAGS = re.compile(r"(?: ?\[[^\s\[\],]{1,80}\](?=[ \[])){1,8}")
_SIZES = re.compile(r"\([\d,\s]*\)")

# One field of each line of a group, or None for a line that has ended.
Column = list[Field | None]


@dataclass(slots=True)
class Row:
    text: str
    prefix: str = ""
    worker: str | None = None


def without_prefixes(texts: list[str]) -> list[Row]:
    """
    >>> without_prefixes(["job7 | Net(", "job7 |   (a): ReLU()", "job7 | )"])[1]
    Row(text='  (a): ReLU()', prefix='job7 | ', worker=None)
    """
    rows = [Row(text) for text in texts]
    for _ in range(_MOST_PREFIXES):
        if not _remove_one(rows) or is_bare_document("\n".join(row.text for row in rows)):
            break
    return rows


def _remove_one(rows: list[Row]) -> bool:
    filled = [row for row in rows if row.text.strip()]
    openings = {id(row) for row in filled if OPENING.search(row.text, 0, _LONGEST_PREFIX)}
    has_records = not openings and any(map(_is_record, filled))
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in filled:
        if first := field_at(row.text, 0, _LONGEST_PREFIX):
            groups[first.shape].append(row)
    found = False
    for members in groups.values():
        is_whole = len(members) == len(filled) or (
            len(members) > 1 and not openings.isdisjoint(map(id, members))
        )
        is_most = not openings and 2 * len(members) > len(filled) > 1
        if is_whole or is_most or _may_be_stamped(members):
            found |= _Group(members, has_records).cut(is_whole, is_most)
    return found


def _is_record(row: Row) -> bool:
    return "grad" in row.text.lower() and DATA.search(row.text, 0, _LONGEST_PREFIX) is not None


def _may_be_stamped(rows: list[Row]) -> bool:
    """Prose may hold the word ERROR, so a few lines must start with a stamp or a date."""
    first = field_at(rows[0].text, 0, _LONGEST_PREFIX)
    assert first is not None
    return len(rows) >= _FEW_LINES or first.kind == "stamp" or first.shape[0] in "0L["


class _Group:
    """Lines that start alike, and the columns of fields that they share."""

    def __init__(self, rows: list[Row], has_records: bool) -> None:
        self._rows = rows
        self._limits = [_data_start(row.text, has_records) for row in rows]
        self._columns: list[Column] = []
        self._ends = [[0] * len(rows)]
        while len(self._columns) < _MOST_FIELDS and (column := self._next_column()):
            self._columns.append(column)
            ends = zip(column, self._ends[-1], strict=True)
            self._ends.append([field.end if field else end for field, end in ends])

    def cut(self, is_whole: bool, is_most: bool) -> bool:
        """Remove the prefix, if this is one. `is_whole` means that all the data is in the group."""
        count = self._before_name()
        while count and not self._can_end(count, is_whole):
            count -= 1
        columns = self._columns[:count]
        kinds = [_any(column).kind for column in columns]
        if not kinds or not ("stamp" in kinds or is_whole or (is_most and kinds[0] != "mark")):
            return False
        ends = self._ends[count]
        if "stamp" in kinds:
            ends = _past_tags(self._rows, ends)
        starts = self._text_starts(columns[-1], ends, is_whole)
        for row, start in zip(self._rows, starts, strict=True):
            row.prefix, row.text = row.prefix + row.text[:start], row.text[start:]
        is_records = all(map(_is_record, self._rows))
        names = workers_of(columns, [row.text for row in self._rows], is_records)
        for row, name in zip(self._rows, names, strict=False):
            row.worker = row.worker or name
        return True

    def _text_starts(self, last: Column, ends: list[int], is_whole: bool) -> list[int]:
        """One space goes with the prefix, so that indentation survives; all do if it is padded."""
        texts = [row.text for row in self._rows]
        # A level is padded to its own width, and any other field to a column of the line.
        origins = [
            field.end - len(field.text) if field and field.kind == "stamp" else 0 for field in last
        ]
        spans = [
            (end - origin, len(text) - len(text[end:].lstrip(" ")) - origin)
            for text, end, origin in zip(texts, ends, origins, strict=True)
            if text[end:].strip()
        ]
        margin = min((start for _, start in spans), default=0)
        is_paddable = _any(last).kind != "mark" or _any(last).text == ":"
        if (
            is_paddable
            and (is_whole or len(set(ends)) > 1)
            and all(end < margin for end, _ in spans)
        ):
            return [max(origin + margin, end) for origin, end in zip(origins, ends, strict=True)]
        spaced = all(not text[end : end + 1].strip() for text, end in zip(texts, ends, strict=True))
        return [end + spaced for end in ends]

    def _next_column(self) -> Column | None:
        # Behind a stamp, the names of loggers and files may change too.
        is_stamped = any(_any(column).kind == "stamp" for column in self._columns)
        column: Column = []
        shared = None
        for row, end, limit in zip(self._rows, self._ends[-1], self._limits, strict=True):
            field = field_at(row.text, end, limit)
            if field is None and row.text[end:].strip():
                return None
            if field is not None:
                key = field.kind if is_stamped and field.kind != "mark" else field.shape
                shared = shared or key
                if key != shared:
                    return None
            column.append(field)
        return column if shared else None

    def _before_name(self) -> int:
        """The number of columns, less any that name the module in each line's record."""
        count = len(self._columns)
        lines = zip(self._rows, self._ends[count], strict=True)
        if not all(
            MEASURED.match(row.text, end) or not row.text[end:].strip() for row, end in lines
        ):
            return count
        fields = list(map(_any, self._columns))
        name = count - 1
        while name >= 0 and (fields[name].kind == "mark" or _is_class(fields, name)):
            name -= 1
        if name < 0 or fields[name].kind == "stamp":
            return count
        if len({field.text for field in self._columns[name] if field}) > 1:
            return name
        # Of `- main - grad` and `- conv1: grad`, the first goes on as the prefix went.
        marks = {field.text for field in fields[:name] if field.kind == "mark"}
        goes_on = name + 1 < count and fields[name + 1].text in marks
        is_word = fields[name].kind == "word" and not fields[name].text.isdecimal()
        return name if is_word and not goes_on else count

    def _can_end(self, count: int, is_whole: bool) -> bool:
        """Whether the first `count` columns make a prefix, with data behind it."""
        last, ends = _any(self._columns[count - 1]), self._ends[count]
        rests = [row.text[end : end + 81] for row, end in zip(self._rows, ends, strict=True)]
        if not any(map(str.strip, rests)):
            return False
        if not all(rest[:1].isspace() or not rest for rest in rests):
            return last.text.endswith(_CLOSING_MARKS) and last.kind != "tag"
        if last.kind in ("stamp", "mark"):
            return True
        shapes = {field.shape for field in self._columns[count - 1] if field}
        is_tag = last.kind == "tag" and not _SIZES.fullmatch(last.text)
        is_shared = is_whole and (len(self._rows) > 1 or is_tag or last.text.isdecimal())
        return len(shapes) == 1 and (is_shared or last.text[0] == "[")


def _any(column: Column) -> Field:
    return next(filter(None, column))


def _is_class(fields: list[Field], index: int) -> bool:
    """As in `fc1 (Linear)`."""
    return index > 0 and fields[index].shape[0] == "(" and fields[index - 1].kind == "word"


def _data_start(text: str, has_records: bool) -> int:
    signs = (DATA, LABEL) if has_records else (DATA,)
    found = (sign.search(text, 0, _LONGEST_PREFIX) for sign in (*signs, OPENING))
    return min((match.start() for match in found if match), default=_LONGEST_PREFIX)


def _past_tags(rows: list[Row], ends: list[int]) -> list[int]:
    """Tags that stand only before records, as `[fc1] grad_output` does, name a module or a step."""
    found = [_TAGS.match(row.text, end) for row, end in zip(rows, ends, strict=True)]
    general = {
        tags[0]
        for tags in filter(None, found)
        if not (MEASURED.match(tags.string, tags.end()) or LABEL.search(tags[0]))
    }
    pairs = zip(found, ends, strict=True)
    return [tags.end() if tags and tags[0] in general else end for tags, end in pairs]
