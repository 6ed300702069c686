"""What people print when they walk `grad_fn` and `next_functions` themselves.

The addresses in such text are those of Python wrappers, which are freed during the walk, so one
address often names several ops. Merging on them would invent sharing and even cycles.
"""

from __future__ import annotations

from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.readers.cleaning import pasted
from dotgrad.readers.grad_fn import calls, trees, tuples
from dotgrad.readers.grad_fn.printed import LEAF, graph_of
from dotgrad.readers.source import Source


def recognises(source: Source) -> bool:
    if not any(word in source.text for word in ("Backward", LEAF, "torch.autograd")):
        return False
    lines = pasted.lines_of(source)
    if any(tuples.OPENING.search(line.text) or calls.OPENING.search(line.text) for line in lines):
        return True
    rows = trees.rows_in(lines)
    if any(row.is_distinctive for row in rows):
        return True
    # Bare names are a tree only if indented; the text of a picture is flat and has shapes.
    nested = len(rows) > 1 and rows[1].column > rows[0].column
    return nested and not any(line.text.startswith("(") for line in lines)


def read(source: Source) -> list[Graph]:
    lines = pasted.lines_of(source)
    if any(tuples.OPENING.search(line.text) for line in lines):
        dumps, used = tuples.dumps_of(lines)
    elif any(calls.OPENING.search(line.text) for line in lines):
        dumps, used = calls.dumps_of(lines)
    else:
        rows = trees.rows_in(lines)
        dumps, used = trees.dumps_of(rows), len({row.line for row in rows})
    if not dumps:
        raise DotgradError("no printed grad_fn is here, such as <AddBackward0 object at 0x…>")
    if any(map(trees.is_elided, lines)):
        for dump in dumps:
            dump.caveats.append(
                "the text has `...` in place of some lines, so nodes may be missing"
            )
    pasted.note_skipped(source, used)
    return [graph_of(dump) for dump in dumps]
