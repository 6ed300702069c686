"""Finds LoRA adapters that only one of the graphs has.

q_proj(x)        q_proj.base_layer(x) + scale * lora_B(lora_A(x))
"""

from __future__ import annotations

import re
from typing import NamedTuple

from dotgrad.base.wording import listed
from dotgrad.layers import Layer, Layers, layers_of
from dotgrad.model.diff import Difference
from dotgrad.model.graph import Graph
from dotgrad.model.names import lineage, sorted_span_name
from dotgrad.model.paths import reached
from dotgrad.transforms.diff.names import parameter_names, with_paths
from dotgrad.transforms.diff.places import Places
from dotgrad.transforms.diff.side import Side

_BLOCK = re.compile(r"(.*(?<![^.])[0-9]+)\.(.+)")


class Adapter(NamedTuple):
    """One LoRA adapter.

    Attributes:
        nodes: Its ops and parameters, and last the layer's result.
        base: What the adapter is added to, if that is in the graph.
    """

    module: str
    rank: int
    nodes: list[int]
    base: int | None


def find(graph: Graph, other: Graph) -> tuple[Graph, list[Adapter]]:
    """The graph with its adapted layers named as in `other`, and the adapters only it has."""
    names, theirs = parameter_names(graph), parameter_names(other)
    bare = {name.rpartition(".")[0] for name in theirs - names}
    bare |= {name.removesuffix(".weight") for name in theirs if name.endswith(".weight")}
    if bare.isdisjoint(module for name in names - theirs for module in ("", *lineage(name))):
        return graph, []
    layers = layers_of(graph)
    found = [
        adapter
        for op, layer in layers.grouped.items()
        if op == layer.main and layer.type == "LoRA" and layers.name(layer) in bare
        if (adapter := _adapter(layers, layer))
        and theirs.isdisjoint(graph.nodes[node].name for node in adapter.nodes)
    ]
    found.sort(key=lambda adapter: adapter.nodes[-1])
    modules = {adapter.module for adapter in found}
    renamed: dict[str, str] = {}
    for name in names - theirs:
        holder, _, role = name.rpartition(".")
        if (module := holder.rpartition(".")[0]) in modules and f"{module}.{role}" in theirs:
            renamed |= {name: f"{module}.{role}", holder: module}
    adapters = {graph.nodes[node].name for adapter in found for node in adapter.nodes}
    renamed = {
        old: new for old, new in renamed.items() if adapters.isdisjoint([old, f"{old}.weight"])
    }
    return with_paths(graph, lambda path: renamed.get(path, path)) if renamed else graph, found


def _adapter(layers: Layers, layer: Layer) -> Adapter | None:
    graph, weights, total = layers.graph, layers.weights.of, layers.result(layer)

    def is_inside(op: int) -> bool:
        return op in layer.ops or (op in layers.wiring.reshaped and layers.wiring.uses[op] == 1)

    for branch in graph.inputs[total]:
        nodes = sorted(reached([branch], graph.inputs.__getitem__, is_inside))
        products = [op for op in nodes if op in weights]
        matrices = [weights[op][0] for op in products if len(weights[op]) == 1]
        if len(matrices) == len(products) == 2:
            sizes = [size or 0 for leaf in matrices for size in (graph.nodes[leaf].shape or ())[:2]]
            base = next((each for each in graph.inputs[total] if each != branch), None)
            members, user = [*nodes, *matrices, total], layers.wiring.only_user(total)
            # An adapter on a half-precision layer computes in float32, and casts the sum back.
            if user is not None and layers.wiring.labels[user] == "Cast":
                is_own = graph.nodes[user].module == graph.nodes[total].module is not None
                members += [user] if is_own else []
            return Adapter(layers.name(layer), min(sizes, default=0), members, base)
    return None


def take_out(side: Side, adapters: list[Adapter]) -> None:
    for _, _, nodes, base in adapters:
        for user in side.users_of(nodes[-1:]):
            if base is not None and side.present[base]:
                side.redirect(user, nodes[-1:], base)
            else:
                side.absorb(user, [], [x for x in side.ports(user) if side.source(x) != nodes[-1]])
        for node in nodes:
            side.leave_out(node)
        side.explained.update(nodes)
        side.exclusive.update(nodes)


def describe(adapters: list[Adapter], places: Places, changes: list[Difference]) -> Difference:
    """The freezing that goes with adapters joins this sentence, and is removed from `changes`."""
    side, added = places.side, places.side.is_second
    nodes = tuple(sorted({node for adapter in adapters for node in adapter.nodes}))
    by_rank: dict[int, list[str]] = {}
    for adapter in adapters:
        by_rank.setdefault(adapter.rank, []).append(adapter.module)
    verb = "added to" if added else "removed from"
    text = "; ".join(f"LoRA r={rank} {verb} {_targets(names)}" for rank, names in by_rank.items())
    kinds = ("frozen", "cut") if added else ("unfrozen", "reconnected")
    rest = [leaf for leaf in set(side.tensors).difference(nodes) if side.nodes[leaf].is_parameter]
    statuses = {side.nodes[leaf].status for leaf in rest} - {None}
    is_rest_frozen = statuses == {"frozen"} or not side.is_export
    if is_rest_frozen and any(change.kind in kinds for change in changes):
        changes[:] = [change for change in changes if change.kind not in kinds]
        state = "is frozen" if side.is_export else "gets no gradient"
        text += f"; the rest {state if added else 'is trained'}"
        if trained := [leaf for leaf in rest if side.needs_gradient(leaf)]:
            text += f"{', except' if added else ' too, not only'} {places.name_of(trained)}"
    where = sorted_span_name(adapter.module for adapter in adapters)
    return Difference(places.verb, where, text, *(((), nodes) if added else (nodes, ())))


def _targets(modules: list[str]) -> str:
    """
    >>> _targets(["h.0.attn.q", "h.0.attn.v", "h.1.attn.q", "h.1.attn.v"]), _targets(["fc1", "fc2"])
    ('q and v in h.0–1', 'fc1–2')
    """
    found = [match for module in modules if (match := _BLOCK.fullmatch(module))]
    blocks, inner = (list(dict.fromkeys(match[at] for match in found)) for at in (1, 2))
    if len(blocks) * len(inner) != len(set(modules)):
        return sorted_span_name(modules)
    lasts = [name.rpartition(".")[2] for name in inner]
    names = lasts if len(set(lasts)) == len(lasts) else inner
    return f"{listed(names, most=8)} in {sorted_span_name(blocks)}"
