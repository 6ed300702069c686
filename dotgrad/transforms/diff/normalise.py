"""Decides what is only another spelling of the same computation, and takes it out of the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from dotgrad.layers import Layer
from dotgrad.model import ops
from dotgrad.transforms.diff.scope import on_other_devices
from dotgrad.transforms.diff.side import Side
from dotgrad.transforms.diff.spellings import calls, kernels
from dotgrad.transforms.diff.spellings.attention import fuse_attention

_CUDA_KERNELS = ("Cudnn", "Miopen", "NativeDropout", "FusedDropout", "ThnnFused")
_AROUND_ATTENTION = ("Attention", "SafeSoftmax", "Unsqueeze", "ConstantPadNd")


def normalise(first: Side, second: Side) -> None:
    """Bring both graphs to one spelling, without the kinds of node that only one can have."""
    sides = first, second
    outputs = all(any(side.nodes[node].kind == "output" for node in side.tensors) for side in sides)
    is_computation = any(side.is_computation for side in sides)
    across_devices = not first.has_calls and on_other_devices(first.file, second.file)
    recurrent = _recurrent_and_run_differently(*sides) if across_devices else set()
    # A rule runs only if its ops differ in number. That saves time, and keeps the author's ops.
    differing = (first.op_counts - second.op_counts) + (second.op_counts - first.op_counts)
    names = {name(op) for op in differing for name in (ops.label, ops.stem)}
    for side in sides:
        side.is_computation = is_computation
        _leave_out_extras(side, outputs)
        if side.has_calls:
            _normalise_calls(side, names)
        else:
            _normalise_ops(side, differing, recurrent, across_devices)
        for layer in _layers(side, "RMSNorm") if "RMSNorm" in names else ():
            kernels.fuse_rms_norm(side, layer)
        if side.is_export or not names.isdisjoint(_AROUND_ATTENTION):
            fuse_attention(side, _attention(side, names))
        if side.has_calls:  # Last, so that no rule takes in a value that was detached.
            calls.drop_detaches(side)


def _normalise_calls(side: Side, differing: set[str]) -> None:
    if "Add" in differing:
        kernels.fuse_biases(side)
        calls.fuse_biases(side)
    if "Linear" in differing:
        calls.fuse_linears(side)
    if "CrossEntropy" in differing:
        calls.fuse_losses(side)
    if {"AdaptiveAvgPool", "Mean"} <= differing:
        calls.rename_global_pools(side)


def _normalise_ops(
    side: Side, differing: Iterable[str], recurrent: set[str], across_devices: bool
) -> None:
    if recurrent:
        kernels.fuse_calls(side, recurrent)
    kernels.drop_copies(side, everywhere=across_devices)
    kernels.drop_expanded_biases(side)
    kernels.rename_old_transposes(side)
    kernels.fuse_biases(side)
    if any(ops.family(op) == "Linear" and "Backward" in op for op in differing):
        kernels.fuse_linears(side)


def _attention(side: Side, differing: set[str]) -> list[int]:
    """The kernels, and what the other graph may have as one: torch's own ops, or the author's."""
    found = side.of_family("Attention")
    is_wanted = "SafeSoftmax" in differing or (side.has_flow and "Attention" in differing)
    for layer in _layers(side, "Attention") if is_wanted else ():
        stems = [ops.stem(side.nodes[op].op or "") for op in layer.ops]
        if side.family(layer.main) != "Attention" and (side.has_flow or "SafeSoftmax" in stems):
            found.append(side.layers_as_stored.result(layer))
    return found


def _layers(side: Side, kind: str) -> list[Layer]:
    grouped = side.layers_as_stored.grouped
    return [layer for op, layer in grouped.items() if op == layer.main and layer.type == kind]


def _recurrent_and_run_differently(first: Side, second: Side) -> set[str]:
    """torch's recurrent modules are one kernel on some devices, and many ops on others."""
    found: list[dict[str, Counter[str]]] = [{}, {}]
    builtin = set()
    for side, inside in zip((first, second), found, strict=True):
        for node in side.nodes:
            module = node.owner
            if module is None or side.graph.classes.get(module) not in kernels.RECURRENT:
                continue
            if node.kind == "op":
                inside.setdefault(module, Counter())[node.op or ""] += 1
            if "weight_ih" in (node.name or ""):  # A user's class of the same name has none.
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
            (node.status and not (side.has_flow and side.uses[tensor]))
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
    if first.has_calls and all("::" in name for name in names):
        return {*names} == {"aten::dropout", "aten::native_dropout"}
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
    if "other" in dict(node.attrs):
        return False
    if 0 < (node.saved_bytes or 0) < 2 * node.elements:
        return False
    if node.device is not None:
        return not node.device.startswith("cuda")
    return not any(op.startswith(_CUDA_KERNELS) for op in side.vocabulary)
