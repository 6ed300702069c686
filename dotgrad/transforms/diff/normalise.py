"""Decides what is only another spelling of the same computation, and takes it out of the way."""

from __future__ import annotations

from collections import Counter
from itertools import chain

from dotgrad import ops
from dotgrad.model.graph import Graph
from dotgrad.transforms.diff.idioms import Idioms
from dotgrad.transforms.diff.side import Side

_CUDA_KERNELS = ("Cudnn", "Miopen", "NativeDropout", "FusedDropout", "ThnnFused")

# Modules of torch that run as one kernel on some devices, and as many ops on others.
_DEVICE_BOUND_CLASSES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RMSNorm")


def normalised(before: Graph, after: Graph) -> tuple[Side, Side]:
    """Both graphs in one spelling, and without the kinds of node that only one can have."""
    sides = Side(before), Side(after)
    outputs = all(any(side.nodes[node].kind == "output" for node in side.tensors) for side in sides)
    is_computation = any(side.is_computation for side in sides)
    across_devices = all(side.devices for side in sides) and sides[0].devices != sides[1].devices
    both = [Idioms(side) for side in sides]
    modules = _run_differently(*sides) if across_devices else set()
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


def _run_differently(first: Side, second: Side) -> set[str]:
    """The recurrent layers and RMS norms of torch's own whose ops differ between the graphs."""
    found: list[dict[str, Counter[str]]] = [{}, {}]
    builtin = set()
    for side, inside in zip((first, second), found, strict=True):
        for node in side.nodes:
            module = node.owner
            if module is None or side.graph.classes.get(module) not in _DEVICE_BOUND_CLASSES:
                continue
            if node.kind == "op":
                inside.setdefault(module, Counter())[node.op or ""] += 1
            # A user's class of the same name has neither.
            if "weight_ih" in (node.name or "") or ops.stem(node.op or "") == "FusedRmsNorm":
                builtin.add(module)
    shared = builtin.intersection(*found)
    return {module for module in shared if found[0][module] != found[1][module]}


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
    names = first.nodes[a].op or "", second.nodes[b].op or ""
    if all(map(_is_class_name, names)):
        return names[0].lower() == names[1].lower()
    if len(set(map(ops.dimensions, names)) - {""}) > 1:
        return False
    return not (_contradicts(first, a, second, b) or _contradicts(second, b, first, a))


def _is_class_name(op: str) -> bool:
    """Such as `Dropout2d`. A kernel is torch's choice, but a class is the author's."""
    return op[:1].isupper() and op == ops.stem(op)


def _contradicts(side: Side, node: int, other_side: Side, other: int) -> bool:
    op, other_op = side.nodes[node].op or "", other_side.nodes[other].op or ""
    labels = ops.label(op), ops.label(other_op)
    if labels == ("Mul", "Dropout"):
        return not may_be_dropout(side, node)
    if labels == ("Conv", "ConvTranspose"):
        return ops.stem(op) not in ("Convolution", "ConvNd", "ConvolutionOverrideable")
    # Only the rest of its graph tells whether a threshold is an old ReLU.
    return labels[0] == "Threshold" and side.layers.label(node) != other_side.layers.label(other)


def may_be_dropout(side: Side, mul: int) -> bool:
    """A CPU multiplies by a mask, which needs no gradient and has the size of the result."""
    node = side.nodes[mul]
    if len(side.inputs[mul]) != 1:
        return False
    if side.layers.label(mul) == "Dropout":
        return True
    if 0 < (node.saved_bytes or 0) < 2 * node.elements:
        return False
    if node.device is not None:
        return not node.device.startswith("cuda")
    return not any(op.startswith(_CUDA_KERNELS) for op in side.vocabulary)
