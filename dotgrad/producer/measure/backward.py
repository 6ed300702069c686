"""A measured backward pass that leaves no trace on the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.measure.meter import GradientMeter
from dotgrad.producer.tensors import seeded_noise

GradientReceiver = Callable[[dict[str, torch.Tensor]], None]


def measured(draft: GraphDraft, keep: GradientReceiver | None = None) -> Graph:
    """Run the backward pass and finish the draft. `keep` is handed the gradients of the inputs.

    A scalar output called `loss`, or the only output if it is one number, is the loss. Otherwise
    each output gets a random cotangent. All ones would not do: the sum of a Softmax is constant.
    """
    graph = draft.builder.graph
    meter = GradientMeter(draft)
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
    if meter.reenters and not any(node.is_parameter and node.name for node in graph.nodes):
        raise DotgradError(
            "a reentrant checkpoint hides parameters whose .grad would change; pass the model too"
        )
    # The graph is retained since it may be the caller's.
    if meter.reenters:  # Checkpoints of this kind refuse `autograd.grad`.
        with _accumulating_aside(leaves):
            meter.watch(lambda: torch.autograd.backward(roots, seeds, retain_graph=True))
    else:
        meter.watch(
            lambda: torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)
        )
    result = meter.finish("loss" if losses else "random")
    if keep is not None:
        keep(meter.input_gradients)
    return result


@contextmanager
def _accumulating_aside(leaves: Sequence[torch.Tensor]) -> Iterator[None]:
    """Keep `.grad` out of the way, and the hooks on it, which may step an optimizer."""
    gradients = [leaf.grad for leaf in leaves]
    tables = [getattr(leaf, "_post_accumulate_grad_hooks", None) or {} for leaf in leaves]
    hooks = [table.copy() for table in tables]
    try:
        for leaf, table in zip(leaves, tables, strict=True):
            leaf.grad = None
            table.clear()
        yield
    finally:
        for leaf, gradient, table, content in zip(leaves, gradients, tables, hooks, strict=True):
            leaf.grad = gradient
            table.update(content)
