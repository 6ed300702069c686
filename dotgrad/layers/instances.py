"""Pairs up the calls of a run's instances, so that `sameness` can compare each column.

    block 0    linear   select [:, 0]   add
    block 1    linear   select [:, 0]   add
    block 2    linear   select [:, -1]  transpose   add

A file that holds no calls is lined up op by op.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from dotgrad.base.wording import in_place_of
from dotgrad.layers import Layers, layers_of
from dotgrad.layers.wiring import users_of
from dotgrad.model import ops
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.model.hierarchy import Instance, ops_in
from dotgrad.model.names import common_module, lineage, without_digits
from dotgrad.model.paths import reached


class Table(NamedTuple):
    """The instances of a run, with their matching nodes in columns.

    Attributes:
        layers: Those of the graph whose nodes these are.
        bodies: The nodes of each instance.
        columns: For each node of the usual instance, its partner in every instance. Where an
            instance has none, the usual node takes its place.
        structure: For each instance, how its ops or their wiring differ from the usual; or "".
        starts_constant: The first instance starts from a constant, where the others take the
            state of the one before.
        tables: The constants that the instances build, which are in no body.
    """

    layers: Layers
    bodies: list[list[int]]
    columns: list[tuple[int, ...]]
    structure: list[str]
    starts_constant: bool = False
    tables: Collection[int] = ()

    def inputs(self) -> Iterator[list[tuple[int, int]]]:
        """For each edge from outside, its source and result in every instance."""
        graph = self.layers.graph
        own = set(self.layers.weights.carried).union(self.tables, *self.bodies)
        for column in self.columns:
            for at, sources in enumerate(zip(*[graph.inputs[op] for op in column], strict=False)):
                if own.isdisjoint(sources):
                    results = (graph.detail(op, at).result for op in column)
                    yield list(zip(sources, results, strict=True))


def lined_up(layers: Layers, instances: Sequence[Instance]) -> Table:
    bodies = [ops_in(instance.items) for instance in instances]
    if not layers.has_modules:  # The fold by wiring has compared their ops.
        return Table(layers, bodies, list(zip(*bodies, strict=False)), [""] * len(bodies))
    tables: set[int] = set()
    if calls := layers.calls:
        bodies = [sorted(x for op in body for x in calls.ending_in.get(op, ())) for body in bodies]
        layers = layers_of(calls.graph)
    else:
        tables = layers.wiring.constants & set().union(*bodies)
        bodies = [[op for op in body if op not in tables] for body in bodies]
    cores = [_core(layers, *pair) for pair in zip(bodies, instances, strict=True)]
    bodies = [_with_moves_before(layers, core) for core in cores]
    numbers: dict[Hashable, int] = {}
    keys = [_keys(layers, *pair, numbers) for pair in zip(bodies, instances, strict=True)]
    forms = [tuple(sorted(each.values())) for each in keys]
    # If nothing uses one of the last instance's results, the calls for that are not stored.
    is_part = forms[-1] != forms[-2] and not Counter(forms[-1]) - Counter(forms[-2])
    is_cut = is_part and _result_count(layers, bodies[-1]) < _result_count(layers, bodies[-2])
    votes = Counter(forms[: len(forms) - is_cut])
    usual = forms.index(max(reversed(forms), key=votes.__getitem__))
    model, structure, rows = bodies[usual], [], []
    model_by_key = sorted(model, key=keys[usual].__getitem__)
    for body, key, form in zip(bodies, keys, forms, strict=True):
        if form == forms[usual]:
            partners = dict(zip(model_by_key, sorted(body, key=key.__getitem__), strict=True))
        else:
            partners = _nearest_partners(layers, model, body)
        rows.append([partners.get(node, node) for node in model])
        structure.append("" if form == forms[usual] else _other_structure(layers, model, body))
    for at in _fed_otherwise(layers, bodies, structure):
        structure[at] = "other wiring"
    if structure[0]:  # The moves before the first instance are those of another layer.
        first, other = (_keys(layers, cores[at], instances[at], numbers) for at in (0, usual))
        structure[0] *= Counter(first.values()) != Counter(other.values())
    if starts_constant := _starts_constant(layers, bodies):
        structure[0] = ""
    if is_cut:
        structure[-1] = structure[-2]
    return Table(layers, bodies, [*zip(*rows, strict=True)], structure, starts_constant, tables)


def _core(layers: Layers, body: list[int], instance: Instance) -> list[int]:
    """A body without the moves at its edges, unless they are from the instance's own modules."""
    nodes, moves, modules = layers.graph.nodes, layers.wiring.moves, set(instance.modules)
    foreign = {x for x in body if x in moves and modules.isdisjoint(lineage(nodes[x].module or ""))}
    own = set(body) - foreign
    inner = reached(own, lambda op: foreign.intersection(layers.graph.inputs[op]))
    return [op for op in inner if op in own or layers.wiring.before_moves(op) in own]


