"""Decides what is only another spelling of the same computation, and takes it out of the way."""

from __future__ import annotations

from itertools import chain

from dotgrad import ops
from dotgrad.model.graph import Graph
from dotgrad.transforms.diff.idioms import Idioms
from dotgrad.transforms.diff.side import Side

_CUDA_KERNELS = ("Cudnn", "Miopen", "NativeDropout", "FusedDropout", "ThnnFused")

# Modules of torch that run as one kernel on some devices, and as many ops on others.
_FUSED_CLASSES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RMSNorm")


def plain_sides(before: Graph, after: Graph) -> tuple[Side, Side]:
    """Both graphs in one spelling, and without the kinds of node that only one can have."""
    sides = Side(before), Side(after)
    outputs = all(any(side.nodes[node].kind == "output" for node in side.tensors) for side in sides)
    is_computation = any(side.is_computation for side in sides)
    across_devices = all(side.devices for side in sides) and sides[0].devices != sides[1].devices
    both = [Idioms(side) for side in sides]
    modules = _fused_differently(*both) if across_devices else set()
    attention = [len(idioms.spelled(lambda op: ops.label(op) == "Attention")) for idioms in both]
    for idioms, kernels in zip(both, attention, strict=True):
        idioms.side.is_computation = is_computation
        _leave_out_extras(idioms.side, outputs)
        if modules:
            idioms.fuse_calls(modules)
        if kernels < max(attention):
            idioms.fuse_attention()
        idioms.drop_copies(everywhere=across_devices)
        idioms.drop_expanded_biases()
        idioms.rename_old_transposes()
        idioms.fuse_biases()
    return sides


def _fused_differently(first: Idioms, second: Idioms) -> set[str]:
    """The modules for which one graph has a fused kernel that the other lacks."""
    kernels = [
        {
            (idioms.side.nodes[node].module, ops.stem(idioms.side.nodes[node].op or ""))
            for node in idioms.spelled(lambda op: ops.label(op) in _FUSED_CLASSES)
        }
        for idioms in (first, second)
    ]
    classes = first.side.graph.classes, second.side.graph.classes
    return {
        module
        for module, _ in kernels[0] ^ kernels[1]
        if module is not None and all(each.get(module) in _FUSED_CLASSES for each in classes)
    }


def _leave_out_extras(side: Side, keep_outputs: bool) -> None:
    graph = side.graph
    linked = {link.source for link in graph.links}
    if linked:
        linked.difference_update(chain.from_iterable(graph.inputs))
    for tensor in side.tensors:
        node = side.nodes[tensor]
        if (
            node.status
            or (tensor in linked and node.kind in ("saved", "value"))
            or (node.kind == "output" and not keep_outputs)
        ):
            side.leave_out(tensor)
    if not graph.directed:
        neighbours = graph.consumers()
        side.inputs = [(*sources, *neighbours[node]) for node, sources in enumerate(side.inputs)]


def same_computation(first: Side, a: int, second: Side, b: int) -> bool:
    """Whether two ops of one family do the same, as far as the two sources can tell."""
    return not (_contradicts(first, a, second, b) or _contradicts(second, b, first, a))


def _contradicts(side: Side, node: int, other_side: Side, other: int) -> bool:
    op, other_op = side.nodes[node].op or "", other_side.nodes[other].op or ""
    labels = ops.label(op), ops.label(other_op)
    if labels == ("Mul", "Dropout"):
        return not may_be_dropout(side, node)
    if labels == ("Conv", "ConvTranspose"):
        return ops.stem(op) not in ("Convolution", "ConvNd", "ConvolutionOverrideable")
    if (ops.stem(op), ops.stem(other_op)) == ("Threshold", "Relu"):
        threshold = dict(side.nodes[node].attrs).get("threshold", "0")
        return threshold not in ("0", "0.0") or "Relu" in map(ops.stem, side.vocabulary)
    return False


def may_be_dropout(side: Side, mul: int) -> bool:
    """A CPU multiplies by a mask, which needs no gradient and has the size of the result."""
    node = side.nodes[mul]
    if len(side.inputs[mul]) != 1:
        return False
    if side.graph.classes.get(node.module or "", "").startswith("Dropout"):
        return True
    if node.saved_bytes is not None and node.saved_bytes < node.elements:
        return False
    if node.device is not None:
        return not node.device.startswith("cuda")
    return not any(op.startswith(_CUDA_KERNELS) for op in side.vocabulary)
