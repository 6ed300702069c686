"""The table of input formats.

A reader is a module with two functions:

    recognises(source: Source) -> bool      a quick look at the content
    read(source: Source) -> list[Graph]     at least one graph, or a DotgradError
"""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple, Protocol, cast

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.progress import working_on
from dotgrad.readers.source import Source


class Reader(Protocol):
    def recognises(self, source: Source) -> bool: ...
    def read(self, source: Source) -> list[Graph]: ...


class Format(NamedTuple):
    """`marker` is text that every such file holds. Without it, the reader is not imported."""

    name: str
    module: str
    description: str
    marker: str = ""

    def reader(self) -> Reader:
        return cast(Reader, import_module(f"{__name__}.{self.module}"))


# The first that recognises a file reads it, so the most distinctive formats come first.
FORMATS = (
    Format("json", "stored_json", "dotgrad's JSON"),
    Format("pdf", "pdf", "a PDF that torchviz drew", marker="%PDF"),
    Format("svg", "svg", "an SVG that Graphviz drew", marker="svg"),
    Format("dot", "dot", "DOT from torchviz, dotgrad or any other tool"),
    Format("torchscript", "torchscript", "TorchScript IR"),
    Format("hook-log", "hook_log", "what backward hooks printed"),
    Format("grad-fn", "grad_fn", "printed grad_fn and next_functions"),
    Format("modules", "modules", "print(model), or a list of layers"),
    Format("listing", "listing", "the text copied out of a torchviz picture"),
)


def read_graphs(source: Source, format_name: str | None = None) -> list[Graph]:
    """Every graph in `source`."""
    working_on(f"reading {source.name}")
    chosen = _detect(source) if format_name is None else _named(format_name)
    graphs = chosen.reader().read(source)
    for graph in graphs:
        graph.reader = graph.reader or chosen.name
    return graphs


def _named(name: str) -> Format:
    for candidate in FORMATS:
        if candidate.name == name:
            return candidate
    names = ", ".join(candidate.name for candidate in FORMATS)
    raise DotgradError(f"there is no input format {name!r}; choose from {names}")


def _detect(source: Source) -> Format:
    for candidate in FORMATS:
        if candidate.marker in source.text and candidate.reader().recognises(source):
            return candidate
    cause = "no graph was recognised" if source.text.strip() else "the input is empty"
    known = "".join(f"\n  {candidate.name:12} {candidate.description}" for candidate in FORMATS)
    raise DotgradError(f"{cause}. dotgrad reads:{known}")
