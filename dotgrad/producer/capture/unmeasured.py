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
    graph, measured = draft.builder.build(keep_order=True), draft.forward_part
    leaves = (node for node in graph.nodes if node.kind == "leaf" and node.role == "input")
    names = tuple(node.name for node in leaves if node.name and node.name in inputs)
    if measured is None or not names:
        return
    plain = _without(draft, before_training(graph, names))
    flow = measured.reach.flow
    probed = {value for value in flow.inputs if value.passed_as and value.passed_as[1] in names}
    part = ForwardPart(plain, Reach(flow, plain.walk), probed)
    part.add()
    count, places, found = len(graph.nodes), part.places_in(measured), plain.builder.graph
    links = (
        link.renumbered(lambda at: at if at < count else ~(at - count)) for link in found.links
    )
    graph.unmeasured = UnmeasuredPart(
        names,
        found.nodes[count:],
        [places[index] for index in range(count, len(found.nodes))],
        [link._replace(label=None) for link in links],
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
