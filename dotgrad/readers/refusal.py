"""Says what a file without a graph looks like, and what to try."""

from __future__ import annotations

import re

from dotgrad.base.errors import DotgradError
from dotgrad.readers.source import Source

_EXPORT = "make a graph from the model's code with `dotgrad export model.py model.dot`"
_NORMS = "each parameter needs a norm of its own, under a name such as `grad_norm/fc.weight`"
# A pattern for the file's first bytes, what the file is, and what to try.
_KINDS = (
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


def refusal(source: Source) -> DotgradError:
    if not source.text.strip():
        return DotgradError("the input is empty")
    start = source.data[:4000]
    kind, advice = next(rest for sign, *rest in _KINDS if re.search(sign, start, re.DOTALL))
    return DotgradError(f"no graph was recognised in what looks like {kind}; {advice}")
