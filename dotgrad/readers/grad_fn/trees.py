"""Printouts with one node to a line, root first: indented, drawn with box characters, or flat."""

from __future__ import annotations

import re
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, zip_longest
from typing import NamedTuple

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.model import ops
from dotgrad.readers.brackets import shape_of
from dotgrad.readers.grad_fn import printed
from dotgrad.readers.grad_fn.printed import IS_OP, LEAF, OP_NAME, REPR, Dump, PrintedNode
from dotgrad.readers.lines import TextLine
from dotgrad.readers.source import Source

_SHARED = "nodes that are printed with the same id are treated as one node"
_FLAT = "the printout is a flat list, so every edge is a guess from its order"

_BRANCH = re.compile(r"[\s\u2500-\u257f|+`\\*>\u2192\u21b3-]*")
_BARE = re.compile(
    rf"(?:\w+::){{0,4}}({OP_NAME}|[A-Z]\w*$)(?:(?::| @| id=| \(| \[) ?(\w{{3,18}})\b)?"
)
# Whole addresses are reused as soon as a wrapper is freed, so only short ids count.
_STABLE_ID = re.compile(r"[0-9a-fA-F]{1,8}")
_CAPTION = re.compile(rf"[^<>]{{1,80}}?[:=] ?(?=<?{OP_NAME})")
_LAST_BRANCH = re.compile(r"[\u2514`\\][\u2500-]")
_NOTHING = re.compile(r"None(?:Type)?|\(None, 0\)|<class 'NoneType'>")
_RESULT = re.compile(r", (\d{1,9})\)")
_NAME = re.compile(r"""# ?['"]?([\w.]+)['"]?$""")
_SIZE = re.compile(r"Size\(\[([\d, ]*)\]\)")


class TreeRow(NamedTuple):
    """A row `is_distinctive` if it could not be prose, or the text of a picture."""

    line: TextLine
    column: int
    node: PrintedNode | None
    is_distinctive: bool


def rows_in(lines: list[TextLine]) -> list[TreeRow]:
    rows = []
    for line, following in zip_longest(lines, lines[1:]):
        if row := _row(line) or (following and _captioned_root(line, following)):
            # Further reprs on the line come from `print(a, b)`, and are as flat as a list.
            others = [op for op, _ in REPR.findall(line.text)[1:] if IS_OP(op)]
            rows.append(row)
            rows += [row._replace(node=PrintedNode(op, line.position)) for op in others]
    return rows


def _captioned_root(line: TextLine, following: TextLine) -> TreeRow | None:
    """The row behind a caption, as `print("graph:", tree)` puts one before the first node."""
    caption = _CAPTION.match(line.text)
    below = caption and _row(following)
    if not caption or not below or below.column <= line.indent:
        return None
    return _row(line._replace(text=line.text[caption.end() :]))


def _row(line: TextLine) -> TreeRow | None:
    text = _BRANCH.sub("", line.text, count=1)
    branch = len(line.text) - len(text)
    column = line.indent + branch
    if _NOTHING.fullmatch(text):
        return TreeRow(line, column, None, is_distinctive=False)
    found = REPR.search(text)
    if found and not text.endswith("grad_fn=", 0, found.start()):
        if not (IS_OP(found[1]) or "<torch.autograd._f" in text or "<torch.nn._f" in text):
            return None
        node, is_distinctive = PrintedNode(found[1], line.position), True
    else:
        found = _BARE.match(text)
        if not found or not (branch > 1 or IS_OP(found[1])):
            return None
        if text[found.end() :].lstrip(":)] ")[:1].islower() and "Size(" not in text:
            return None
        drawn = line.text[:branch].strip() not in ("", "-", "*")
        node = PrintedNode(found[1], line.position)
        node.id = found[2] if _STABLE_ID.fullmatch(found[2] or "") else None
        is_distinctive = drawn and bool(IS_OP(found[1]))
    if size := _SIZE.search(text, found.end()):
        node.shape = shape_of(size[1])
    if node.op == LEAF and (name := _NAME.search(text, found.end())):
        node.name = name[1]
    if result := _RESULT.match(text, found.end()):
        node.result = int(result[1])
    return TreeRow(line, column, node, is_distinctive)


def dumps_of(source: Source) -> list[Dump]:
    rows = rows_in(source.lines)
    source.understood.update(row.line.position for row in rows)
    roots = _nested(rows)
    if not any(root.inputs for root in roots):
        return [Dump(_guessed(roots), [_FLAT] * (len(roots) > 1))] if roots else []
    _refuse_lost_indentation(rows, roots)
    dumps = [
        Dump([root], [_SHARED if _merge_by_id(root) else printed.NOT_SHARED])
        for root in roots
        if root.inputs
    ]
    if mentions := sorted({root.op for root in roots if not root.inputs}):
        dumps[0].caveats.append(printed.UNCONNECTED.format(listed(mentions)))
    return dumps


def _refuse_lost_indentation(rows: list[TreeRow], roots: list[PrintedNode]) -> None:
    """Raise an error for a single node right next to a tree, or a branch after the last one."""
    lone: dict[PrintedNode | None, str] = {root: root.op for root in roots if not root.inputs}
    tops = set(roots)
    for above, row in pairwise(rows):
        node = row.node
        if row.line.number != above.line.number + 1 or node is None:
            continue
        # A root may be printed by itself, and then with its tree.
        is_stray = node in lone or (node in tops and lone.get(above.node, node.op) != node.op)
        follows_last = row.column == above.column and _LAST_BRANCH.search(above.line.text)
        if is_stray or follows_last:
            raise DotgradError(
                f"{node.op} has no place in the tree: the indentation is lost, or the first line; "
                "paste the printout again as it was",
                line=row.line.number,
            )


def _nested(rows: list[TreeRow]) -> list[PrintedNode]:
    roots = []
    above: list[tuple[int, PrintedNode]] = []
    for _, column, node, _ in rows:
        while above and above[-1][0] >= column:
            above.pop()
        if above:
            above[-1][1].inputs.append(node)
        elif node:
            roots.append(node)
        if node and node.op != LEAF:
            above.append((column, node))
    return roots


def _guessed(nodes: list[PrintedNode]) -> list[PrintedNode]:
    """Take a flat list as a depth-first walk: a node feeds the latest op that has room for it."""
    roots = []
    with_free_inputs: list[PrintedNode] = []
    for node in nodes:
        if with_free_inputs:
            consumer = with_free_inputs[-1]
            consumer.inputs.append(node)
            node.is_guessed = True
            if len(consumer.inputs) >= (ops.most_inputs(consumer.op) or 1):
                with_free_inputs.pop()
        else:
            roots.append(node)
        if node.op != LEAF:
            with_free_inputs.append(node)
    return roots


def _merge_by_id(root: PrintedNode) -> bool:
    """Merge nodes by id, unless any id is seen to mean two things. Returns whether it did."""
    nodes = printed.walk([root])
    # Of a node's printouts, the earliest that shows its inputs stands for all.
    first = {it.id: it for it in sorted(nodes, key=lambda it: (bool(it.inputs), -it.position))}
    ids = {node: [each.id if each else None for each in node.inputs] for node in nodes}
    for node in nodes:
        known = first[node.id]
        is_same = known.op == node.op and node.name in (None, known.name)
        if node.id is None or not is_same or ids[node] not in ([], ids[known]):
            return False
    try:
        TopologicalSorter({key: ids[node] for key, node in first.items()}).prepare()
    except CycleError:
        return False
    for node in first.values():
        node.inputs = [first.get(key) for key in ids[node]]
    return True
