"""The table of input formats.

A reader is a module with two functions:

    recognises(source: Source) -> bool      a quick look at the content
    read(source: Source) -> list[Graph]     at least one graph, or a DotgradError
"""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple, Protocol, cast

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import working_on
from dotgrad.model.graph import Graph
from dotgrad.readers.cleaning import cleaned
from dotgrad.readers.source import Source


class Reader(Protocol):
    def recognises(self, source: Source) -> bool: ...
    def read(self, source: Source) -> list[Graph]: ...


class Format(NamedTuple):
    """
    Attributes:
        marker: Text that every such file holds. Without it, the reader is not imported.
        is_printed: It has no grammar that bounds its labels and tells an empty graph from a
            misreading, so `read_graphs` sees to both.
    """

    name: str
    module: str
    description: str
    marker: str = ""
    is_printed: bool = True

    def reader(self) -> Reader:
        return cast(Reader, import_module(f"{__name__}.{self.module}"))


# The first that recognises a file reads it, so the most distinctive formats come first.
FORMATS = (
    Format("json", "stored_json", "dotgrad's JSON", is_printed=False),
    Format("pdf", "pdf", "a PDF that torchviz drew", marker="%PDF"),
    Format("svg", "svg", "an SVG that Graphviz drew", marker="svg", is_printed=False),
    Format("dot", "dot", "DOT from torchviz, dotgrad or any other tool", is_printed=False),
    Format("fx", "fx", "torch.fx graphs, also from torch.export and torch.compile"),
    Format("torchscript", "torchscript", "TorchScript IR"),
    Format("hook-log", "hook_log", "what backward hooks printed"),
    Format("grad-fn", "grad_fn", "printed grad_fn and next_functions"),
    Format("anomaly", "anomaly", "a traceback of anomaly mode"),
    Format("grad-norms", "grad_norms", "gradient norms by parameter"),
    Format("torchinfo", "torchinfo", "the table of torchinfo's summary", marker="(type"),
    Format("modules", "modules", "print(model), or a list of layers"),
    Format("listing", "listing", "the text copied out of a torchviz picture"),
)


def read_graphs(source: Source, format_name: str | None = None) -> list[Graph]:
    """Every graph in `source`."""
    working_on(f"reading {source.name}")
    named = None if format_name is None else _named(format_name)
    parts = [source] if source.is_pdf else cleaned(source)
    found = [(part, _detect(part, named)) for part in parts]
    graphs = []
    # Some workers may have printed no graph.
    for part, chosen in [pair for pair in found if pair[1]] or [(parts[0], named)]:
        try:
            graphs += _read(part, chosen)
        except DotgradError as error:
            _locate(error, part)
            raise
    return graphs


def _read(source: Source, chosen: Format | None) -> list[Graph]:
    if chosen is None:
        cause = "no graph was recognised" if source.text.strip() else "the input is empty"
        known = "".join(f"\n  {each.name:12} {each.description}" for each in FORMATS)
        raise DotgradError(f"{cause}. dotgrad reads:{known}")
    graphs = chosen.reader().read(source)
    if chosen.is_printed:
        _vet(graphs, chosen)
    for graph in graphs:
        graph.reader = graph.reader or chosen.name
        if source.worker:
            graph.title = ": ".join(filter(None, [source.worker, graph.title]))
    return graphs


def _vet(graphs: list[Graph], chosen: Format) -> None:
    nodes = {node for graph in graphs for node in graph.nodes}
    if not any(node.kind == "op" for node in nodes):
        raise DotgradError(f"this looks like {chosen.description}, but no op was found in it")
    texts = (
        text or ""
        for node in nodes
        for text in (node.op, node.name, node.module, *(value for _, value in node.attrs))
    )
    limits.EDGES.enforce(max(graph.edge_count() for graph in graphs))
    limits.LABEL_LENGTH.enforce(max(map(len, texts)))
    limits.NESTING.enforce(max((node.owner or "").count(".") + 1 for node in nodes))


def _locate(error: DotgradError, source: Source) -> None:
    """Make an error speak of the file, and not of its cleaned text."""
    if error.line and source.numbers:
        error.line = source.numbers[min(error.line, len(source.numbers)) - 1]
    if source.gutter:
        whose = f"the lines of {source.worker}" if source.worker else "the lines"
        error.cause += f"\n{whose} were read without a prefix like `{source.gutter}`"


def _named(name: str) -> Format:
    for candidate in FORMATS:
        if candidate.name == name:
            return candidate
    names = ", ".join(candidate.name for candidate in FORMATS)
    raise DotgradError(f"there is no input format {name!r}; choose from {names}")


def _detect(source: Source, named: Format | None) -> Format | None:
    for candidate in [named] if named else FORMATS:
        if candidate.marker in source.text and candidate.reader().recognises(source):
            return candidate
    return None
