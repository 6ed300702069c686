"""The lines of printed text, without the prompts, comment marks and HTML of a paste.

>>> lines = lines_in(">>> Net(\\n\\n#   (0): ReLU()<br>")
>>> [(line.number, line.indent, line.text) for line in lines]
[(1, 0, 'Net('), (3, 2, '(0): ReLU()')]
"""

from __future__ import annotations

import re
from typing import NamedTuple

_LOOKALIKES = str.maketrans(
    dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\u00ad", "")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | {"\u2212": "-", "\u2026": "..."}
    | {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}  # Full-width forms.
)
_ENTITIES = {"lt": "<", "gt": ">", "quot": '"', "#39": "'", "nbsp": " ", "#160": " ", "amp": "&"}
_ENTITY = re.compile(f"&({'|'.join(_ENTITIES)});")
_STYLING = re.compile(r"[\f\x1a]|</?(?:pre|code|p)(?: [^<>\n]{0,200})?>")
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_FENCE = re.compile(r"(?:```+|~~~+)[\w+-]*")
_PROMPT = r">>>|\.\.\.(?= )(?![^=]{0,80}\.\.\.\s*$)|(?:In ?|Out)\[[\d *]{0,9}\]:|\(Pdb\)|i?pdb>"
# Each mark takes one space with it, so that the indentation behind it survives.
_MARKS = re.compile(rf"(?:[ \t]*(?:{_PROMPT}|#+|//|>) ?){{1,8}}")
_ERROR = re.compile(r"(?:\w{1,40}\.){0,8}\w{0,80}(?:Error|Exception): \S.*")
_FOLDERS = re.compile(r"""(?<![^\s"'(\[=])(?:[A-Za-z]:|~)?[/\\](?:[^\s/\\"']{1,255}[/\\]){1,50}""")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

# How editors, notebooks, CI services and people mark what they leave out of a long output.
_CUT = re.compile(
    r"[\W_]*(?:\.\.\.|\. \. \.|\u22ee)(?:[^=]{0,80}\.\.\.)?[\W_]*$|\W+(?:cut|snip+(?:ed)?)\W+$"
    r"|\W*etc\W*$|\W*(?:and )?\d+ more\b|[(\[<][^=]{0,80}\blines\b[^=]{0,80}[)\]>]$"
    r"|.{0,80}\b(?:truncated|omitted|elided|trimmed|abridged"
    r"|(?:more|skipped|hidden|skipping)[ \d]+lines"
    r"|(?:lines?|rows|layers|output) (?:\w+ )?(?:skipped|hidden|removed|cut|deleted|dropped))\b",
    re.IGNORECASE,
)


class TextLine(NamedTuple):
    """A line that is not blank.

    Attributes:
        position: Its index among those lines.
        number: Its number in the text.
        indent: Counted from the end of what was taken off its start.
        is_comment: What was taken off held a `#`.
    """

    position: int
    number: int
    indent: int
    text: str
    is_comment: bool

    @property
    def is_rule(self) -> bool:
        return not self.text.strip("-=_*~+|:# \u2500\u2502\u2550\u2501")

    @property
    def error(self) -> str | None:
        """The text, if it is the last line of a traceback."""
        return portable(self.text) if _ERROR.fullmatch(self.text) else None

    @property
    def marks_a_cut(self) -> bool:
        return _CUT.match(self.text) is not None


def portable(text: str) -> str:
    """Printed text without what differs from run to run.

    >>> portable('<function f at 0x7f3a> in "/home/me/net.py"')
    '<function f> in "net.py"'
    """
    return _FOLDERS.sub("", _ADDRESS.sub("", text))


def file_name(path: str) -> str:
    """The end of a path that was printed on any system."""
    return path.replace("\\", "/").rpartition("/")[2]


def lines_in(text: str) -> list[TextLine]:
    if not text.isascii():
        text = text.translate(_LOOKALIKES)
    lines: list[TextLine] = []
    for number, row in enumerate(_STYLING.sub("", text).split("\n"), 1):
        for piece in _BREAK.split(row) if "<" in row else (row,):
            line = _line(len(lines), number, piece)
            if line.text:
                lines.append(line)
    return lines


def _line(position: int, number: int, row: str) -> TextLine:
    if "&" in row:
        row = _ENTITY.sub(lambda entity: _ENTITIES[entity[1]], row)
    if marks := _MARKS.match(row):
        row = row[marks.end() :]
    text = row.strip()
    indent = len(row[: len(row) - len(row.lstrip())].expandtabs())
    text = "" if _FENCE.fullmatch(text) else text.strip("`").strip()
    return TextLine(position, number, indent, text, marks is not None and "#" in marks[0])
