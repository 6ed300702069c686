"""The lines of printed text, without the prompts, comment marks and HTML of a paste.

>>> for line in pasted_lines(">>> Net(<br>\\n\\n#   (0): ReLU()<br>"):
...     print(line)
PastedLine(number=1, indent=0, text='Net(')
PastedLine(number=3, indent=2, text='(0): ReLU()')
"""

from __future__ import annotations

import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

from dotgrad.base.progress import log
from dotgrad.base.wording import counted
from dotgrad.readers.source import Source


class PastedLine(NamedTuple):
    """A line that is not blank. `indent` counts from the end of what was taken off its start."""

    number: int
    indent: int
    text: str


_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\u00ad", "")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | {"\u2212": "-", "\u2026": "..."}
)
_ENTITIES = {"lt": "<", "gt": ">", "quot": '"', "#39": "'", "nbsp": " ", "#160": " ", "amp": "&"}
_ENTITY = re.compile(f"&({'|'.join(_ENTITIES)});")
_STYLING = re.compile(r"[\f\x1a]|</?(?:pre|code|p)(?: [^<>\n]{0,200})?>")
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_FENCE = re.compile(r"(?:```+|~~~+)[\w+-]*")
_PROMPT = r">>>|\.\.\.(?= )|(?:In ?|Out)\[[\d *]{0,9}\]:|\(Pdb\)|i?pdb>"
# Each mark takes one space with it, so that the indentation behind it survives.
_MARKS = re.compile(rf"(?:[ \t]*(?:{_PROMPT}|#+|//|>) ?){{1,8}}")
_ERROR = re.compile(r"(?:\w{1,40}\.){0,8}\w{0,80}(?:Error|Exception): \S.*")
_FOLDERS = re.compile(r"""(?<![^\s"'(\[=])(?:[A-Za-z]:|~)?[/\\](?:[^\s/\\"']{1,255}[/\\]){1,50}""")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

_cache: WeakKeyDictionary[Source, list[PastedLine]] = WeakKeyDictionary()


def lines_of(source: Source) -> list[PastedLine]:
    """The cleaned lines of `source`, made once however many readers look at them."""
    if source not in _cache:
        _cache[source] = pasted_lines(source.text)
    return _cache[source]


def note_skipped(source: Source, used: int) -> None:
    """Tell the user how many lines were not data, given how many of `lines_of` were."""
    skipped = len(lines_of(source)) - used
    if skipped > 0:
        log.info(f"{source.name}: skipped {counted(skipped, 'line')} of other text")


def closing_error(lines: list[PastedLine]) -> str | None:
    """The last exception in the lines that follow the data of a log."""
    errors = (line.text for line in reversed(lines) if _ERROR.fullmatch(line.text))
    return next(map(portable, errors), None)


def portable(text: str) -> str:
    """Printed text without what differs from run to run.

    >>> portable('<function f at 0x7f3a> in "/home/me/net.py"')
    '<function f> in "net.py"'
    """
    return _FOLDERS.sub("", _ADDRESS.sub("", text))


def pasted_lines(text: str) -> list[PastedLine]:
    if not text.isascii():
        text = text.translate(_LOOKALIKES)
    lines = []
    for number, row in enumerate(_STYLING.sub("", text).split("\n"), 1):
        for piece in _BREAK.split(row) if "<" in row else (row,):
            line = _unwrapped(number, piece)
            if line.text:
                lines.append(line)
    return lines


def _unwrapped(number: int, row: str) -> PastedLine:
    if "&" in row:
        row = _ENTITY.sub(lambda entity: _ENTITIES[entity[1]], row)
    if marks := _MARKS.match(row):
        row = row[marks.end() :]
    text = row.lstrip()
    indent = len(row[: len(row) - len(text)].expandtabs())
    text = text.rstrip()
    return PastedLine(number, indent, "" if _FENCE.fullmatch(text) else text.strip("`").strip())
