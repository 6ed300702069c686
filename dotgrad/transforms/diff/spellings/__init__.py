"""Rewrites both graphs so that two spellings (ways to write one computation) look the same.

A convolution with a bias is one op today, and was three with cuDNN:

    Convolution(x, weight, bias)        Add(CudnnConvolution(x, weight), View(bias))

Each of the `rules` lets one op absorb the others. It does so only if nothing else uses the absorbed
values, and it keeps their settings, so it cannot hide a change.
"""

from __future__ import annotations

from collections import Counter
from itertools import chain

from dotgrad.model import ops
from dotgrad.transforms.diff.scope import on_other_devices
from dotgrad.transforms.diff.side import Side
from dotgrad.transforms.diff.spellings import rules

_CUDA_KERNELS = ("Cudnn", "Miopen", "NativeDropout", "FusedDropout", "ThnnFused")
_AROUND_ATTENTION = ("Attention", "SafeSoftmax", "Unsqueeze", "ConstantPadNd")
_RECURRENT = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell")


def normalise(first: Side, second: Side) -> None:
    """Bring both graphs to one spelling, and leave out the kinds of node that only one can have."""
    sides = first, second
    outputs = all(any(side.nodes[node].kind == "output" for node in side.tensors) for side in sides)
    first.is_computation = second.is_computation = first.is_computation or second.is_computation
    across_devices = not first.calls and on_other_devices(first.whole, second.whole)
    if across_devices:
        _contract_recurrent_modules(*sides)
    # A rule runs only if its ops differ in number. That saves time, and keeps the author's ops.
    differing = (first.op_counts - second.op_counts) + (second.op_counts - first.op_counts)
    names = {name(op) for op in differing for name in (ops.label, ops.stem)}
    for side in sides:
        _leave_out_extras(side, outputs)
        if side.calls:
            for trigger, rule in rules.FOR_CALLS:
                if trigger <= names:
                    rule(side)
        else:
            rules.drop_copies(side, everywhere=across_devices)
            rules.rename_old_transposes(side)
            rules.fuse_biases(side)
            if any(ops.family(op) == "Linear" and "Backward" in op for op in differing):
                rules.fuse_linear_ops(side)
        if "RMSNorm" in names:
            rules.fuse_rms_norms(side)
        if side.is_export or not names.isdisjoint(_AROUND_ATTENTION):
            by_hand = "SafeSoftmax" in names or (side.has_flow and "Attention" in names)
            rules.fuse_attention(side, by_hand)
        if side.calls:  # Last, so that no rule absorbs a value that was detached.
            rules.drop_detaches(side)
    measured = [side for side in sides if side.file.facts.cotangent is not None]
    if first.calls and len(measured) == 1:
        rules.hide_extensions(*measured)


def _contract_recurrent_modules(*sides: Side) -> None:
    """torch's recurrent modules are one kernel on some devices, and many ops on others."""
    calls: list[dict[str, dict[int | None, list[int]]]] = [{}, {}]
    for side, found in zip(sides, calls, strict=True):
        # A user's class of the same name has no such parameter.
        builtin = {node.owner for node in side.nodes if "weight_ih" in (node.name or "")}
        for op, node in enumerate(side.nodes):
            module = node.module or ""
            if node.op and node.module in builtin and side.graph.classes.get(module) in _RECURRENT:
                found.setdefault(module, {}).setdefault(node.call, []).append(op)
    for module in calls[0].keys() & calls[1]:
        own = [(side, found[module].values()) for side, found in zip(sides, calls, strict=True)]
        ours, theirs = (Counter(side.nodes[op].op for op in chain(*each)) for side, each in own)
        for side, each in own if ours != theirs else ():
            for members in each:
                side.contract(members, side.graph.classes[module], module)


def _leave_out_extras(side: Side, keep_outputs: bool) -> None:
    graph = side.graph
    linked = {link.source for link in graph.links}
    if linked:
        linked.difference_update(chain.from_iterable(graph.inputs))
    for tensor in side.tensors:
        node = side.nodes[tensor]
        if (
            (node.status and not side.uses[tensor])
            or (tensor in linked and node.kind in ("saved", "value"))
            or (node.kind == "output" and not keep_outputs)
        ):
            side.leave_out(tensor)
    if not graph.directed:
        neighbours = graph.consumers()
        side.inputs = [(*sources, *neighbours[node]) for node, sources in enumerate(side.inputs)]


def same_computation(first: Side, a: int, second: Side, b: int) -> bool:
    """Whether two ops of one family do the same, as far as the two files can tell."""
    names = first.nodes[a].op or "", second.nodes[b].op or ""
    if first.calls and all("::" in name for name in names):
        return {*names} == {"aten::dropout", "aten::native_dropout"}
    # torch chooses a kernel, but the author chooses a class, such as `Dropout2d`.
    if all(name[:1].isupper() and name == ops.stem(name) for name in names):
        return names[0].lower() == names[1].lower()
    if len(set(map(ops.dimensions, names)) - {""}) > 1:
        return False
    return _may_be(first, a, second, b) and _may_be(second, b, first, a)


def _may_be(side: Side, node: int, other_side: Side, other: int) -> bool:
    op = side.nodes[node].op or ""
    labels = ops.label(op), ops.label(other_side.nodes[other].op or "")
    if labels == ("Mul", "Dropout"):
        return may_be_dropout(side, node)
    if labels == ("Conv", "ConvTranspose"):
        return ops.stem(op) in ("Convolution", "ConvNd", "ConvolutionOverrideable")
    # Only the rest of its graph tells whether a threshold is an old ReLU.
    return labels[0] != "Threshold" or side.layers.label(node) == other_side.layers.label(other)


def may_be_dropout(side: Side, mul: int) -> bool:
    """A CPU runs dropout as a product with a mask of the result's size, which needs no gradient."""
    node = side.nodes[mul]
    if len(side.inputs[mul]) != 1:
        return False
    if side.layers.label(mul) == "Dropout":
        return True
    if "other" in dict(node.attrs) or 0 < (node.saved_bytes or 0) < 2 * node.elements:
        return False
    if node.device is not None:
        return not node.device.startswith("cuda")
    return not any(op.startswith(_CUDA_KERNELS) for op in side.op_counts)
