"""The rules that make one op of several. Each keeps the spelling with the fewest ops."""

from __future__ import annotations

import re
from collections.abc import Callable

from dotgrad.layers import Layer
from dotgrad.layers.attention import Port, read_attention
from dotgrad.model import ops
from dotgrad.model.node import Node
from dotgrad.model.paths import reached
from dotgrad.transforms.diff.side import Side

# The names of the nodes that C++ code makes. That of a Python `Function` has no number.
_AUTOGRAD_NODE = re.compile("Backward[0-9]+$|CppNode")
_RMS_NORM = ["Pow", "Mean", "Add", "Rsqrt", "Mul"]
_UNSCALED = ("alpha", "1"), ("beta", "1")


def drop_copies(side: Side, *, everywhere: bool) -> None:
    """Absorbs the copies that depend on a kernel's layout, and old torch's expand of a bias."""
    families = {*map(ops.family, side.op_counts)}
    for family, hosts in (
        ("Clone", families if everywhere else ["Reshape"]),
        ("Expand", ["Addmm"]),
    ):
        for host in side.of_family(*hosts) if family in families else ():
            for part in side.inputs[host][:1]:
                if side.is_private(part, family) and part != host:
                    side.absorb(host, [part])


def drop_detaches(side: Side) -> None:
    """`detach` computes nothing. It becomes a mark on the edges that it stops."""
    for detach in side.of_family("Detach"):
        if len(side.inputs[detach]) != 1:
            continue
        stop = side.detail((detach, 0))._replace(label="detach", forward=True)
        for user in side.users_of([detach]):
            for port in side.ports(user):
                if side.source(port) == detach:
                    side.details[port] = stop._replace(slot=side.detail(port).slot)
            side.redirect(user, [detach], side.inputs[detach][0])
        side.leave_out(detach)
        side.explained.add(detach)


def hide_extensions(side: Side) -> None:
    """An extension's ops make no torch call, so a file has them only if they need a gradient.

    Where only `--grads` made them need one, the other file has just their result, as an input.
    """
    unseen = [op for op, node in enumerate(side.nodes) if _AUTOGRAD_NODE.search(node.op or "")]
    hidden = [op for op in unseen if not side.needs_gradient(op)]
    behind = set(reached(hidden, side.inputs.__getitem__))
    for op in hidden:
        side.set_inputs(op, [])
        side.nodes[op] = Node("value", shape=side.nodes[op].shape, role="input")
    side.tensors += hidden
    side.explained.update(hidden)
    for node in behind.difference(reached(side.graph.outputs, side.inputs.__getitem__)):
        if side.nodes[node].role != "input" or not side.nodes[node].name:
            side.leave_out(node)


def rename_old_transposes(side: Side) -> None:
    """Before `T` had a node of its own, a linear layer's weight went through `Transpose`."""
    if "TransposeBackward" in side.op_counts and not side.of_family("T"):
        for node in side.of_family("Transpose"):
            if [len(side.nodes[x].shape or ()) for x in side.inputs[node]] == [2]:
                side.nodes[node] = side.nodes[node]._replace(op="TBackward")


def fuse_biases(side: Side) -> None:
    """A vector that is added to a convolution or a product becomes an operand of that op."""
    has_products = side.calls or not {"Conv", "Mm"}.isdisjoint(map(ops.family, side.op_counts))
    for add in side.of_family("Add") if has_products else ():
        ports = side.ports(add)
        if len(ports) == 2 and side.is_unordered(add) and not _fuse_bias(side, add, *ports):
            _fuse_bias(side, add, *reversed(ports))


def _fuse_bias(side: Side, add: int, result: Port, bias: Port) -> bool:
    product, vector = side.source(result), side.source(bias)
    node, parts, ports = side.nodes[product], [product], [result, bias]
    if side.is_private(product, "Conv") and side.is_private(vector, "Reshape"):
        if not _is_channel_bias(side, product, vector):
            return False
        parts.append(vector)
    elif not (_is_vector(side, vector) and side.uses[product] == 1):
        return False
    elif not side.calls:
        # For a batch, `matmul` puts a view of its own between the product and the bias.
        is_batched = ops.stem(node.op or "") == "UnsafeView"
        mm = next(iter(side.inputs[product]), product) if is_batched else product
        if not side.is_private(mm, "Mm"):
            return False
        side.nodes[mm] = side.nodes[mm]._replace(op="AddmmBackward0", attrs=(), device=None)
        side.absorb(mm, [], [bias, *side.ports(mm)])
        node, ports = side.nodes[product], [result]
    elif len(side.inputs[product]) != 2 or node.constants:
        return False
    elif node.op == "aten::matmul" and node.shape == side.nodes[add].shape:
        node, ports = node._replace(op="aten::addmm", defaults=_UNSCALED), [bias, result]
    elif node.op != "aten::linear" or node.attrs:
        return False
    side.nodes[add] = node
    side.absorb(add, parts, ports)
    return True


