"""The table of input formats, and the steps that all of them share.

A reader is a module with two functions:

    recognises(source: Source) -> bool      a quick look at the content
    read(source: Source) -> list[Graph]     its graphs, or a DotgradError

A reader of printed text tells `Source.account_for` which lines each graph was read from.
"""

from __future__ import annotations

import re
from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple

from dotgrad.base import limits
from dotgrad.base.collector import collector_paused
from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.base.progress import log, working_on
from dotgrad.model.graph import Graph
from dotgrad.readers.cleaning import cleaned
from dotgrad.readers.source import Source


class Format(NamedTuple):
    """An input format, and the module that reads it.

    Attributes:
        kind: A `document` has a grammar, and its reader enforces the limits. A `printout` has
            none. A `log` is a printout that may end in the exception that stopped the program.
        markers: Such a file holds one of these words. The reader is imported only if it does.
    """

    name: str
    module: str
    kind: Literal["document", "printout", "log"]
    markers: str
    description: str

    def reader(self) -> ModuleType:
        return import_module(f"{__name__}.{self.module}")

    def recognises(self, source: Source) -> bool:
        is_marked = any(marker in source.text for marker in self.markers.split() or [""])
        return is_marked and bool(self.reader().recognises(source))


_NOTEBOOK = r'\s*\{\s*"(?:cells|metadata|nbformat\w*)"\s*:'
# The first that recognises a file reads it, so the most distinctive formats come first.
FORMATS = (
    Format("json", "stored_json", "document", '"format"', "dotgrad's JSON"),
    Format("pdf", "pdf", "printout", "%PDF", "a PDF that torchviz drew"),
    Format("svg", "svg", "document", "<svg svg>", "an SVG with Graphviz's titled groups"),
    Format("dot", "dot", "document", "", "DOT, which begins with `digraph {`"),
    Format("fx", "fx", "log", "users= None torch.ops. opcode", "a printed torch.fx graph"),
    Format("torchscript", "torchscript", "log", "%", "TorchScript IR"),
    Format("hook-log", "hook_log", "log", "rad RAD", "a hook log, such as `grad_input norm: 0.25`"),
    Format("grad-fn", "grad_fn", "printout", "Backward Accumulate autograd", "a printed grad_fn"),
    Format("anomaly", "anomaly", "printout", "forward nan", "a traceback of anomaly mode"),
    Format("grad-norms", "grad_norms", "log", "", "norms, such as `fc.weight: grad_norm=0.25`"),
    Format("torchinfo", "torchinfo", "printout", "(type", "a table of torchinfo or torchsummary"),
    Format("modules", "modules", "printout", "(", "a printed model, or a list of layers"),
    Format("listing", "listing", "printout", "", "the text of a torchviz picture"),
)

_EXPORT = "make a graph from the model's code with `dotgrad export model.py model.dot`"
_NORMS = "each parameter needs a norm of its own, under a name such as `grad_norm/fc.weight`"
# For a file without a graph: a pattern for its first bytes, what it is, and what to try.
_OTHER_FILES = (
    (rb"\A(?:\x89PNG|\xff\xd8\xff|GIF8|RIFF)", "an image", "use the DOT file, an SVG or a PDF"),
    (rb"\A(?:PK\x03\x04|\x80[\x02-\x05]|\x89HDF|.{7}\x00\{\")", "saved weights", _EXPORT),
    (rb"\A(?!\xff\xfe|\xfe\xff).*?[\x00-\x08]", "binary data", _EXPORT),
    (rb"<svg[\s>]", "an SVG without Graphviz's titled groups", "make one with `dot -Tsvg`"),
    (rb"(?i)\A\W*<(?:!doctype )?html", "a web page", "save the graph's own text or SVG"),
    (rb"(?m)^(?:import \w|from [\w.]+ import |class \w+\()", "Python code", _EXPORT),
    (rb"Layer \(type\)", "a summary of Keras", "write DOT with `keras.utils.plot_model`"),
    (rb"(?i)grad\w*[ .]?norm", "a log with the norm of the whole model", _NORMS),
    (rb"\A\W*[{\[]\s*[\"{]", "JSON that is no dotgrad graph, notebook or log of norms", _EXPORT),
    (rb"\A(?:[^\n,]*,){2}[^\n]*\n[^\n]*\d,", "a table without gradient norms", _NORMS),
    (rb"Traceback \(most", "a traceback", "run under `torch.autograd.detect_anomaly()`"),
    (rb"", "plain text", "give DOT, a printed model or a log; `--from` lists the formats"),
)


@collector_paused()
def read_graphs(source: Source, format_name: str | None = None) -> list[Graph]:
    """Every graph in `source`."""
    working_on(f"reading {source.name}")
    formats = {each.name: each for each in FORMATS}
    if format_name is not None:
        require_choice("the input format", format_name, formats)
    elif source.text.startswith("digraph"):  # This spares searching a large file for markers.
        format_name = "dot"
    named = formats.get(format_name or "")
    if re.match(_NOTEBOOK, source.text) and '"cell_type"' in source.text:
        from dotgrad.readers import notebook

        return notebook.read(source, lambda output: _graphs_in(output, named))
    if graphs := _graphs_in(source, named):
        return graphs
    if named:
        return _read(cleaned(source)[0], named)
    if not source.text.strip():
        raise DotgradError("the input is empty")
    start = source.data[:4000]
    kind, advice = next(rest for sign, *rest in _OTHER_FILES if re.search(sign, start, re.DOTALL))
    raise DotgradError(f"no graph was recognised in what looks like {kind}; {advice}")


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
        graphs: list[Graph] = chosen.reader().read(source)
        is_printed = chosen.kind != "document"
        if not graphs or (is_printed and not any(each.kind_counts()["op"] for each in graphs)):
            raise DotgradError(f"no op was found when this was read as {chosen.description}")
        if is_printed:
            _enforce_limits(graphs)
    except DotgradError as error:
        source.locate(error)
        raise
    except RecursionError:
        raise DotgradError("the input nests deeper than Python can follow") from None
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
