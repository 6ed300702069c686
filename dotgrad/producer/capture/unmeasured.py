"""Noting in a measured graph what its forward part would be if its inputs needed no gradient."""

from __future__ import annotations

import copy
from collections.abc import Collection

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import UnmeasuredPart
from dotgrad.model.unmeasured import before_training
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.forward import ForwardPart
from dotgrad.producer.capture.reach import Reach


def add_unmeasured_part(draft: GraphDraft, inputs: Collection[str]) -> None:
    """`inputs` are the names of those that were made to need a gradient."""
    graph, flow = draft.builder.build(keep_order=True), draft.trace.flow if draft.trace else None
    leaves = {
        node.name: index
        for index, node in enumerate(graph.nodes)
        if node.kind == "leaf" and node.role == "input" and node.name and node.name in inputs
    }
    if not (flow and draft.shown and leaves):
        return
    plain = _without(draft, before_training(graph, leaves))
    probed = {
        value: leaves[value.passed_as[1]]
        for value in flow.inputs
        if value.passed_as and value.passed_as[1] in leaves
    }
    shown = ForwardPart(plain, Reach(flow, plain.walk), probed).add()
    count, found = len(graph.nodes), plain.builder.graph
    added = sorted((index, key) for key, index in shown.items() if index >= count)
    # What an extension made of an input is shown by no call, so an input stands for it.
    places, first = draft.shown | probed, min(leaves.values())
    graph.unmeasured = UnmeasuredPart(
        tuple(leaves),
        found.nodes[count:],
        [places.get(key, first) for _, key in added],
        [
            link._replace(label=None).renumbered(lambda at: at if at < count else ~(at - count))
            for link in found.links
        ],
    )


def _without(draft: GraphDraft, gone: set[int]) -> GraphDraft:
    """A draft with the same numbers and no links, for which these nodes are not autograd's."""
    plain = copy.copy(draft)
    plain.timer, plain.builder = None, GraphBuilder()
    for node in draft.builder.graph.nodes:
        plain.builder.add(node)
    plain.walk = draft.walk.without(lambda live: draft.index_of(live) in gone)
    plain.walk.leaves = {
        key: leaf for key, leaf in draft.walk.leaves.items() if draft.leaves[key] not in gone
    }
    plain.tensors = {at: tensor for at, tensor in draft.tensors.items() if at not in gone}
    for output in draft.builder.graph.outputs:
        if gone.issuperset(draft.builder.graph.inputs[output]):
            plain.tensors[output] = draft.tensors[output].detach()
    return plain