def _with_moves_before(layers: Layers, core: list[int]) -> list[int]:
    """Adds the moves that serve only this instance, such as the caller's `x[:, t]`."""
    moves, body, waiting = layers.wiring.moves, set(core), list(core)
    while waiting:
        for source in layers.graph.inputs[waiting.pop()]:
            if source in moves and source not in body and body.issuperset(layers.consumers[source]):
                body.add(source)
                waiting.append(source)
    return sorted(body)


def _keys(
    layers: Layers, body: list[int], instance: Instance, numbers: dict[Hashable, int]
) -> dict[int, int]:
    """For each node, a number that is the same wherever the same ops compute it."""
    nodes, inputs, details = layers.graph.nodes, layers.graph.inputs, layers.graph.details
    # A wrapper is one block with what it wraps, so names count from the innermost module.
    prefix = f"{instance.name}."
    names = [nodes[x].name or "" for op in body for x in layers.weights.of.get(op, ())]
    if inside := [name for name in names if name.startswith(prefix)]:
        prefix = common_module(name.rpartition(".")[0] for name in inside) + "."
    keys: dict[int, int] = {}
    for node in sorted(body):
        taken: list[int] = []
        for at, source in enumerate(inputs[node]):
            slot, _, _, result, _ = details.get((node, at), PLAIN_EDGE)
            origin: Hashable = None
            if source in keys:
                origin = keys[source], result
            elif nodes[source].is_parameter:
                name = nodes[source].name or ""
                own = name.removeprefix(prefix) if name.startswith(prefix) else name.split(".")[-1]
                origin = without_digits(own)
            taken.append(numbers.setdefault((origin, slot), len(numbers)))
        op = nodes[node].op or ""
        if len(taken) > 1 and ops.is_commutative(op) and not nodes[node].attrs:
            taken.sort()
        elif ops.is_concat(op) and keys.keys().isdisjoint(inputs[node]):
            taken = []  # A dense block gathers one more value each time.
        keys[node] = numbers.setdefault((op, *taken), len(numbers))
    return keys


def _fed_otherwise(layers: Layers, bodies: list[list[int]], structure: list[str]) -> list[int]:
    """The instances in which an unusual number of nodes take a result of the instance before."""
    counts = {
        at: len(users_of(set(before), layers.graph.inputs, body))
        for at, (before, body) in enumerate(pairwise(bodies), 1)
        if not (structure[at - 1] or structure[at])
    }
    usual = Counter(counts.values()).most_common(1)
    return [at for at, count in counts.items() if count != usual[0][0]]


def _nearest_partners(layers: Layers, model: list[int], body: list[int]) -> dict[int, int]:
    """Pairs calls by their name and source line, first those whose arguments agree too."""
    from difflib import SequenceMatcher

    nodes, partners = layers.graph.nodes, dict[int, int]()
    for with_arguments in (True, False):
        ours, theirs = (
            [(layers.label(x), nodes[x].source, with_arguments and nodes[x].attrs) for x in each]
            for each in (model, body)
        )
        blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        partners |= {model[a + at]: body[b + at] for a, b, size in blocks for at in range(size)}
        paired = set(partners.values())
        model, body = [x for x in model if x not in partners], [x for x in body if x not in paired]
    return partners


def _result_count(layers: Layers, body: list[int]) -> int:
    inside = set(body)
    return sum(not inside.issuperset(layers.consumers[node]) for node in body)


def _other_structure(layers: Layers, model: list[int], body: list[int]) -> str:
    """Such as "extra Permute", for a body whose ops or wiring are not those of the `model`."""
    graph, inputs = layers.graph, layers.graph.inputs

    def edges_without_gradient(nodes: list[int]) -> int:
        return sum(graph.detail(op, at).forward for op in nodes for at in range(len(inputs[op])))

    # Autograd has other ops for a layer than a frozen one has, which is no difference.
    is_of_calls = any(map(layers.wiring.is_call, model[:1]))
    if not is_of_calls and edges_without_gradient(model) != edges_without_gradient(body):
        return ""
    ours, theirs = (Counter(map(layers.wiring.labels.__getitem__, each)) for each in (model, body))
    return in_place_of([*(theirs - ours)], [*(ours - theirs)]) or "other wiring"


def _starts_constant(layers: Layers, bodies: list[list[int]]) -> bool:
    graph, weights = layers.graph, layers.weights.carried
    first, second, *third = (
        {x for op in body for x in graph.inputs[op] if x not in weights}.difference(body)
        for body in bodies[:3]
    )
    shared = second.difference(bodies[0]) & third[0] if third else set()
    return not second.isdisjoint(bodies[0]) and len(first) < len(second) and shared <= first
