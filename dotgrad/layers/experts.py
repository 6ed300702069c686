"""Finds mixtures of experts, whether they are written as a loop or as grouped products.

    Linear to 16 scores → … → Topk        the router
    Index → weights of 16 experts → …     the experts, up to the sum of their results

The weights are those of a list of 16 modules, or tensors with 16 matrices each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from dotgrad.layers import Layers
from dotgrad.model import ops
from dotgrad.model.names import by_module, common_module, lineage, without_digits
from dotgrad.model.paths import reached

# The experts are in one of this many modules around their router.
_LEVELS_UP = 3
_LONGEST_ROUTER = 64

# The length of each list of modules, by its path and by theirs without the numbers.
_Lists = Counter[tuple[str, str]]


class Mixture(NamedTuple):
    """`router` and `experts` are ops. Each token goes to `chosen` of `total` experts."""

    router: list[int]
    experts: list[int]
    router_module: str
    experts_module: str
    chosen: int
    total: int


def mixtures_in(layers: Layers) -> list[Mixture]:
    graph = layers.graph
    choices: dict[int, list[int]] = {}
    for choice in layers.wiring.labelled(("Topk", "Argmax", "Max")):
        if (scores := _scoring_op(layers, choice)) is not None:
            choices.setdefault(scores, []).append(choice)
    if not choices:
        return []
    paths = (node.name if node.is_parameter else node.module for node in graph.nodes)
    members = by_module(enumerate(paths))
    lists = Counter((module.rpartition(".")[0], without_digits(module)) for module in graph.classes)
    found: list[Mixture] = []
    for scores, own in choices.items():  # Groups of experts are chosen before the experts are.
        tried = (_mixture(layers, members, lists, scores, choice) for choice in reversed(own))
        found += islice(filter(None, tried), 1)
    return found


def _width(layers: Layers, node: int) -> int | None:
    return (layers.graph.nodes[node].shape or (None,))[-1]


def _scoring_op(layers: Layers, choice: int) -> int | None:
    """The product with weights that gives one score for each thing to choose from."""
    inputs = layers.graph.inputs
    for op in islice(reached([choice], inputs.__getitem__), _LONGEST_ROUTER):
        if op in layers.weights.of and ops.category(layers.wiring.names[op] or "") == "linear":
            return op if _width(layers, op) == _width(layers, inputs[choice][0]) else None
    return None


def _picks_experts(layers: Layers, choice: int, leading: set[int]) -> bool:
    """Whether `choice` selects among the experts. `leading` are they and the ops before them.

    A `max` may only steady a softmax, an `argmax` may be a metric, and a `topk` may pick tokens.
    """
    graph, node = layers.graph, layers.graph.nodes[choice]
    if layers.wiring.labels[choice] == "Topk":
        return (node.shape or ())[:-1] == (graph.nodes[graph.inputs[choice][0]].shape or ())[:-1]
    return any(
        node.is_discrete or graph.detail(op, at).result or graph.nodes[op].is_discrete
        for op in leading
        for at, source in enumerate(graph.inputs[op])
        if source == choice
    )


def _expert_weights(
    layers: Layers, inside: list[int], lists: _Lists, holder: str, count: int
) -> dict[int, str]:
    """The parameters of `count` experts inside a module, each with the module that holds all."""
    nodes, found = layers.graph.nodes, {}
    owners = {leaf: nodes[leaf].owner or "" for leaf in inside if nodes[leaf].is_parameter}
    for leaf, owner in owners.items():
        for module in lineage(nodes[leaf].name or "")[len(lineage(holder)) : -1]:
            if lists[outer := module.rpartition(".")[0], without_digits(module)] == count:
                found[leaf] = outer
        if len(shape := nodes[leaf].shape or ()) == 3 and shape[0] == count:
            found[leaf] = owner
    modules = set(found.values()) - {holder}  # Their biases may be stacked as well.
    return {leaf: owner for leaf, owner in owners.items() if owner in modules} | found


def _mixture(
    layers: Layers, members: dict[str, list[int]], lists: _Lists, scores: int, choice: int
) -> Mixture | None:
    """`members` has the nodes inside each module."""
    nodes, inputs, wiring = layers.graph.nodes, layers.graph.inputs, layers.wiring
    count, gate = _width(layers, scores) or 0, nodes[scores].module or ""
    for holder in ["", *lineage(gate)][::-1][:_LEVELS_UP] if count > 1 else ():
        if weights := _expert_weights(layers, members[holder], lists, holder, count):
            break
    else:
        return None
    inside = {op for op in members[holder] if nodes[op].kind == "op"}

    def ancestors(start: Iterable[int], is_allowed: Callable[[int], bool]) -> set[int]:
        return set(reached(start, lambda op: filter(is_allowed, inside.intersection(inputs[op]))))

    before = ancestors([scores], lambda _: True) - set(layers.layer(scores).ops)
    router = ancestors([choice], lambda op: op not in before)
    earlier = sorted(router)
    routed, foreign, carried = set[int](), set[int](), layers.weights.carried
    for op in sorted(inside - before - router):
        own = layers.weights.of.get(op, ())
        data = {x for x in inputs[op] if x not in carried and x not in wiring.constants}
        is_chosen = not routed.isdisjoint(inputs[op])
        # The experts end where a shared expert or the residual stream is added.
        is_joined = wiring.labels[op] == "Add" and is_chosen and not data <= routed | router
        if is_joined or any(leaf not in weights for leaf in own) or not foreign.isdisjoint(data):
            foreign.add(op)
        elif own or is_chosen:
            routed.add(op)
        elif not router.isdisjoint(inputs[op]):
            is_weighting = data <= router and (op in wiring.moves or not nodes[op].is_discrete)
            (router if is_weighting else routed).add(op)
    router = ancestors(router, lambda op: op not in before)
    experts = ancestors(routed, lambda op: op not in before and op not in router)
    leading = ancestors(experts, lambda op: op not in before)
    if experts.isdisjoint(layers.weights.of) or not _picks_experts(layers, choice, leading):
        return None
    # Without `topk`, a router takes the maximum again for each further expert.
    maxima = [op for op in earlier if wiring.labels[op] == wiring.labels[choice]]
    picks = (_picks_experts(layers, op, leading) for op in maxima)
    chosen = _width(layers, choice) if wiring.labels[choice] == "Topk" else sum(picks)
    module = common_module(weights.values())
    return Mixture(sorted(router), sorted(experts), gate, module, chosen or 1, count)
