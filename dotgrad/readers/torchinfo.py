"""The table of torchinfo or torchsummary, as a chain of its innermost rows.

Layer (type (var_name):depth-idx)    Output Shape    Param #
├─Sequential (body): 1-1             [1, 8]          --
│    └─Linear (0): 2-1               [1, 8]          40

torchsummary has no hierarchy. Its rows read `Linear-2`.
"""

from __future__ import annotations

import re
from collections import Counter
from itertools import pairwise, zip_longest
from typing import NamedTuple

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed, shape_text
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.names import CONTAINERS
from dotgrad.model.node import Node, Shape
from dotgrad.readers.brackets import shape_of
from dotgrad.readers.chains import Chain
from dotgrad.readers.lines import TextLine
from dotgrad.readers.source import Source, check_total

_HEADER = re.compile(r"Layer \(type(?: \(var_name\))?(?::depth-idx)?\)")
_COLUMN = re.compile(
    r"Input Shape|Output Shape|(?:Tr\. )?Param #|Param %|Kernel Shape|Groups|Mult-Adds|Trainable"
)
_AFTER_BRANCH = (
    r"(?P<class>[^\W\d][\w.]*)(?: \((?P<name>[^()]{1,200})\))?"
    r"(?:: (?P<depth>\d{1,4})(?:-\d{1,9})?|(?P<flat>-\d{1,9}))?(?=\s|$)"
)
_NAME = re.compile(rf"(?P<branch>\W{{0,999}}?){_AFTER_BRANCH}")
# Saved in the wrong encoding, a branch turns into letters, though not into those of ASCII.
_GARBLED_NAME = re.compile(rf"(?P<branch>[^A-Za-z_]{{0,999}}){_AFTER_BRANCH}")
_CELL = re.compile(r"\[(?:[^\[\]]|\[[^\[\]]{0,200}\]){0,999}\]|\S+")
_DIGITS = r"\d{1,3}(?:,?\d{3}){0,5}"
_COUNT = re.compile(rf"(\()?(-?{_DIGITS})\)?|--|\(recursive\)")
_TOTAL = re.compile(
    rf"Total params(?: \((?:Units\.)?([KMGT])\w*\))?: (?:tensor\()?({_DIGITS}(?:\.\d+)?)"
)
_SUM = re.compile(r"[\w /-]+ (?:params|size|mult-adds)\b.*: [\d,.]+$", re.IGNORECASE)
_PARAMETER_ROW = re.compile(r"\s(?:[^\s\w]|[^\x00-~]){2,6}\d[\d,]*$")
_KERAS_ROW = re.compile(r"\w\)[ │]+\[?\(None, ")
_CHAIN = (
    "the edges are a guess: the layers are joined in the order of the table. The table does not "
    "show skip connections, functional calls or the shapes of parameters"
)
_BLOCKS = "torchsummary lists a block after its layers, so these rows may not be layers: {}"


class _TableRow(NamedTuple):
    """`parameters` is None for a module that has none or has run before."""

    depth: int
    class_name: str
    name: str | None
    shape: Shape | None
    parameters: Node | None
    is_of_torchsummary: bool


def recognises(source: Source) -> bool:
    """Keras has the same heading, but writes its shapes in parentheses."""
    return bool(_HEADER.search(source.joined)) and not _KERAS_ROW.search(source.text)


def read(source: Source) -> list[Graph]:
    starts = [line.position for line in source.lines if _HEADER.search(line.text)]
    tables = (source.lines[start:stop] for start, stop in pairwise([*starts, None]))
    return [graph for lines in tables if (graph := _table(source, lines)).nodes]


