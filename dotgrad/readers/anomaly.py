"""The traceback of anomaly mode, as a graph of the one op whose backward failed.

UserWarning: Error detected in SqrtBackward0. Traceback of forward call that caused the error:
  File "train.py", line 4, in forward
...
RuntimeError: Function 'SqrtBackward0' returned nan values in its 0th output.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail, Graph
from dotgrad.model.node import Gradient, Node
from dotgrad.readers.lines import file_name
from dotgrad.readers.source import Source

_START = re.compile(
    r"Error detected in ([\w:<>]{1,200})\. (?:Traceback of|No) forward"
    r"|Traceback of forward call that caused the error"
)
_NAN = re.compile(r"Function '([\w:<>]{1,200})' returned nan values in its (\d{1,4})th output")
_FRAME = re.compile(r'File "([^"]{1,999})", line (\d{1,9})')
_IN_TORCH = re.compile(r"(?:^|/)torch/|/traceback\.py$")
_STACK_ENDS = re.compile(
    r"Traceback \(most recent|\((?:Triggered internally|function )|Error +Trace"
)
_ONE_OP = "a traceback shows only the op that failed, not the rest of the graph"
_NO_LINE = "the forward call is not in the text; it is printed as a warning, above the error"


@dataclass
class _Failure:
    """`source` is the innermost line of the forward call that is not torch's own."""

    op: str | None = None
    source: str | None = None
    error: str | None = None


def recognises(source: Source) -> bool:
    return any(sign.search(source.joined) for sign in (_START, _NAN))


def read(source: Source) -> list[Graph]:
    failures: list[_Failure] = []
    in_forward = False
    for line in source.lines:
        if start := _START.search(line.text):
            failures.append(_Failure(start[1]))
            in_forward = True
        elif _STACK_ENDS.search(line.text):
            in_forward = False
        elif nan := _NAN.search(line.text):
            if not failures or failures[-1].error or failures[-1].op not in (None, nan[1]):
                failures.append(_Failure())
            failures[-1].op, failures[-1].error, in_forward = nan[1], line.text, False
        elif failures and not failures[-1].error and line.error:
            failures[-1].error, in_forward = line.error, False
        elif in_forward:
            for path, number in _FRAME.findall(line.text):
                if not _IN_TORCH.search(path.replace("\\", "/")):
                    failures[-1].source = f"{file_name(path)}:{number}"
        elif "Previous calculation was induced by" in line.text and failures:
            # The op is itself part of a backward pass, and the forward call behind that follows.
            in_forward = True
    return list(map(_graph, failures))


def _graph(failure: _Failure) -> Graph:
    builder = GraphBuilder()
    graph = builder.graph
    op = builder.add(Node("op", failure.op or "unnamed op", source=failure.source))
    graph.outputs = [op]
    if nan := _NAN.search(failure.error or ""):
        non_finite = Node("value", name=f"input {nan[2]}", grad=Gradient(finite=False))
        builder.connect(builder.add(non_finite), op, EdgeDetail(int(nan[2])))
        graph.facts.non_finite_from = (op,)
    else:
        graph.facts.error = failure.error or "an error that the text does not show"
        graph.facts.error_at = op
    graph.caveats = [_ONE_OP] if failure.source else [_ONE_OP, _NO_LINE]
    return builder.build()
