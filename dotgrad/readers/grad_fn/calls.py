"""A graph printed as nested calls: `MulBackward0(AccumulateGrad(), None)`."""

from __future__ import annotations

import re

from dotgrad.base.errors import DotgradError
from dotgrad.readers.grad_fn.printed import OP_NAME, Dump, Input, PrintedNode
from dotgrad.readers.grad_fn.trees import NOT_SHARED
from dotgrad.readers.lines import Line
from dotgrad.readers.source import Source

OPENING = re.compile(rf"""(?:^|(?<=['"])|(?<=[:=] )){OP_NAME}\((?=(?:None, ?)*{OP_NAME}\(|$)""")
_TOKEN = re.compile(r"[\s,]*(?:(?P<none>None\b(?!\()|NoneType\(\))|(?P<op>\w+)\(|\)|(?P<end>$))")


def dumps_of(source: Source) -> list[Dump]:
    dumps: list[Dump] = []
    unclosed: list[PrintedNode] = []
    for line in source.lines:
        opening = None if unclosed else OPENING.search(line.text)
        if opening:
            unclosed.append(PrintedNode(opening[0][:-1], line.position))
            dumps.append(Dump([unclosed[0]], [NOT_SHARED]))
        if unclosed:
            source.understood.add(line.position)
            _read_calls(line, opening.end() if opening else 0, unclosed)
    if unclosed:
        raise DotgradError(f"the text ends inside {unclosed[-1].op}(…)", line=line.number)
    return dumps


def _read_calls(line: Line, position: int, unclosed: list[PrintedNode]) -> None:
    while unclosed:
        token = _TOKEN.match(line.text, position)
        if token is None:
            found = line.text[position : position + 20]
            raise DotgradError(f"expected a call or `)`, found {found!r}", line=line.number)
        position = token.end()
        if token.lastgroup == "end":
            return
        if token.lastgroup is None:
            unclosed.pop()
            continue
        node = PrintedNode(token["op"], line.position) if token["op"] else None
        unclosed[-1].inputs.append(Input(node))
        if node:
            unclosed.append(node)
