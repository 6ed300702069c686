"""Explains an error of a backward pass, from the graph that the pass leaves."""

from __future__ import annotations

import re

import torch

from dotgrad.base.progress import log
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.internals import saved_value, sequence_number

# torch's advice is to use anomaly mode, or repeats what `check` says.
_ADVICE = re.compile(r"\s*(?:Hint:|Saved intermediate values|This error indicates|\n).*", re.DOTALL)
# The folders of an absolute path, and a memory address.
_OF_THIS_MACHINE = re.compile(
    r"(?<![\w.:/])(?:/|[A-Z]:\\+)(?:[^\s'\"/\\]+[/\\]+)+| at 0x[0-9a-fA-F]+"
)


def error_text(error: BaseException) -> str:
    message = _OF_THIS_MACHINE.sub("", _ADVICE.sub("", str(error).strip())[:1000])
    return f"{type(error).__name__}: {message}"


def warn_of(error: Exception) -> None:
    log.warning(f"the backward pass raised {error_text(error)}")


def note_failure(draft: GraphDraft, error: Exception, failed: LiveNode | None) -> None:
    """Write the error into the draft. `failed` is the op that was running."""
    graph = draft.builder.graph
    graph.facts.error = error_text(error)
    if failed is not None:
        graph.facts.error_at = draft.ops[failed]
        line = graph.facts.overwritten_at = draft.overwriting_line(failed)
        writer = draft.ops.get(_writer(draft, failed))
        if writer is not None and line in (None, graph.nodes[writer].source):
            graph.facts.overwritten_by = writer


def overwritten(live: LiveNode) -> tuple[str, torch.Tensor] | None:
    """The saved tensor that has been written to since, with its name."""
    if not any(nodes.unpack_hooks(live)):  # Unpacking would run them.
        for name, tensor in nodes.named_saved_tensors(live):
            try:
                saved_value(live, name)
            except RuntimeError:
                return name, tensor
    return None


def is_freed(live: LiveNode) -> bool:
    """Whether a backward pass has freed what the op saved."""
    try:
        for name in dir(live) if not any(nodes.unpack_hooks(live)) else ():
            if name.startswith("_saved_"):
                getattr(live, name)
    except RuntimeError:
        return True
    return False


def _writer(draft: GraphDraft, failed: LiveNode) -> LiveNode | None:
    """Find the op that overwrote a saved tensor: the tensor's new node, or its last user."""
    name, tensor = overwritten(failed) or ("", None)
    if tensor is None:
        return None
    users = {tensor.grad_fn: None}
    if name.startswith("result"):
        index = draft.ops[failed]
        users = {op: None for op in draft.ops if index in dict(draft.sources(op)).values()}
    later = [op for op in users if op and sequence_number(op) > sequence_number(failed)]
    return max(later, key=sequence_number, default=None)
