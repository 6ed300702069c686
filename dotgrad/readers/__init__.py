"""The table of input formats, and the steps that all of them share.

A reader is a module with two functions:

    recognises(source: Source) -> bool      a quick look at the content
    read(source: Source) -> list[Graph]     its graphs, or a DotgradError

A reader of printed text tells `Source.account_for` which lines each graph was read from.
"""

from __future__ import annotations

from importlib import import_module
from typing import Literal, NamedTuple, Protocol, cast

from dotgrad.base import limits
from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.base.progress import log, working_on
from dotgrad.model.graph import Graph
from dotgrad.readers.cleaning import cleaned
from dotgrad.readers.source import Source


class Reader(Protocol):
    def recognises(self, source: Source) -> bool: ...
    def read(self, source: Source) -> list[Graph]: ...


class Format(NamedTuple):
    """
    Attributes:
        kind: A `document` has a grammar, and its reader enforces the limits. A `printout` has
            none. A `log` is a printout that may end in the exception that stopped the program.
        markers: Every such file holds one of these. Without any, the reader is not imported.
    """

    name: str
    module: str
    kind: Literal["document", "printout", "log"]
    markers: str
    description: str

    def reader(self) -> Reader:
        return cast(Reader, import_module(f"{__name__}.{self.module}"))

    def recognises(self, source: Source) -> bool:
        is_marked = any(marker in source.text for marker in self.markers.split() or [""])
        return is_marked and self.reader().recognises(source)


_GRAD = "rad RAD"
# The first that recognises a file reads it, so the most distinctive formats come first.
FORMATS = (
    Format("json", "stored_json", "document", '"format"', "dotgrad's JSON"),
    Format("pdf", "pdf", "printout", "%PDF", "a PDF that torchviz drew"),
    Format("svg", "svg", "document", "svg", "an SVG with Graphviz's titled group for each node"),
    Format("dot", "dot", "document", "", "DOT, which begins with `digraph {`"),
    Format("fx", "fx", "log", "users= None torch.ops. opcode", "a printed torch.fx graph"),
    Format("torchscript", "torchscript", "log", "%", "TorchScript IR"),
    Format("hook-log", "hook_log", "log", _GRAD, "a hook's log, such as `grad_input norm: 0.25`"),
    Format("grad-fn", "grad_fn", "printout", "Backward Accumulate autograd", "a printed grad_fn"),
    Format("anomaly", "anomaly", "printout", "forward nan", "a traceback of anomaly mode"),
    Format("grad-norms", "grad_norms", "log", "", "norms, such as `fc.weight: grad_norm=0.25`"),
    Format("torchinfo", "torchinfo", "printout", "(type", "a table of torchinfo or torchsummary"),
    Format("modules", "modules", "printout", "(", "a printed model, or a list of layers"),
    Format("listing", "listing", "printout", "", "the text of a torchviz picture"),
)


def read_graphs(source: Source, format_name: str | None = None) -> list[Graph]:
    """Every graph in `source`."""
    working_on(f"reading {source.name}")
    formats = {each.name: each for each in FORMATS}
    if format_name is not None:
        require_choice("the input format", format_name, formats)
    named = formats.get(format_name or "")
    if '"cell_type"' in source.text:
        from dotgrad.readers import notebook

        if notebook.recognises(source):
            return notebook.read(source, lambda output: _graphs_in(output, named))
    if graphs := _graphs_in(source, named):
        return graphs
    if named:
        return _read(cleaned(source)[0], named)
    from dotgrad.readers.refusal import refusal

    raise refusal(source)


def _graphs_in(source: Source, named: Format | None) -> list[Graph]:
    """The graphs of each worker that printed any."""
    graphs = []
    for part in [source] if source.is_pdf else cleaned(source):
        candidates = (each for each in ([named] if named else FORMATS) if each.recognises(part))
        if chosen := next(candidates, None):
            graphs += _read(part, chosen)
    for note in source.notes if graphs else ():
        log.info(f"{source.name}: {note}")
    return graphs


def _read(source: Source, chosen: Format) -> list[Graph]:
    try:
        graphs = chosen.reader().read(source)
        is_printed = chosen.kind != "document"
        if not graphs or (is_printed and not any(each.kind_counts()["op"] for each in graphs)):
            raise DotgradError(f"no op was found when this was read as {chosen.description}")
        if is_printed:
            _enforce_limits(graphs)
    except DotgradError as error:
        source.locate(error)
        raise
    if chosen.kind == "log":
        graphs[-1].facts.error = source.closing_error()
    source.note_skipped()
    for graph in graphs:
        graph.reader = graph.reader or chosen.name
        if source.worker:
            graph.title = ": ".join(filter(None, [source.worker, graph.title]))
    return graphs


def _enforce_limits(graphs: list[Graph]) -> None:
    nodes = {node for graph in graphs for node in graph.nodes}
    texts = (
        text or ""
        for node in nodes
        for text in (node.op, node.name, node.module, *(value for _, value in node.attrs))
    )
    limits.EDGES.enforce(max(graph.edge_count() for graph in graphs))
    limits.LABEL_LENGTH.enforce(max(map(len, texts)))
    limits.NESTING.enforce(max((node.owner or "").count(".") + 1 for node in nodes))
