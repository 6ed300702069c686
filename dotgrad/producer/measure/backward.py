"""Runs and measures a backward pass of dotgrad's own, and leaves the model as it was."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from dotgrad.model.graph import Graph
from dotgrad.producer import internals
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.snapshot import Snapshot
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.measure import safety
from dotgrad.producer.measure.failure import warn_of
from dotgrad.producer.measure.meter import GradientMeter
from dotgrad.producer.tensors import seeded_noise

GradientReceiver = Callable[[dict[str, torch.Tensor]], None]


def measured(
    draft: GraphDraft,
    snapshot: Snapshot,
    keep: GradientReceiver | None = None,
    *,
    gradients: bool = True,
) -> Graph:
    """Run the backward pass and finish the draft. `keep` is handed the gradients of the inputs.

    A scalar output called `loss`, or the only output if it is one number, is the loss. Otherwise
    each output gets a random cotangent. All ones would not do: the sum of a Softmax is constant.
    """
    graph = draft.builder.graph
    meter = GradientMeter(draft, gradients=gradients)
    callers_ops = [live for live in draft.ops if draft.trace is None or not draft.trace.made(live)]
    safety.refuse_unsafe(draft, callers_ops, reenters=meter.reenters)
    outputs = [index for index in graph.outputs if draft.tensors[index].requires_grad]
    losses = [
        index
        for index in outputs
        if draft.tensors[index].numel() == 1
        and (len(outputs) == 1 or graph.nodes[index].name == "loss")
    ]
    roots = [draft.tensors[index] for index in losses or outputs]
    seeds = [torch.ones_like(root) for root in roots] if losses else seeded_noise(roots)
    leaves = [
        tensor
        for index, tensor in draft.tensors.items()
        if graph.nodes[index].kind == "leaf" and tensor.requires_grad
    ]
    snapshot.keep(*leaves)
    _keep_backward_state(callers_ops, snapshot)
    backward: Callable[..., object]
    # The graph may be the caller's. A pass that is only timed frees dotgrad's own as usual.
    if meter.reenters:  # Checkpoints of this kind refuse `autograd.grad`.
        backward = partial(torch.autograd.backward, roots, seeds)
    else:
        backward = partial(torch.autograd.grad, roots, leaves, seeds, allow_unused=True)
    # The snapshot follows this thread only, and a checkpoint calls modules again.
    with torch.autograd.set_multithreading_enabled(False):
        error = meter.watch(partial(backward, retain_graph=gradients or bool(callers_ops)))
        meter.probe(is_own_pass=not callers_ops)  # Afterwards, so that it changes no measurement.
    if error is not None:
        safety.refuse_if_own_fault(error)
        warn_of(error)
    result = meter.finish("loss" if losses else "random", error)
    if keep is not None:
        keep(meter.input_gradients)
    return result


def _keep_backward_state(ops: list[LiveNode], snapshot: Snapshot) -> None:
    """Add to the snapshot what a backward pass changes in the caller's own graph."""
    for live in ops:
        function = nodes.function_class(live)
        # To save memory, a custom Function may delete what it saved, or compute in it.
        if function is not None and not function.__module__.startswith("torch."):
            snapshot.keep(vars(live), *nodes.saved_tensors(live), copy_now=True)
    if ops:
        with internals.without_torch_function():
            retaining = [tensor for tensor in live_objects(torch.Tensor) if tensor.retains_grad]
        snapshot.keep(*retaining)
