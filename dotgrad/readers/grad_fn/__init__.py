"""What people print when they walk `grad_fn` and `next_functions` themselves.

The addresses in such text are those of Python wrappers, which are freed during the walk, so one
address often names several ops. Merging on them would invent sharing and even cycles.
"""

from __future__ import annotations

from dotgrad.model.graph import Graph
from dotgrad.readers.grad_fn import calls, trees, tuples
from dotgrad.readers.grad_fn.printed import graph_of
from dotgrad.readers.source import Source


def recognises(source: Source) -> bool:
    lines = source.lines
    if any(tuples.OPENING.search(line.text) or calls.OPENING.search(line.text) for line in lines):
        return True
    rows = trees.rows_in(lines)
    if any(row.is_distinctive for row in rows):
        return True
    # Bare names are a tree only if indented; the text of a picture is flat and has shapes.
    nested = len(rows) > 1 and rows[1].column > rows[0].column
    return nested and not any(line.text.startswith("(") for line in lines)


def read(source: Source) -> list[Graph]:
    if any(tuples.OPENING.search(line.text) for line in source.lines):
        dumps = tuples.dumps_of(source)
    elif any(calls.OPENING.search(line.text) for line in source.lines):
        dumps = calls.dumps_of(source)
    else:
        dumps = trees.dumps_of(source)
    return [graph_of(dump, source) for dump in dumps]
