"""Cuts a log into the statements of TorchScript IR. Indentation is never relied on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.readers.brackets import depth_change, without_strings
from dotgrad.readers.lines import Line

Kind = Literal["graph", "node", "block", "yield", "return", "stage", "brace"]

HEADER = re.compile(r"(?<![^\s:])graph\((?=%[^\s,()]{1,500}(?: :|[,)]|$)|\) ?[:{]|$)")
# Enough to start a graph where the header was not copied.
TYPED_NODE = re.compile(r"%[^\s,()]+ : [^#]{1,2000}? = \w+::\w+[\[(]")

_STARTS = re.compile(
    r"(?P<node>%[^\s,()]+(?: :| =|,)|= [^\s\[(]+[\[(])"
    r"|(?P<block>block\d+\()|(?P<yield>-> ?\()|(?P<return>return ?\((?:%|\)|$))"
    r"|(?P<stage>-+ stage \d+ -+$)|(?P<brace>\}$)"
)
_ASSIGNS = re.compile(r"(?<!\S)=(?!\S)")
_CAPTION = re.compile(r"(?:with )?(\w[\w :.,()'+-]{0,100}?) ?[:=]")


class Statement(NamedTuple):
    """`positions` are those of its lines. The `remark` is a graph's title or a node's comment."""

    kind: Kind
    text: str
    remark: str
    line: int
    positions: range


def statements(lines: list[Line]) -> Iterator[Statement]:
    """Every statement of every graph. One that the end of the file cuts short is dropped."""
    inside = False
    start = previous_stop = 0
    while start < len(lines):
        text = lines[start].text
        opening = _STARTS.match(text)
        if opening and (inside or TYPED_NODE.match(text)):
            statement = _joined(opening.lastgroup, lines, start, 0)  # type: ignore[arg-type]
        elif header := HEADER.search(text):
            statement = _joined("graph", lines, start, header.start())
            above = lines[start - 1].text if start > previous_stop else ""
            caption = _CAPTION.fullmatch(text[: header.start()].strip() or above)
            statement = statement and statement._replace(remark=caption[1] if caption else "")
        elif text == "}" and start == previous_stop > 0:
            statement = _joined("brace", lines, start, 0)
        else:
            start += 1
            continue
        if statement is None:
            return
        yield statement
        if statement.kind != "brace":
            inside = statement.kind != "return"
        start = previous_stop = statement.positions.stop


def _joined(kind: Kind, lines: list[Line], start: int, column: int) -> Statement | None:
    """Take lines until the brackets close and, for a node, until its call has been seen."""
    pieces: list[str] = []
    depth = 0
    assigned = called = False
    for index in range(start, len(lines)):
        text = lines[index].text[0 if pieces else column :]
        code = without_strings(text).partition(" #")[0].rstrip()
        if pieces and _interrupts(text, assigned or kind != "node"):
            raise DotgradError(
                f"this statement is still open where line {lines[index].number} starts another; "
                "part of it is missing",
                line=lines[start].number,
            )
        pieces.append(text[: len(code)])
        depth += depth_change(code)
        assignment = None if assigned else _ASSIGNS.search(code)
        assigned = assigned or assignment is not None
        called = assigned and (called or "(" in code[assignment.end() if assignment else 0 :])
        if depth <= 0 and (called or kind != "node"):
            whole = " ".join(pieces)
            limits.LABEL_LENGTH.enforce(len(whole) if kind == "node" else 0, lines[start].number)
            comment = text[len(code) :].strip(" #")
            return Statement(kind, whole, comment, lines[start].number, range(start, index + 1))
    return None


def _interrupts(text: str, past_outputs: bool) -> bool:
    opening = _STARTS.match(text)
    if opening is None:
        return text.startswith("graph(")
    if opening.lastgroup == "node":
        return past_outputs and _ASSIGNS.search(text) is not None
    return opening.lastgroup in ("block", "yield", "return")
