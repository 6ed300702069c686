"""Calls in a row that one other call can replace.

x @ weight.T + bias                         F.linear(x, weight, bias)
F.nll_loss(x.log_softmax(1), target)        F.cross_entropy(x, target)
"""

from __future__ import annotations

import re

from dotgrad.transforms.diff.side import Side


def drop_detaches(side: Side) -> None:
    """`detach` computes nothing. It becomes a mark on the edges that it stops."""
    for detach in side.of_family("Detach"):
        if len(side.inputs[detach]) != 1:
            continue
        source, stop = side.inputs[detach][0], side.detail((detach, 0))
        for user in side.users_of([detach]):
            for port in side.ports(user):
                if side.source(port) == detach:
                    slot = side.detail(port).slot
                    side.details[port] = stop._replace(slot=slot, label="detach", forward=True)
            side.redirect(user, [detach], source)
        side.set_aside([detach])


def fuse_biases(side: Side) -> None:
    """A vector that is added to a product becomes the product's operand."""
    for add in side.of_family("Add"):
        ports = side.ports(add)
        for ours, bias in (
            (ports, ports[::-1]) if len(ports) == 2 and side.is_unordered(add) else ()
        ):
            product = side.source(ours)
            node, factors = side.nodes[product], side.ports(product)
            is_plain = side.is_private(product) and len(factors) == 2 and not node.constants
            if not (is_plain and side.is_vector(side.source(bias))):
                continue
            if node.op == "aten::linear" and not node.attrs:
                side.nodes[add], operands = node, [*factors, bias]
            elif node.op == "aten::matmul" and node.shape == side.nodes[add].shape:
                side.nodes[add], operands = node._replace(op="aten::addmm"), [bias, *factors]
            else:
                continue
            side.absorb(add, [product], operands)
            break


def fuse_linears(side: Side) -> None:
    for product in side.spelled(lambda op: op in ("aten::matmul", "aten::addmm")):
        node, ports = side.nodes[product], side.ports(product)
        if node.attrs or node.constants or len(ports) < 2:
            continue
        *bias, data, weight = ports
        turned = side.source(weight)
        if side.is_private(turned, "Transpose") and len(side.nodes[turned].shape or ()) == 2:
            side.nodes[product] = node._replace(op="aten::linear", defaults=())
            side.absorb(product, [turned], [data, *side.ports(turned), *bias])


def fuse_losses(side: Side) -> None:
    for loss in side.spelled(lambda op: op == "aten::nll_loss"):
        for scores in side.inputs[loss][:1]:
            if side.is_private(scores, "LogSoftmax") and side.nodes[scores].attrs == (
                ("dim", "1"),
            ):
                side.nodes[loss] = side.nodes[loss]._replace(op="aten::cross_entropy")
                side.absorb(loss, [scores], side.ports(scores) + side.ports(loss)[1:])


def rename_global_pools(side: Side) -> None:
    """Pooling to a size of 1 is the mean over those axes."""
    for pool in side.spelled(lambda op: bool(re.fullmatch("aten::adaptive_avg_pool[123]d", op))):
        node = side.nodes[pool]
        shape = node.shape or ()
        axes = tuple(range(len(shape)))[-int((node.op or "")[-2]) :]
        if all(shape[axis] == 1 for axis in axes):
            attrs = ("dim", str(axes[0] if len(axes) == 1 else axes)), ("keepdim", "True")
            side.nodes[pool] = node._replace(op="aten::mean", attrs=attrs)
            side.absorb(pool, [], side.ports(pool))
