"""Finds the prefix that a logger or another tool put before the lines, from what they share.

    01/02/2025 10:00:01 - INFO - __main__ - fc2 | grad_output norm: 1.0
    01/02/2025 10:00:02 - DEBUG - __main__ - fc1 | grad_output norm: 0.5

Lines are grouped by the shape of their first field, and each group is followed field by field for
as long as all of its lines agree. Data can agree too, so the prefix ends before any word of
`_DATA`, and before the name that such a word follows. This is repeated for stacked prefixes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from dotgrad.readers.cleaning.documents import OPENING, is_bare_document
from dotgrad.readers.cleaning.fields import Field, FieldColumn, field_at, workers_of

_MOST_PREFIXES = 4
_MOST_FIELDS = 40
_LONGEST_PREFIX = 400
_FEW_LINES = 3
_CLOSING_MARKS = (":", "|", "]", ">")
# The tags that follow a stamp may differ from message to message: `[0/0] [__aot_graphs]`.
_TAGS = re.compile(r"(?: ?\[[^\s\[\],]{1,80}\](?=[ \[])){1,8}")
_OPENING = re.compile(OPENING)
_SIZES = re.compile(r"\([\d,\s]*\)")

# Words that a module's name stands before, in a record of a gradient.
_MEASURE = (
    r"(?<![a-z])(?:grad(?:ient)?s?(?:[_ ]?(?:in|out)(?:put)?s?|_?norms?|_[\d.]+_norm)?"
    r"|(?:in|out)puts?|norm|shape|size|mean|std)(?![a-z_/])|grad_(?:[\d.]+_)?norm"
)
_STEP = r"(?:epoch|step|iter|iteration|batch)\W{0,3}\d{1,12}"
_BEFORE_MEASURE = re.compile(
    rf"(?:\W{{0,80}}{_STEP}){{0,2}}\W{{0,80}}(?:{_MEASURE})", re.IGNORECASE
)
_DATA = re.compile(
    rf"(?i:{_MEASURE})|\.(?:weight|bias)|grad_fn|Backward|Forward|AccumulateGrad|[a-z]Error\b"
    r"|\([^\s()]{1,200}\): (?:\d+ x )?[\w.]+ ?\(|: \d+-\d+ "
    r'|\w(?: = |: "?(?:[a-z]{1,2}\d{1,3}\[|Sym\())'
)
# In a record, these say which step or module it belongs to.
_LABEL = re.compile(rf"(?<![\w<.])(?:{_STEP}|(?:module|layer|name|param\w*) ?[:=])", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class LogRow:
    text: str
    prefix: str = ""
    worker: str = ""


def without_prefixes(texts: list[str]) -> list[LogRow]:
    """
    >>> without_prefixes(["job7 | Net(", "job7 |   (a): ReLU()", "job7 | )"])[1]
    LogRow(text='  (a): ReLU()', prefix='job7 | ', worker='')
    """
    rows = [LogRow(text) for text in texts]
    for _ in range(_MOST_PREFIXES):
        if not _remove_one(rows) or is_bare_document("\n".join(row.text for row in rows)):
            break
    return rows


def _remove_one(rows: list[LogRow]) -> bool:
    """Remove one prefix from each group of lines that has one. Returns whether any had."""
    filled = [row for row in rows if row.text.strip()]
    openings = {row for row in filled if _OPENING.search(row.text, 0, _LONGEST_PREFIX)}
    has_records = not openings and any(map(_is_record, filled))
    signs = [_DATA, _LABEL if has_records else _OPENING]
    groups: dict[tuple[str, str], list[LogRow]] = defaultdict(list)
    for row in filled:
        if first := field_at(row.text, 0, _LONGEST_PREFIX):
            groups[first.kind, first.shape].append(row)
    found = False
    for (kind, shape), members in groups.items():
        has_opening = len(members) > 1 and not openings.isdisjoint(members)
        is_whole = has_opening or len(members) == len(filled)
        is_most = not openings and 2 * len(members) > len(filled) > 1
        # Prose may hold the word ERROR, so a few lines must start with a stamp or a date.
        may_be_stamped = len(members) >= _FEW_LINES or kind == "stamp" or shape[0] in "0L["
        if is_whole or is_most or may_be_stamped:
            found |= _cut(members, _shared_columns(members, signs), is_whole, is_most)
    return found


def _is_record(row: LogRow) -> bool:
    return "grad" in row.text.lower() and _DATA.search(row.text, 0, _LONGEST_PREFIX) is not None


def _shared_columns(rows: list[LogRow], signs: list[re.Pattern[str]]) -> list[FieldColumn]:
    """The fields on which the lines agree, up to the first sign of data in any of them."""
    limits = []
    for row in rows:
        found = filter(None, (sign.search(row.text, 0, _LONGEST_PREFIX) for sign in signs))
        limits.append(min((match.start() for match in found), default=_LONGEST_PREFIX))
    columns: list[FieldColumn] = []
    fields = [Field("", "", "", 0)] * len(rows)
    while len(columns) < _MOST_FIELDS:
        # Behind a stamp, the names of loggers and files may change too.
        is_stamped = any(column.kind == "stamp" for column in columns)
        before, fields, keys = fields, [], set()
        for row, last, limit in zip(rows, before, limits, strict=True):
            if field := field_at(row.text, last.end, limit):
                keys.add(field.kind if is_stamped and field.kind != "mark" else field.shape)
            if len(keys) > 1 or (field is None and row.text[last.end :].strip()):
                return columns
            fields.append(field or Field("", "", "", last.end))
        if not keys:
            break
        first = next(field for field in fields if field.text)
        columns.append(FieldColumn(first.kind, first.text, fields))
    return columns


def _cut(rows: list[LogRow], columns: list[FieldColumn], is_whole: bool, is_most: bool) -> bool:
    """Remove the prefix, if the columns hold one. `is_whole` means that `rows` has all the data."""
    columns = _without_name(rows, columns) if columns else []
    while columns and not _can_end(rows, columns[-1], is_whole):
        columns.pop()
    kinds = [column.kind for column in columns]
    if not kinds or not ("stamp" in kinds or is_whole or (is_most and kinds[0] != "mark")):
        return False
    ends = [field.end for field in columns[-1].fields]
    ends = _past_tags(rows, ends) if "stamp" in kinds else ends
    for row, start in zip(rows, _text_starts(rows, columns[-1], ends, is_whole), strict=True):
        row.prefix, row.text = row.prefix + row.text[:start], row.text[start:]
    names = workers_of(columns, [row.text for row in rows], all(map(_is_record, rows)))
    for row, name in zip(rows, names, strict=False):
        row.worker = row.worker or name
    return True


def _without_name(rows: list[LogRow], columns: list[FieldColumn]) -> list[FieldColumn]:
    """Drop the last columns if they name a module, as in `fc1 (Linear) | grad_output norm`."""
    for row, field in zip(rows, columns[-1].fields, strict=True):
        if row.text[field.end :].strip() and not _BEFORE_MEASURE.match(row.text, field.end):
            return columns
    at = len(columns) - 1
    while at > 0 and columns[at].kind == "mark":
        at -= 1
    if at > 0 and columns[at].text[0] == "(" and columns[at - 1].kind == "word":
        at -= 1
    name, rest = columns[at], columns[at + 1 :]
    if name.kind in ("stamp", "mark"):
        return columns
    varies = len({field.text for field in name.fields if field.text}) > 1
    # In `INFO - main - grad` the marks continue, so `main` is a logger. In `INFO - fc: grad`, not.
    marks = {column.text for column in columns[:at] if column.kind == "mark"}
    is_logger = bool(rest) and rest[0].text in marks
    is_word = name.kind == "word" and not name.text.isdecimal()
    return columns[:at] if varies or (is_word and not is_logger) else columns


def _can_end(rows: list[LogRow], last: FieldColumn, is_whole: bool) -> bool:
    """Whether a prefix can end with this column, and has data behind it."""
    rests = [row.text[it.end : it.end + 81] for row, it in zip(rows, last.fields, strict=True)]
    if not any(map(str.strip, rests)):
        return False
    if any(rest[:1].strip() for rest in rests):
        return last.text.endswith(_CLOSING_MARKS) and last.kind != "tag"
    if last.kind in ("stamp", "mark"):
        return True
    shapes = {field.shape for field in last.fields if field.text}
    is_tag = last.kind == "tag" and not _SIZES.fullmatch(last.text)
    is_shared = is_whole and (len(rows) > 1 or is_tag or last.text.isdecimal())
    return len(shapes) == 1 and (is_shared or last.text[0] == "[")


def _past_tags(rows: list[LogRow], ends: list[int]) -> list[int]:
    """Tags that stand only before records, as `[fc1] grad_output` does, name a module or a step."""
    found = [_TAGS.match(row.text, end) for row, end in zip(rows, ends, strict=True)]
    general = {
        tags[0]
        for tags in filter(None, found)
        if not (_BEFORE_MEASURE.match(tags.string, tags.end()) or _LABEL.search(tags[0]))
    }
    pairs = zip(found, ends, strict=True)
    return [tags.end() if tags and tags[0] in general else end for tags, end in pairs]


def _text_starts(
    rows: list[LogRow], last: FieldColumn, ends: list[int], is_whole: bool
) -> list[int]:
    """One space goes with the prefix, so that indentation survives; all do if it is padded."""
    texts = [row.text for row in rows]
    # A level is padded to its own width, and any other field to a column of the line.
    origins = [it.end - len(it.text) if it.kind == "stamp" else 0 for it in last.fields]
    spans = [
        (end - origin, len(text) - len(text[end:].lstrip(" ")) - origin)
        for text, end, origin in zip(texts, ends, origins, strict=True)
        if text[end:].strip()
    ]
    margin = min((start for _, start in spans), default=0)
    may_be_padded = (last.kind != "mark" or last.text == ":") and (is_whole or len(set(ends)) > 1)
    if may_be_padded and all(end < margin for end, _ in spans):
        return [max(origin + margin, end) for origin, end in zip(origins, ends, strict=True)]
    spaced = all(not text[end : end + 1].strip() for text, end in zip(texts, ends, strict=True))
    return [end + spaced for end in ends]
