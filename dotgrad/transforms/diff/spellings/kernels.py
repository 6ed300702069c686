"""Spellings of single kernels: copies, biases, linear layers, RMS norms and recurrent modules."""

from __future__ import annotations

from dotgrad.layers import Layer
from dotgrad.layers.attention import Port
from dotgrad.model import ops
from dotgrad.model.node import Node
from dotgrad.transforms.diff.side import Side

RECURRENT = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell")

_RMS_NORM = ["Pow", "Mean", "Add", "Rsqrt", "Mul"]


def drop_copies(side: Side, *, everywhere: bool) -> None:
    """Whether `reshape` and `contiguous` copy depends on the layout that a kernel chose."""
    if side.has("Clone"):
        hosts = side.spelled(lambda op: everywhere or ops.family(op) == "Reshape")
        _skip_first_input(side, hosts, "Clone")


def drop_expanded_biases(side: Side) -> None:
    if side.has("Expand"):
        _skip_first_input(side, side.of_family("Addmm"), "Expand")


def _skip_first_input(side: Side, hosts: list[int], family: str) -> None:
    for host in hosts:
        for part in side.inputs[host][:1]:
            if side.is_private(part, family) and part != host:
                side.absorb(host, [part], side.ports(part) + side.ports(host)[1:])


def rename_old_transposes(side: Side) -> None:
    """Before `T` had a node of its own, a linear layer's weight went through `Transpose`."""
    if "TransposeBackward" in side.vocabulary and not side.has("T"):
        for node in side.of_family("Transpose"):
            if [len(side.nodes[x].shape or ()) for x in side.inputs[node]] == [2]:
                side.nodes[node] = side.nodes[node]._replace(op="TBackward")


def fuse_biases(side: Side) -> None:
    """`Add(Conv, View(bias))` and `Add(Mm, bias)` become the one op that takes a bias."""
    for add in side.of_family("Add") if side.has("Conv", "Mm") else ():
        if len(side.inputs[add]) != 2 or not side.is_unordered(add):
            continue
        for at in (0, 1):
            product, bias = side.inputs[add][at], side.inputs[add][1 - at]
            if side.is_private(product, "Conv") and side.is_private(bias, "Reshape"):
                if _fuse_convolution(side, add, product, bias):
                    break
            elif side.is_vector(bias) and _fuse_product(side, add, product, (add, 1 - at)):
                break


def _fuse_convolution(side: Side, add: int, conv: int, view: int) -> bool:
    operands, bias = side.inputs[conv], side.inputs[view]
    if [side.is_vector(node) for node in (*operands, *bias)] != [False] * len(operands) + [True]:
        return False
    (size,) = side.nodes[bias[-1]].shape or ()
    if not any(size in (side.nodes[operand].shape or ())[:2] for operand in operands[-1:]):
        return False
    # The bias must run along the channels.
    axes, rank = side.nodes[view].shape or (), len(side.nodes[conv].shape or ())
    if side.has_calls and axes[1 - rank :] != (size, *[1] * (rank - 2)):
        return False
    side.nodes[add] = side.nodes[conv]
    side.absorb(add, [conv, view], side.ports(conv) + side.ports(view))
    return True


def _fuse_product(side: Side, add: int, product: int, bias: Port) -> bool:
    # For a batch, `matmul` puts a view of its own between the product and the bias.
    is_batched = ops.stem(side.nodes[product].op or "") == "UnsafeView"
    mm = next(iter(side.inputs[product]), product) if is_batched else product
    if not side.is_private(product) or not side.is_private(mm, "Mm"):
        return False
    side.nodes[mm] = side.nodes[mm]._replace(op="AddmmBackward0", attrs=(), device=None)
    side.absorb(mm, [], [bias, *side.ports(mm)])
    side.nodes[add] = side.nodes[product]
    side.absorb(add, [product], side.ports(product))
    return True


def fuse_linears(side: Side) -> None:
    """`View(Addmm(bias, View(x), T(weight)))` becomes `Linear(x, weight, bias)`, as on MPS."""
    layers = side.layers_as_stored
    for product in side.of_family("Addmm") + side.of_family("Mm"):
        data = side.ports(product)
        if not data or any(value != "1" for _, value in side.nodes[product].attrs):
            continue
        parts: list[int] = []
        weight = _past(side, data.pop(), "T", parts)
        if not parts:
            continue
        has_bias = data and side.source(data[0]) in layers.weights.carried
        bias = [data.pop(0)] if has_bias and side.family(product) == "Addmm" else []
        if len(data) > 1:
            continue
        host = _onward(side, product, "Reshape", parts)
        data = [_past(side, port, "Reshape", parts) if host != product else port for port in data]
        side.nodes[host] = side.nodes[host]._replace(op="LinearBackward0", attrs=())
        side.absorb(host, parts, [*data, weight, *bias])


def _past(side: Side, port: Port, family: str, parts: list[int]) -> Port:
    """The edge before the op that feeds this one, if that is of the family. It joins `parts`."""
    op = side.source(port)
    if not side.is_private(op, family) or len(side.inputs[op]) != 1:
        return port
    parts.append(op)
    return op, 0


def _onward(side: Side, op: int, family: str, parts: list[int]) -> int:
    """The op's one consumer, if that is of the family and from the same line; or else the op."""
    user = side.only_user(op)
    if (
        user is None
        or side.family(user) != family
        or side.nodes[user].source != side.nodes[op].source
    ):
        return op
    parts.append(op)
    return user


def fuse_rms_norm(side: Side, layer: Layer) -> None:
    """The ops that `F.rms_norm` runs where it has no kernel become that kernel."""
    steps = side.layers_as_stored.steps(layer)
    if [side.family(op).partition("/")[0] for op in steps] not in (_RMS_NORM, [*_RMS_NORM, "Mul"]):
        return
    square, mean, add = (side.nodes[op] for op in steps[:3])
    last = str(len(square.shape or ()) - 1)
    is_plain = (
        all(side.family(op) == "Cast" for op in layer.ops if op not in steps)
        and mean.arguments.get("dim", "-1").strip("(,)") in ("-1", last)
        and mean.arguments.get("keepdim") != "False"
        and add.arguments.get("alpha", "1") == "1"
        and not add.constants
    )
    if not is_plain:
        return
    ports = [port for op in layer.ops for port in side.ports(op)]
    taken = {side.source(port): port for port in ports if side.source(port) not in layer.ops}
    *parts, host = layer.ops
    # In half precision torch computes in float32, between two casts.
    cast = side.inputs[steps[0]][0]
    is_cast = cast in taken and side.family(cast) == "Cast" and side.uses[cast] == 2
    if is_cast and (result := _onward(side, host, "Cast", parts)) != host:
        parts, host, taken[cast] = [cast, *parts], result, (cast, 0)
    attrs = tuple(("eps", value) for name, value in add.attrs if name == "other")
    op, axis = (
        ("aten::rms_norm", [("dim", last)]) if side.has_calls else ("FusedRmsNormBackward0", [])
    )
    side.nodes[host] = side.nodes[host]._replace(op=op, attrs=(*axis, *attrs))
    side.absorb(host, parts, list(taken.values()))


def fuse_calls(side: Side, modules: set[str]) -> None:
    """Make one op of each call of these modules."""
    calls: dict[tuple[str, int | None], list[int]] = {}
    for index, node in enumerate(side.nodes):
        if node.kind == "op" and node.module is not None and node.module in modules:
            calls.setdefault((node.module, node.call), []).append(index)
    for (module, call), members in calls.items():
        side.contract(members, Node("op", side.graph.classes[module], module=module, call=call))
        side.fused_calls.add(members[-1])
