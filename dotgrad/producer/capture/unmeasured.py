"""Noting in a measured graph what its forward part would be if its inputs needed no gradient."""

from __future__ import annotations

import copy
from collections.abc import Collection

from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import UnmeasuredPart
from dotgrad.model.unmeasured import before_training
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.forward import ForwardPart
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.slots import main_node
from dotgrad.producer.capture.walk import AutogradGraph


def add_unmeasured_part(draft: GraphDraft, inputs: Collection[str]) -> None:
    """`inputs` are the names of those that were made to need a gradient."""
    graph, reach = draft.builder.build(keep_order=True), draft.reach
    leaves = {
        node.name: index
        for index, node in enumerate(graph.nodes)
        if node.kind == "leaf" and node.role == "input" and node.name and node.name in inputs
    }
    if reach is None or not leaves:
        return
    plain = _without(draft, before_training(graph, leaves))
    probed = {
        value: leaves[value.passed_as[1]]
        for value in reach.flow.inputs
        if value.passed_as and value.passed_as[1] in leaves
    }
    shown = ForwardPart(plain, Reach(reach.flow, plain.walk), probed).add()
    count, found = len(graph.nodes), plain.builder.graph
    added = sorted((index, key) for key, index in shown.items() if index >= count)
    graded = {call: draft.ops[main_node(nodes)] for call, nodes in reach.nodes.items()}
    # What an extension made of an input is shown by no call, so an input stands for it.
    places, first = draft.shown | graded | probed, min(leaves.values())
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
    plain.walk = _walk_without(draft, gone)
    plain.tensors = {at: tensor for at, tensor in draft.tensors.items() if at not in gone}
    for output in draft.builder.graph.outputs:
        if gone.issuperset(draft.builder.graph.inputs[output]):
            plain.tensors[output] = draft.tensors[output].detach()
    return plain


def _walk_without(draft: GraphDraft, gone: set[int]) -> AutogradGraph:
    def kept(live: LiveNode | None) -> LiveNode | None:
        return None if live is None or draft.index_of(live) in gone else live

    walk = copy.copy(draft.walk)
    walk.ops = {
        live: tuple((kept(source), result) for source, result in inputs)
        for live, inputs in walk.ops.items()
        if draft.ops[live] not in gone
    }
    walk.leaves = {key: leaf for key, leaf in walk.leaves.items() if draft.leaves[key] not in gone}
    return walk