def _is_channel_bias(side: Side, conv: int, view: int) -> bool:
    """Whether the view holds one value for each channel of a convolution that has no bias."""
    operands, bias = side.inputs[conv], side.inputs[view]
    if [_is_vector(side, x) for x in (*operands, *bias)] != [False] * len(operands) + [True]:
        return False
    (size,) = side.nodes[bias[-1]].shape or ()
    axes, rank = side.nodes[view].shape or (), len(side.nodes[conv].shape or ())
    is_along_channels = not side.calls or axes[1 - rank :] == (size, *[1] * (rank - 2))
    return is_along_channels and any(size in (side.nodes[x].shape or ())[:2] for x in operands[-1:])


def _is_vector(side: Side, index: int) -> bool:
    node = side.nodes[index]
    return (node.kind == "leaf" or node.is_parameter) and len(node.shape or ()) == 1


def fuse_linear_calls(side: Side) -> None:
    """`x @ weight.T` becomes `F.linear(x, weight)`."""
    for product in side.of_family("Matmul", "Addmm"):
        node, ports = side.nodes[product], side.ports(product)
        if node.attrs or node.constants or len(ports) < 2:
            continue
        *bias, data, weight = ports
        turned = side.source(weight)
        if side.is_private(turned, "Transpose") and len(side.nodes[turned].shape or ()) == 2:
            side.nodes[product] = node._replace(op="aten::linear", defaults=())
            side.absorb(product, [turned], [data, weight, *bias])


def fuse_linear_ops(side: Side) -> None:
    """`View(Addmm(bias, View(x), T(weight)))` becomes `Linear(x, weight, bias)`, as on MPS."""

    def feeding(ports: list[Port], family: str) -> list[int]:
        sources = map(side.source, ports)
        return [op for op in sources if side.is_private(op, family) and len(side.inputs[op]) == 1]

    weights = side.layers_as_stored.weights.carried
    for product in side.of_family("Addmm", "Mm"):
        ports = side.ports(product)
        data, parts = ports[:-1], feeding(ports[-1:], "T")
        has_bias = data and side.source(data[0]) in weights and side.family(product) == "Addmm"
        bias = [data.pop(0)] if has_bias else []
        if not parts or len(data) > 1 or any(x != "1" for _, x in side.nodes[product].attrs):
            continue
        if (host := _next_on_line(side, product, "Reshape")) != product:
            parts += [product, *feeding(data, "Reshape")]
        side.nodes[host] = side.nodes[host]._replace(op="LinearBackward0", attrs=())
        side.absorb(host, parts, [*data, ports[-1], *bias])


def _next_on_line(side: Side, op: int, family: str) -> int:
    """The op's one consumer, if that is of the family and from the same line; or else the op."""
    user = min(side.users_of([op]), default=op) if side.uses[op] == 1 else op
    is_near = side.nodes[user].source == side.nodes[op].source
    return user if is_near and side.family(user) == family else op


def fuse_losses(side: Side) -> None:
    """`F.nll_loss(x.log_softmax(1), target)` becomes `F.cross_entropy(x, target)`."""
    for loss in side.of_family("NLLLoss"):
        for op in side.inputs[loss][:1]:
            if side.is_private(op, "LogSoftmax") and side.nodes[op].attrs == (("dim", "1"),):
                node = side.nodes[loss]
                defaults = (*(node.defaults or ()), ("label_smoothing", "0"))
                side.nodes[loss] = node._replace(op="aten::cross_entropy", defaults=defaults)
                side.absorb(loss, [op])


