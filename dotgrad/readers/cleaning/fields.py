"""The pieces of which a prefix is made, and the words at which data begins."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Literal, NamedTuple

Kind = Literal["stamp", "tag", "word", "mark"]

_LEVEL = r"(?:TRACE|DEBUG|INFO|NOTICE|SUCCESS|WARNING|WARN|ERROR|CRITICAL|FATAL|DUMP|UPDATE)"
_TIME = r"\d\d?:\d\d:\d\d(?:[.,:]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
WORKER = re.compile(
    r"(?<![a-z])(rank|worker|replica|process|default|gpu|pid)[ _=:#-]{0,2}(\d{1,9})", re.IGNORECASE
)
_STAMP = (
    rf"(?:[\d/.-]{{5,10}}[T_-])?{_TIME}|{_LEVEL}\b|[VDIWEF]\d{{4}}(?= {_TIME})"
    rf"|(?i:{WORKER.pattern})\b"
)
_FIELD = re.compile(
    rf"(?P<space>\s{{0,80}})(?:(?P<stamp>{_STAMP})"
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

# Words that a module's name stands before, in a record of a gradient.
_MEASURED = (
    r"(?<![a-z])(?:grad(?:ient)?s?(?:[_ ]?(?:in|out)(?:put)?s?|_?norms?|_[\d.]+_norm)?"
    r"|(?:in|out)puts?|norm|shape|size|mean|std)(?![a-z_/])|grad_(?:[\d.]+_)?norm"
)
_STEP = r"(?:epoch|step|iter|iteration|batch)\W{0,3}\d{1,12}"
MEASURED = re.compile(rf"(?:\W{{0,80}}{_STEP}){{0,2}}\W{{0,80}}(?:{_MEASURED})", re.IGNORECASE)
DATA = re.compile(
    rf"(?i:{_MEASURED})|\.(?:weight|bias)|grad_fn|Backward|Forward|AccumulateGrad|[a-z]Error\b"
    r"|\([^\s()]{1,200}\): (?:\d+ x )?[\w.]+ ?\(|: \d+-\d+ "
    r'|\w(?: = |: "?(?:[a-z]{1,2}\d{1,3}\[|Sym\())'
)
# In a record these say which step or module it is of.
LABEL = re.compile(rf"(?<![\w<.])(?:{_STEP}|(?:module|layer|name|param\w*) ?[:=])", re.IGNORECASE)


class Field(NamedTuple):
    """A `stamp` is a time, a level or a worker, bare or in brackets. No data starts with one.

    Attributes:
        shape: The same for fields that differ only in digits, levels and the names of months.
    """

    kind: Kind
    text: str
    shape: str
    end: int


def field_at(row: str, position: int, limit: int) -> Field | None:
    """The field that starts at `position`, if it ends by `limit`.

    >>> field_at("[rank12]: step 1", 0, 16)
    Field(kind='stamp', text='[rank12]', shape='[rank0]', end=8)
    """
    found = _FIELD.match(row, position)
    if found is None or found.end() > limit:
        return None
    group = found.lastgroup or ""
    kind, shape = _described(group, found[group])
    return Field(kind, found[group], shape, found.end())


@lru_cache(maxsize=4096)
def _described(kind: Kind, text: str) -> tuple[Kind, str]:
    shape = _DIGITS.sub("0", _NAMED_VALUE.sub("L", text)).replace(" ", "")
    return "stamp" if kind == "tag" and _HOLDS_STAMP.search(text) else kind, shape
