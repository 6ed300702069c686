"""DOT: finds the graphs in a file or a paste, parses them, and has them interpreted."""

from __future__ import annotations

import re

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import counted
from dotgrad.model.graph import Graph
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects import interpret
from dotgrad.readers.dot.parser import parse_graph
from dotgrad.readers.dot.scanner import Scanner
from dotgrad.readers.source import Source

_NAME = r'(?:[\w.]{1,200}|"[^"\n]{0,200}")'
_REST_OF_HEADER = rf"\b\s{{0,200}}(?:{_NAME}\s{{0,200}})?\{{"
# In the middle of a line, "graph {" is as likely to be prose or CSS.
_HEADER = re.compile(
    r"(?:^[ \t]*(?P<bare>(?:strict\s)?graph)|\b(?P<directed>(?:strict\s)?digraph))"
    + _REST_OF_HEADER,
    re.IGNORECASE | re.MULTILINE,
)
_OPENING = re.compile(r"(?:strict\s+)?(?:digraph\b|graph\b(?=\s*(?:\S+\s*)?(?:\{|//|/\*)))", re.I)
_STATEMENT = re.compile(r"(?:->|--)[ \t]*[\w\"]|\[label=")
_CLOSING_LINE = re.compile(r"^[ \t]*\}[ \t]*$", re.MULTILINE)


def recognises(source: Source) -> bool:
    return _next_graph(source.text, 0) is not None


def read(source: Source) -> list[Graph]:
    return [interpret(diagram) for diagram in parse(source.text)]


def parse(text: str) -> list[Diagram]:
    """Every graph in `text`. What stands around them is skipped and counted."""
    start = _next_graph(text, 0)
    if start is None:
        raise DotgradError("no DOT graph was found; one begins with `digraph {`")
    diagrams: list[Diagram] = []
    scanner = Scanner(text)
    skipped = 0
    while True:
        skipped += _lines_between(scanner, len(text) if start is None else start, bool(diagrams))
        if start is None:
            break
        scanner.position = start
        diagrams.append(parse_graph(scanner))
        start = _next_graph(text, scanner.position)
    if skipped:
        log.info(f"skipped {counted(skipped, 'line')} of text around the graph")
    return diagrams


def _next_graph(text: str, position: int) -> int | None:
    scanner = Scanner(text, position)
    scanner.skip_blanks()
    if _OPENING.match(text, scanner.position):
        return scanner.position
    # The leading comments are searched last, for a graph that was pasted as a comment.
    match = _HEADER.search(text, scanner.position)
    if match is None and position == 0:
        match = _HEADER.search(text, 0, scanner.position + 1)
    return None if match is None else match.start(match.lastgroup or 0)


def _lines_between(scanner: Scanner, end: int, after_graph: bool) -> int:
    scanner.skip_blanks()
    between = scanner.text[scanner.position : end]
    if after_graph and _STATEMENT.search(between) and _CLOSING_LINE.search(between):
        raise scanner.error("statements follow the graph's closing `}`; remove the stray brace")
    return sum(bool(line.strip(" \t;")) for line in between.split("\n"))