def rename_global_pools(side: Side) -> None:
    """Average pooling to a size of 1 becomes the mean over those axes."""
    for count in (1, 2, 3):
        for pool in side.of_family(f"AdaptiveAvgPool{count}D"):
            shape = side.nodes[pool].shape or ()
            axes = tuple(range(len(shape)))[-count:]
            if all(shape[axis] == 1 for axis in axes):
                attrs = ("dim", str(axes[0] if len(axes) == 1 else axes)), ("keepdim", "True")
                side.nodes[pool] = side.nodes[pool]._replace(op="aten::mean", attrs=attrs)
                side.absorb(pool, [])


def fuse_rms_norms(side: Side) -> None:
    """The ops that `F.rms_norm` runs where it has no kernel become that kernel."""
    for layer in _layers(side, "RMSNorm", "Rsqrt"):
        steps = side.layers_as_stored.steps(layer)
        families = [side.family(op).partition("/")[0] for op in steps]
        if families not in (_RMS_NORM, [*_RMS_NORM, "Mul"]):
            continue
        square, mean, add = (side.nodes[op] for op in steps[:3])
        last = str(len(square.shape or ()) - 1)
        # The kernel computes the mean square in float32 at least, also for a half-precision input.
        dtypes = {side.nodes[op].dtype for op in layer.ops if steps[0] <= op <= steps[3]}
        if not (
            all(side.family(op) == "Cast" for op in layer.ops if op not in steps)
            and dtypes.isdisjoint(("float16", "bfloat16"))
            and mean.arguments.get("dim", "-1").strip("(,)") in ("-1", last)
            and mean.arguments.get("keepdim") != "False"
            and add.arguments.get("alpha", "1") == "1"
            and not add.constants
        ):
            continue
        *parts, host = layer.ops
        # In half precision torch computes in float32, between two casts.
        cast = side.inputs[steps[0]][0]
        is_cast = cast not in parts and side.family(cast) == "Cast" and side.uses[cast] == 2
        if is_cast and (result := _next_on_line(side, host, "Cast")) != host:
            parts, host = [cast, *parts, host], result
        attrs = [("dim", last)] if side.calls else []
        attrs += [("eps", value) for name, value in add.attrs if name == "other"]
        op = "aten::rms_norm" if side.calls else "FusedRmsNormBackward0"
        side.nodes[host] = side.nodes[host]._replace(op=op, attrs=tuple(attrs))
        side.absorb(host, parts, side.ports_into(layer.ops))


def fuse_attention(side: Side, by_hand: bool) -> None:
    """Each kernel becomes one op with its settings, and with `by_hand` so does the formula."""
    lasts = side.of_family("Attention")
    for layer in _layers(side, "Attention", "Softmax") if by_hand else ():
        is_torchs = any(ops.stem(side.nodes[op].op or "") == "SafeSoftmax" for op in layer.ops)
        if side.family(layer.main) != "Attention" and (side.has_flow or is_torchs):
            lasts.append(side.layers_as_stored.result(layer))
    mask_users: dict[int, int] = {}
    for found in filter(None, [read_attention(side.layers_as_stored.wiring, op) for op in lasts]):
        side.nodes[found.result] = side.nodes[found.result]._replace(
            op="aten::scaled_dot_product_attention",
            attrs=tuple(sorted(found.settings.items())),
            constants=(("mask", found.mask),) if found.mask else (),
            defaults=() if side.calls else None,  # An op may have settings that its file lacks.
            device=None,
        )
        side.absorb(found.result, found.parts, found.operands)
        mask_users |= dict.fromkeys(found.mask_ops, found.result)
    for op, user in sorted(mask_users.items(), reverse=True):
        if not any(op in side.inputs[each] for each in side.users_of([op]) | {user}):
            side.absorb(user, [op])


def _layers(side: Side, kind: str, family: str) -> list[Layer]:
    """The layers of a type. Finding them is slow, so it waits for an op of their `family`."""
    grouped = side.layers_as_stored.grouped if side.of_family(family) else {}
    return [layer for op, layer in grouped.items() if op == layer.main and layer.type == kind]


# Each with the ops whose numbers must differ between the graphs for it to run.
FOR_CALLS: list[tuple[set[str], Callable[[Side], None]]] = [
    ({"Add"}, fuse_biases),
    ({"Linear"}, fuse_linear_calls),
    ({"CrossEntropy"}, fuse_losses),
    ({"AdaptiveAvgPool", "Mean"}, rename_global_pools),
]
