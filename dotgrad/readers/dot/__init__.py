"""DOT: finds the graphs in a file or a paste, parses them, and has them interpreted."""

from __future__ import annotations

import re

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import counted
from dotgrad.model.graph import Graph
from dotgrad.readers.diagram import Diagram
from dotgrad.readers.dialects import interpret
from dotgrad.readers.dot.parser import Parser
from dotgrad.readers.dot.scanner import Scanner
from dotgrad.readers.source import Source

_NAME = r'(?:[\w.]{1,200}|"[^"\n]{0,200}")'
# In the middle of a line, "graph {" is as likely to be prose or CSS.
_HEADER = (
    r"(?im)(?:^[ \t]*(?P<bare>(?:strict\s)?graph)|\b(?P<directed>(?:strict\s)?digraph))"
    rf"\b\s{{0,200}}(?:{_NAME}\s{{0,200}})?\{{"
)
_OPENING = re.compile(r"(?:strict\s+)?(?:digraph\b|graph\b(?=\s*(?:\S+\s*)?(?:\{|//|/\*)))", re.I)
# A statement, and a closing brace on a line of its own.
_REST_OF_A_GRAPH = (r"(?:->|--)[ \t]*[\w\"]|\[label=", r"(?m)^[ \t]*\}[ \t]*$")


def recognises(source: Source) -> bool:
    return _next_graph(source.text, 0) is not None


def read(source: Source) -> list[Graph]:
    return [interpret(diagram) for diagram in parse(source.text)]


def parse(text: str) -> list[Diagram]:
    """Every graph in `text`. What stands around them is skipped and counted."""
    diagrams: list[Diagram] = []
    scanner = Scanner(text)
    skipped = 0
    while True:
        start = _next_graph(text, scanner.position)
        scanner.skip_blanks()
        between = text[scanner.position : start]
        if diagrams and between and all(re.search(sign, between) for sign in _REST_OF_A_GRAPH):
            raise scanner.error("statements follow the graph's closing `}`; remove the stray brace")
        skipped += sum(bool(line.strip(" \t;")) for line in between.split("\n"))
        if start is None:
            break
        scanner.position = start
        diagrams.append(Parser(scanner).graph())
    if not diagrams:
        raise DotgradError("no DOT graph was found; one begins with `digraph {`")
    if skipped:
        log.info(f"skipped {counted(skipped, 'line')} of text around the graph")
    return diagrams


def _next_graph(text: str, position: int) -> int | None:
    scanner = Scanner(text, position)
    scanner.skip_blanks()
    if _OPENING.match(text, scanner.position):
        return scanner.position
    if position and scanner.position == len(text):
        return None
    # The leading comments are searched last, for a graph that was pasted as a comment.
    header = re.compile(_HEADER)
    match = header.search(text, scanner.position)
    if match is None and position == 0:
        match = header.search(text, 0, scanner.position + 1)
    return None if match is None else match.start(match.lastgroup or 0)
