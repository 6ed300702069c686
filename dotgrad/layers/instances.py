"""Lines up the instances of a run, call by call, so that `sameness` can compare each column.

    block 0    linear   select [:, 0]   add
    block 1    linear   select [:, 0]   add
    block 2    linear   select [:, -1]  transpose   add

A file that holds no calls is lined up op by op.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from dotgrad.base.wording import listed
from dotgrad.layers import Layers, layers_of
from dotgrad.model import ops
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.model.hierarchy import Instance, ops_in
from dotgrad.model.names import without_digits


class Table(NamedTuple):
    """
    Attributes:
        layers: Those of the graph whose nodes these are.
        columns: For each node of the usual instance, its like in every instance. One that has
            none stands in with the usual node.
        structure: For each instance, how its ops or their wiring differ from the usual; or "".
        starts_constant: The state that the others are handed is a constant in the first.
    """

    layers: Layers
    bodies: list[list[int]]
    columns: list[tuple[int, ...]]
    structure: list[str]
    starts_constant: bool = False

    def inputs(self) -> Iterator[list[tuple[int, int]]]:
        """For each edge from outside, its source and result in every instance."""
        graph, weights = self.layers.graph, self.layers.weights.carried
        inside = {node for body in self.bodies for node in body}
        for column in self.columns:
            for at, sources in enumerate(zip(*[graph.inputs[op] for op in column], strict=False)):
                if inside.isdisjoint(sources) and weights.keys().isdisjoint(sources):
                    results = (graph.details.get((op, at), PLAIN_EDGE).result for op in column)
                    yield list(zip(sources, results, strict=True))


def lined_up(layers: Layers, instances: Sequence[Instance]) -> Table:
    bodies = [ops_in(instance.items) for instance in instances]
    if calls := layers.calls:
        bodies = [sorted(x for op in body for x in calls.ending_in.get(op, ())) for body in bodies]
        layers = layers_of(calls.graph)
    elif constants := layers.wiring.constants:
        bodies = [[op for op in body if op not in constants] for body in bodies]
    if not (calls or layers.wiring.is_compared_by_type):  # The fold has compared their ops.
        return Table(layers, bodies, list(zip(*bodies, strict=False)), [""] * len(bodies))
    numbers: dict[Hashable, int] = {}
    keys = [_keys(layers, *pair, numbers) for pair in zip(bodies, instances, strict=True)]
    if unused := _unused_results(layers, keys):
        keys = [{node: key for node, key in each.items() if key not in unused} for each in keys]
        bodies = [list(each) for each in keys]
    forms = [tuple(sorted(each.values())) for each in keys]
    usual = forms.index(max(reversed(forms), key=Counter(forms).__getitem__))
    model, structure, rows = bodies[usual], [], []
    for body, key, form in zip(bodies, keys, forms, strict=True):
        if form == forms[usual]:
            ours, theirs = (
                sorted(body, key=key.__getitem__),
                sorted(model, key=keys[usual].__getitem__),
            )
            partners = dict(zip(theirs, ours, strict=True))
        else:
            partners = _nearest_partners(layers, model, body)
        rows.append([partners.get(node, node) for node in model])
        structure.append("" if form == forms[usual] else _other_structure(layers, model, body))
    starts_constant = _starts_constant(layers, bodies)
    structure[0] *= not starts_constant
    # Nothing may use one of the last instance's results, and so the calls for that are not stored.
    if structure[-1] and not Counter(forms[-1]) - Counter(forms[usual]):
        structure[-1] *= _result_count(layers, bodies[-1]) >= _result_count(layers, model)
    table = Table(layers, bodies, list(zip(*rows, strict=True)), structure, starts_constant)
    return table._replace(columns=[*table.columns, *_moves_before(table)])


def _keys(
    layers: Layers, body: list[int], instance: Instance, numbers: dict[Hashable, int]
) -> dict[int, int]:
    """For each node, a number that is the same wherever the same ops compute it."""
    nodes, inputs, details = layers.graph.nodes, layers.graph.inputs, layers.graph.details
    prefix = f"{instance.name}."
    keys: dict[int, int] = {}
    for node in sorted(body):
        taken: list[int] = []
        for at, source in enumerate(inputs[node]):
            slot, _, _, result, _ = details.get((node, at), PLAIN_EDGE)
            if source in keys:
                origin: Hashable = keys[source], result
            elif nodes[source].is_parameter:
                name = nodes[source].name or ""
                own = name.removeprefix(prefix) if name.startswith(prefix) else name.split(".")[-1]
                origin = without_digits(own)
            else:
                origin = None
            taken.append(numbers.setdefault((origin, slot), len(numbers)))
        op = nodes[node].op or ""
        if ops.is_concat(op) and keys.keys().isdisjoint(inputs[node]):
            taken = []  # A dense block gathers one more value each time.
        if ops.is_commutative(op) and not nodes[node].attrs:
            taken.sort()
        keys[node] = numbers.setdefault((op, *taken), len(numbers))
    return keys


def _unused_results(layers: Layers, keys: list[dict[int, int]]) -> set[int]:
    """The keys of the parts that an instance returns, if the last has one that nothing takes."""
    earlier, last = keys[-2:]
    missing = Counter(earlier.values()) - Counter(last.values())
    taken = {source for node in earlier for source in layers.graph.inputs[node]}
    parts = [node for node, key in earlier.items() if key in missing]
    are_results = all(node in layers.wiring.moves and node not in taken for node in parts)
    return set(missing) if are_results and set(missing) <= set(last.values()) else set()


def _nearest_partners(layers: Layers, model: list[int], body: list[int]) -> dict[int, int]:
    """Of two calls on one line, that with the same arguments is meant."""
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
    """Autograd has other ops for a layer than a frozen one has, which is no difference."""
    gaps = {_edges_without_gradient(layers, each) for each in (model, body)}
    if len(gaps) > 1 and not layers.wiring.is_call(model[0]):
        return ""
    ours, theirs = (Counter(map(layers.wiring.labels.__getitem__, each)) for each in (model, body))
    extra, missing = listed([*(theirs - ours)]), listed([*(ours - theirs)])
    if extra and missing:
        return f"{extra} for {missing}"
    return f"extra {extra}" if extra else f"no {missing}" if missing else "other wiring"


def _edges_without_gradient(layers: Layers, body: list[int]) -> int:
    inputs, details = layers.graph.inputs, layers.graph.details
    edges = ((op, at) for op in body for at in range(len(inputs[op])))
    return sum(details.get(edge, PLAIN_EDGE).forward for edge in edges)


def _starts_constant(layers: Layers, bodies: list[list[int]]) -> bool:
    graph, weights = layers.graph, layers.weights.carried
    first, *others = (
        {x for op in body for x in graph.inputs[op] if x not in weights}.difference(body)
        for body in bodies[:3]
    )
    shared = others[0].difference(bodies[0]).intersection(*others) if len(others) > 1 else set()
    is_carried = not others[0].isdisjoint(bodies[0])
    return is_carried and len(first) < len(others[0]) and shared <= first


def _moves_before(table: Table) -> Iterator[tuple[int, ...]]:
    """What the caller does to the input of each instance, such as `x[:, t]`."""
    wiring = table.layers.wiring
    for column in dict.fromkeys(tuple(source for source, _ in each) for each in table.inputs()):
        while len(set(column)) > 1 and len({wiring.names[node] for node in column}) == 1:
            if not (
                ops.is_move(wiring.names[column[0]] or "")
                and all(map(wiring.graph.inputs.__getitem__, column))
            ):
                break
            yield column
            column = tuple(wiring.graph.inputs[node][0] for node in column)
