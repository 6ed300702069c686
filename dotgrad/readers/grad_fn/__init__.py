"""What people print when they walk `grad_fn` and `next_functions` themselves.

There are three forms: `trees`, `tuples`, and nested calls such as `SinBackward0(AccumulateGrad())`.
The addresses in such text are those of Python wrappers, which are freed during the walk, so one
address often names several ops. Merging on them would invent sharing and even cycles.
"""

from __future__ import annotations

import re

from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.readers.grad_fn import trees, tuples
from dotgrad.readers.grad_fn.printed import NOT_SHARED, OP_NAME, Dump, PrintedNode
from dotgrad.readers.source import Source

_CALL = re.compile(rf"""(?m)(?:^|(?<=['"])|(?<=[:=] ))({OP_NAME})\((?=(?:None, ?)*{OP_NAME}\(|$)""")
_TOKEN = re.compile(r"[\s,]*(?:(?P<none>None\b(?!\()|NoneType\(\))|(?P<op>\w+)\(|(?P<close>\))|)")


def recognises(source: Source) -> bool:
    if tuples.OPENING.search(source.joined) or _CALL.search(source.joined):
        return True
    rows = trees.rows_in(source.lines)
    if any(row.is_distinctive for row in rows):
        return True
    # Bare names are a tree only if indented; the text of a picture is flat and has shapes.
    is_nested = len(rows) > 1 and rows[1].column > rows[0].column
    return is_nested and not any(line.text.startswith("(") for line in source.lines)


def read(source: Source) -> list[Graph]:
    if tuples.OPENING.search(source.joined):
        dumps = tuples.dumps_of(source)
    else:
        dumps = _nested_calls(source) or trees.dumps_of(source)
    return [dump.graph(source) for dump in dumps]


def _nested_calls(source: Source) -> list[Dump]:
    text, dumps, end = source.joined, [], 0
    while call := _CALL.search(text, end):
        unclosed = [PrintedNode(call[1], source.line_at(call.start()).position)]
        dumps.append(Dump([unclosed[0]], [NOT_SHARED]))
        for token in _TOKEN.finditer(text, call.end()):
            end = token.end()
            line = source.line_at(end - 1)
            if token["op"] or token["none"]:
                node = PrintedNode(token["op"], line.position) if token["op"] else None
                unclosed[-1].inputs.append(node)
                unclosed += [node] if node else []
            elif token["close"]:
                unclosed.pop()
            elif rest := text[end : end + 20].partition("\n")[0]:
                cause = f"expected a call or `)`, found {rest!r}"
                raise DotgradError(cause, line=source.line_at(end).number)
            else:
                raise DotgradError(f"the text ends inside {unclosed[-1].op}(…)", line=line.number)
            if not unclosed:
                break
        source.understood.update(source.positions(call.start(), end))
    return dumps