def _table(source: Source, lines: list[TextLine]) -> Graph:
    """`lines` run from the heading to the next table, or to the end."""
    columns = _COLUMN.findall(lines[0].text)
    name = _NAME if any("├─" in line.text for line in lines) else _GARBLED_NAME
    rows: list[_TableRow] = []
    understood, unread = [lines[0].position], None
    for line in lines[1:]:
        row = None if line.is_rule else _row(line, name, columns)
        if unread and (row or line.is_rule):
            raise _broken(unread)
        if row and rows and not row.depth:  # Only the model's own row has no branch.
            raise _broken(line)
        if row or line.is_rule or _PARAMETER_ROW.search(line.text):  # As `verbose=2` adds them.
            understood.append(line.position)
        elif not line.marks_a_cut:
            unread = unread or line
        if (line.is_rule and rows) or _TOTAL.match(line.text):
            break
        rows += [row] if row else []
    graph = _graph(rows)
    source.account_for(graph, understood)
    source.understood.update(
        line.position for line in lines if line.is_rule or _SUM.match(line.text)
    )
    total = next(filter(None, (_TOTAL.match(line.text) for line in lines)), None)
    if total is None:
        graph.caveats.append("the table stops before its totals, so layers may be missing")
    elif "Param #" in columns:
        unit = 1000 ** " KMGT".index(total[1] or " ")
        stated = float(total[2].replace(",", "")) * unit
        # A total in such a unit is rounded to two decimals.
        check_total(graph, "the rows' parameters", graph.parameter_count(), stated, unit / 199)
    return graph


def _row(line: TextLine, name: re.Pattern[str], columns: list[str]) -> _TableRow | None:
    found = name.match(line.text)
    if found is None or _PARAMETER_ROW.search(line.text):
        return None
    cells = _CELL.findall(line.text, found.end())
    by_column = dict(zip(columns, cells, strict=False))
    count, output = _COUNT.fullmatch(by_column.get("Param #", "--")), by_column.get("Output Shape")
    if len(cells) != len(columns) or count is None or (output or "--")[0] not in "[-":
        if found["depth"] or found["flat"]:
            raise _broken(line)
        return None
    sizes = (output or "").partition("]")[0].lstrip("[") if output != "--" else ""
    number = int((count[2] or "0").replace(",", ""))
    leaf = Node("leaf", shape=(number,), role="parameter", status="frozen" if count[1] else None)
    return _TableRow(
        int(found["depth"] or bool(found["flat"]) or len(found["branch"])),
        found["class"],
        found["name"],
        shape_of(sizes) or None,
        leaf if number > 0 else None,
        bool(found["flat"]),
    )


def _broken(line: TextLine) -> DotgradError:
    return DotgradError(
        "this line does not fit the table's columns, as if it was cut short or a terminal had "
        "wrapped or garbled it; write the summary to a file",
        line=line.number,
    )


def _graph(rows: list[_TableRow]) -> Graph:
    chain = Chain(_CHAIN)
    graph = chain.graph
    above: list[tuple[int, str, Shape | None]] = []
    siblings: Counter[tuple[str, str]] = Counter()
    calls: Counter[str] = Counter()
    for row, following in zip_longest(rows, rows[1:]):
        while above and above[-1][0] >= row.depth:
            above.pop()
        parent = above[-1][1] if above else ""
        siblings[parent, row.class_name] += 1
        name = row.name or f"{row.class_name}_{siblings[parent, row.class_name]}"
        path = f"{parent}.{name}".lstrip(".") if row.depth else ""
        above.append((row.depth, path, row.shape))
        limits.NESTING.enforce(len(above))
        graph.classes[path] = row.class_name
        leaf_name = f"{path}.parameters".lstrip(".")
        parameters = [row.parameters._replace(name=leaf_name)] if row.parameters else []
        is_innermost = following is None or following.depth <= row.depth
        if is_innermost and (row.class_name not in CONTAINERS or row.shape or row.parameters):
            op = Node("op", row.class_name, shape=row.shape, module=path, call=calls[path] or None)
            chain.append(op, *parameters)
            calls[path] += 1
            for depth, block, shape in above:  # A block's own code may reshape its last result.
                if shape and shape != row.shape and (not following or following.depth <= depth):
                    graph.facts.results[block] = shape_text(shape)
        elif parameters:
            chain.add(parameters[0])
    graph.title = graph.classes.get("")
    graph.facts.printed_settings = True
    unknown = {row.class_name for row in rows if row.is_of_torchsummary and not row.parameters}
    if blocks := sorted(name for name in unknown if ops.category(name) == "other"):
        graph.caveats.append(_BLOCKS.format(listed(blocks)))
    return chain.build()
