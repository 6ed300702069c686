"""Calls in a row that one other call can replace.

x @ weight.T + bias                         F.linear(x, weight, bias)
F.nll_loss(x.log_softmax(1), target)        F.cross_entropy(x, target)
"""

from __future__ import annotations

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
        side.uses[source] += side.uses[detach] - 1
        side.set_aside([detach])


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
