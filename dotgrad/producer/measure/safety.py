"""Refuses the graphs for which a backward pass of dotgrad's own would fail or do harm.

That pass keeps the graph, since the caller's backward pass may follow. Some ops refuse this, and
some allow only one pass, so that the caller's would fail.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.producer import internals, ranks
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.interpreter import closure_variables

_INSTEAD = "use dotgrad.capture(model, ..., grads=True) or `dotgrad record --grads`"
_DONATED = f"compiled code has donated its buffers, so it allows one backward pass only; {_INSTEAD}"
_CUDNN_RNN = (
    "cuDNN has no backward pass for a recurrent layer in evaluation mode; call train() on that "
    "layer, or run the model under torch.backends.cudnn.flags(enabled=False)"
)
_DDP = (
    "DistributedDataParallel would take this backward pass for a training step; "
    "use `dotgrad record --grads`"
)
# By words of the error, for the cases that do not show beforehand.
_CAUSES = {
    "instead of `loss.backward()`": "a training framework insists on its own backward call; use "
    "`dotgrad record --grads`",
    "donated buffer": _DONATED,
    "rnn backward can only be called in training": _CUDNN_RNN,
}


def refuse_unsafe(draft: GraphDraft, callers_ops: list[LiveNode], *, reenters: bool) -> None:
    """Raise if measuring would fail or do harm.

    Args:
        callers_ops: The ops that dotgrad did not make itself.
        reenters: The pass will accumulate into `.grad`, as reentrant checkpoints require.
    """
    rnns = (live for live in draft.ops if type(live).__name__.startswith(("CudnnRnn", "MiopenRnn")))
    if not all(internals.saved_value(live, "train") for live in rnns):
        _refuse(_CUDNN_RNN)
    if any(map(_has_donated_buffers, draft.ops)):
        _refuse(_DONATED)
    hooks = {id(hook): hook for live in callers_ops for hook in nodes.unpack_hooks(live)}
    if not all(map(_can_unpack_again, hooks.values())):
        _refuse(
            "a selective checkpoint or a saved-tensor hook may allow one backward pass only, which "
            f"must be left for yours; {_INSTEAD}"
        )
    sinks = [live.ddp_weakref() for live in callers_ops if hasattr(live, "ddp_weakref")]
    if any(wrapper is not None and wrapper.static_graph for wrapper in sinks):
        _refuse(_DDP)
    if reenters and not any(node.is_parameter and node.name for node in draft.builder.graph.nodes):
        _refuse(
            "a reentrant checkpoint hides parameters whose .grad would change; pass the model too"
        )
    ids = set(map(id, draft.tensors.values()))
    for wrapper in ranks.ddp_wrappers() if reenters else ():
        if (callers_ops or wrapper.static_graph) and ids & {*map(id, wrapper.parameters())}:
            _refuse(_DDP)


def refuse_if_own_fault(error: Exception) -> None:
    """Raise if the error is caused by dotgrad's backward pass, and not by the model."""
    for words, cause in _CAUSES.items():
        if words in str(error).lower():
            _refuse(cause)


def _refuse(cause: str) -> None:
    raise DotgradError(f"cannot measure gradients: {cause}") from None


def _has_donated_buffers(live: LiveNode) -> bool:
    """Whether compiled code reuses its saved tensors. If not yet compiled, it will not."""
    function = nodes.function_class(live)
    donated = getattr(getattr(function, "metadata", None), "bw_donated_idxs", None)
    return bool(donated) and getattr(function, "compiled_bw", None) is not None


def _can_unpack_again(hook: Callable[..., Any]) -> bool:
    if not inspect.isfunction(hook):
        return False
    if hook.__module__ == "torch.autograd.graph":  # As in `save_on_cpu`.
        return True
    if hook.__module__ == "torch.utils.checkpoint":
        frame = nodes.checkpoint_frame(hook)
        variables = closure_variables(inspect.unwrap(frame.recompute_fn)) if frame else {}
        return type(variables.get("recompute_context")) is nullcontext
    # Any other may pop a table or delete a file, unless it calls nothing but torch's pure ops.
    names = set(hook.__code__.co_names) - {"torch"}
    return not hook.__closure__ and all(
        (hasattr(torch.Tensor, name) or hasattr(torch, name)) and not name.endswith("_")
        for name in names
    )
