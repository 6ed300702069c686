"""The table of torchinfo's `summary`, as a chain of its innermost rows.

Layer (type (var_name):depth-idx)    Output Shape    Param #
├─Sequential (body): 1-1             [1, 8]          --
│    └─Linear (0): 2-1               [1, 8]          40
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.model.names import CONTAINERS
from dotgrad.model.node import Node, Shape
from dotgrad.readers.chains import Chain
from dotgrad.readers.cleaning import pasted
from dotgrad.readers.source import Source

_HEADER = re.compile(r"Layer \(type(?: \(var_name\))?(?::depth-idx)?\)")
_COLUMN = re.compile(
    r"Input Shape|Output Shape|Param #|Param %|Kernel Shape|Groups|Mult-Adds|Trainable"
)
_NAME = re.compile(
    r"(?P<branch>\W{0,999}?)(?P<class>[^\W\d][\w.]*)(?: \((?P<name>[^()]{1,200})\))?"
    r"(?:: (?P<depth>\d{1,4})(?:-\d{1,9})?)?(?=\s|$)"
)
_CELL = re.compile(r"\[(?:[^\[\]]|\[[^\[\]]{0,200}\]){0,999}\]|\S+")
_COUNT = re.compile(r"(\()?(-?\d{1,3}(?:,?\d{3}){0,5})\)?")
_TOTAL = re.compile(r"Total params: (\d{1,3}(?:,?\d{3}){0,5})$")
_BRANCH_MARK = re.compile(r"[│|├└+]")
_CHAIN = (
    "the layers are chained in the table's order, which is a guess: it shows no skip connections "
    "or functional calls, and of a layer's parameters only their number"
)


@dataclass
class _Row:
    """`count` is the number of its parameters, or 0 for a module that has run before."""

    depth: int
    class_name: str
    name: str | None
    shape: Shape | None
    count: int
    is_frozen: bool


def recognises(source: Source) -> bool:
    """torchsummary's table has the plain heading too, but no branches."""
    lines = pasted.lines_of(source)
    heading = next(filter(None, (_HEADER.match(line.text) for line in lines)), None)
    return heading is not None and (
        heading[0] != "Layer (type)" or "─" in source.text or "+ " in source.text
    )


def read(source: Source) -> list[Graph]:
    tables: list[tuple[list[_Row], list[int]]] = []
    columns: list[str] = []
    is_open, used = False, 0
    for line in pasted.lines_of(source):
        if _HEADER.match(line.text):
            tables.append(([], []))
            columns, is_open = _COLUMN.findall(line.text), True
        elif tables and (total := _TOTAL.match(line.text)):
            tables[-1][1].append(int(total[1].replace(",", "")))
            is_open = False
        elif not is_open:
            continue
        elif not line.text.strip("=-_"):
            is_open = not tables[-1][0]
        elif row := _row(line, columns):
            tables[-1][0].append(row)
        else:
            continue
        used += 1
    graphs = [_graph(rows, totals) for rows, totals in tables if rows]
    if not graphs:
        raise DotgradError("no table of torchinfo is here, under `Layer (type:depth-idx)`")
    pasted.note_skipped(source, used)
    return graphs


def _row(line: pasted.PastedLine, columns: list[str]) -> _Row | None:
    found = _NAME.match(line.text)
    if found is None:
        return None
    rest = line.text[found.end() :]
    if "─" in rest or "|-" in rest:  # `verbose=2` lists each parameter below its layer.
        return None
    cells = _CELL.findall(rest)
    if len(cells) != len(columns):
        if not found["depth"]:
            return None
        raise DotgradError(
            f"this row has {len(cells)} values for {len(columns)} columns; is it cut short?",
            line=line.number,
        )
    by_column = dict(zip(columns, cells, strict=True))
    parameters, output = by_column.get("Param #", "--"), by_column.get("Output Shape", "--")
    count = _COUNT.fullmatch(parameters)
    if count is None and parameters not in ("--", "(recursive)"):
        raise DotgradError(
            f"cannot read {parameters[:40]!r} as a count of parameters", line=line.number
        )
    depth = int(found["depth"] or len(_BRANCH_MARK.findall(found["branch"])))
    limits.NESTING.enforce(depth, line.number)
    sizes = re.findall(r"-?\d{1,18}", output.partition("]")[0])
    return _Row(
        depth,
        found["class"],
        found["name"],
        tuple(None if size[0] == "-" else int(size) for size in sizes) if sizes else None,
        max(0, int(count[2].replace(",", ""))) if count else 0,
        bool(count and count[1]),
    )


def _graph(rows: list[_Row], totals: list[int]) -> Graph:
    chain = Chain()
    graph = chain.graph
    above: list[tuple[int, str]] = []
    siblings: Counter[tuple[str, str]] = Counter()
    calls: Counter[str] = Counter()
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        while above and above[-1][0] >= row.depth:
            above.pop()
        parent = above[-1][1] if above else ""
        siblings[parent, row.class_name] += 1
        name = row.name or f"{row.class_name}_{siblings[parent, row.class_name]}"
        path = f"{parent}.{name}".lstrip(".") if row.depth else ""
        above.append((row.depth, path))
        graph.classes[path] = row.class_name
        parameters = [_parameters(row, path)] if row.count else []
        is_innermost = following is None or following.depth <= row.depth
        if is_innermost and (row.class_name not in CONTAINERS or row.shape or row.count):
            op = Node("op", row.class_name, shape=row.shape, module=path, call=calls[path] or None)
            chain.append(op, *parameters)
            calls[path] += 1
        elif parameters:
            chain.add(parameters[0])
    graph.title = graph.classes.get("")
    graph.facts.printed_settings = True
    graph.caveats = [_CHAIN]
    built = chain.build()
    if not totals:
        built.caveats.append("the table stops before its totals, so layers may be missing")
    elif (count := built.parameter_count()) != totals[0] and count:
        built.caveats.append(f"the rows hold {count:,} parameters, but the total is {totals[0]:,}")
    return built


def _parameters(row: _Row, path: str) -> Node:
    name = f"{path}.parameters".lstrip(".")
    status = "frozen" if row.is_frozen else None
    return Node("leaf", name=name, shape=(row.count,), role="parameter", status=status)  # type: ignore[arg-type]
