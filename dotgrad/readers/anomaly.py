"""The traceback of anomaly mode, as a graph of the one op whose backward failed.

UserWarning: Error detected in SqrtBackward0. Traceback of forward call that caused the error:
  File "train.py", line 4, in forward
...
RuntimeError: Function 'SqrtBackward0' returned nan values in its 0th output.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail, Graph
from dotgrad.model.node import Gradient, Node
from dotgrad.readers.lines import portable
from dotgrad.readers.source import Source

_DETECTED = re.compile(r"Error detected in ([\w:<>]{1,200})\. (?:Traceback of|No) forward")
_FORWARD = re.compile(r"Traceback of forward call that caused the error")
_NAN = re.compile(r"Function '([\w:<>]{1,200})' returned nan values in its (\d{1,4})th output")
_FRAME = re.compile(r'File "([^"]{1,999})", line (\d{1,9})')
_IN_TORCH = re.compile(r"(?:^|/)torch/|/traceback\.py$")
_STACK_ENDS = re.compile(
    r"Traceback \(most recent|\((?:Triggered internally|function )|Error +Trace"
)
_ONE_OP = "a traceback shows only the op that failed, not the rest of the graph"
_NO_LINE = "the forward call is not in the text; it is printed as a warning, above the error"


@dataclass
class _Fault:
    op: str | None = None
    frames: list[tuple[str, str]] = field(default_factory=list)
    error: str | None = None
    nan_slot: int | None = None


def recognises(source: Source) -> bool:
    signs = (_DETECTED, _FORWARD, _NAN)
    return any(sign.search(line.text) for line in source.lines for sign in signs)


def read(source: Source) -> list[Graph]:
    faults: list[_Fault] = []
    in_forward = False
    for line in source.lines:
        text = line.text
        detected, nan = _DETECTED.search(text), _NAN.search(text)
        if detected or _FORWARD.search(text):
            faults.append(_Fault(detected[1] if detected else None))
            in_forward = True
        elif _STACK_ENDS.search(text):
            in_forward = False
        elif nan:
            if not faults or faults[-1].error or faults[-1].op not in (None, nan[1]):
                faults.append(_Fault())
            faults[-1].op, faults[-1].error, faults[-1].nan_slot = nan[1], text, int(nan[2])
            in_forward = False
        elif faults and not faults[-1].error and line.is_error:
            faults[-1].error, in_forward = portable(text), False
        elif in_forward:
            faults[-1].frames += _FRAME.findall(text)
        elif "Previous calculation was induced by" in text and faults:
            # The op is itself part of a backward pass, and the forward call behind that follows.
            in_forward = True
    return list(map(_graph, faults))


def _graph(fault: _Fault) -> Graph:
    builder = GraphBuilder()
    graph = builder.graph
    source = _users_line(fault.frames)
    op = builder.add(Node("op", fault.op or "unnamed op", source=source))
    graph.outputs = [op]
    if fault.nan_slot is None:
        graph.facts.error = fault.error or "an error that the text does not show"
        graph.facts.error_at = op
    else:
        non_finite = Node("value", name=f"input {fault.nan_slot}", grad=Gradient(finite=False))
        builder.connect(builder.add(non_finite), op, EdgeDetail(fault.nan_slot))
        graph.facts.non_finite_from = (op,)
    graph.caveats = [_ONE_OP] if source else [_ONE_OP, _NO_LINE]
    return builder.build()


def _users_line(frames: list[tuple[str, str]]) -> str | None:
    """The innermost frame that is not torch's own."""
    for path, number in reversed(frames):
        path = path.replace("\\", "/")
        if not _IN_TORCH.search(path):
            return f"{path.rpartition('/')[2]}:{number}"
    return None
