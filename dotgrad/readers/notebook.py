"""A Jupyter notebook. Each saved output is read as a file with that text would be."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.model.graph import Graph
from dotgrad.readers.source import Source
from dotgrad.readers.stored_json import json_at

# An output may hold the same thing in several forms. The first of these is read.
_FORMS = ("text/vnd.graphviz", "image/svg+xml", "text/plain")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'")


def read(source: Source, graphs_in: Callable[[Source], list[Graph]]) -> list[Graph]:
    """The graphs of all outputs. One that cannot be read is an error only if no other has any."""
    notebook = json_at(source.text, source.text.index("{"))
    try:
        cells = enumerate(notebook["cells"], 1)
        outputs = [(f"cell {at}", text) for at, cell in cells for text in _texts(cell)]
    except (AttributeError, KeyError, TypeError):
        raise DotgradError("the notebook is damaged, or older than format 4") from None
    found, faults = [], []
    for cell, text in outputs:
        try:
            output = Source(text.encode("utf-8", "replace"), f"{source.name}, {cell}")
            found += [(cell, graph) for graph in graphs_in(output)]
        except DotgradError as error:
            faults.append(f"the output of {cell} cannot be read: {error}")
    if not found:
        lack = "no output holds a graph as text or SVG" if outputs else "no output is saved"
        advice = "run a cell with `print(model)` or `make_dot(y)`, and save it"
        raise DotgradError(faults[0] if faults else f"this is a notebook in which {lack}; {advice}")
    for fault in faults:
        log.warning(f"{source.name}: {fault}")
    for cell, graph in found if len(found) > 1 else ():
        graph.title = ": ".join(filter(None, [cell, graph.title]))
    return [graph for _, graph in found]


def _texts(cell: dict[str, Any]) -> Iterator[str]:
    """Jupyter cuts a stream into pieces at any point. A traceback goes with standard error."""
    pieces: dict[object, list[str]] = defaultdict(list)
    for number, output in enumerate(cell.get("outputs", ())):
        if "text" in output:
            pieces[output.get("name")] += output["text"]
        elif "traceback" in output:
            pieces["stderr"] += [f"{line}\n" for line in output["traceback"]]
        elif form := next((form for form in _FORMS if form in output.get("data", ())), None):
            pieces[number] = [_unquoted("".join(output["data"][form]))]
    return map("".join, pieces.values())


def _unquoted(text: str) -> str:
    """A cell that ends in `dot.source` shows the `repr` of that string."""
    with suppress(SyntaxError, ValueError):
        if _QUOTED.fullmatch(text):
            return str(ast.literal_eval(text))
    return text
