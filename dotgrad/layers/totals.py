"""Adds up a measure by layer, module, line or op, with the repeats of a layer as one row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dotgrad.layers import TYPES, Layers, layers_of
from dotgrad.model.graph import Graph
from dotgrad.model.measures import Measure
from dotgrad.model.names import lineage, without_digits, without_indices
from dotgrad.model.ranking import RankPer, Row


class _Amount(NamedTuple):
    """A part of the total. Amounts of one `unit`, such as the ops of one layer, are one repeat."""

    value: float
    unit: Hashable
    type: str
    module: str = ""
    source: str | None = None
    is_module: bool = False


def rows_of(graph: Graph, measure: Measure, per: RankPer, depth: int | None = None) -> list[Row]:
    """The rows, largest first. With a `depth`, each is one whole module at that level."""
    series = _numbered_modules(graph)
    groups: dict[tuple[str, tuple[str, ...], str, str], list[_Amount]] = {}
    for amount in _amounts(layers_of(graph), measure, per):
        if depth is not None:
            amount = amount._replace(module="".join(lineage(amount.module)[:depth][-1:]))
        before, module, after = _name(amount, per)
        kind, unit = amount.type, amount.unit
        if per == "module" and module:
            kind, unit = graph.classes.get(module, kind), module
        steps = zip(lineage(module), without_indices(module).split("."), strict=False)
        repeated = tuple(without_digits(step) if path in series else step for path, step in steps)
        # In a Sequential, neighbours have like names but other types.
        key = before, repeated if depth is None else (module,), after, kind if module else ""
        groups.setdefault(key, []).append(_Amount(amount.value, unit, kind, module))
    values = {key: sum(amount.value for amount in amounts) for key, amounts in groups.items()}
    total, rows = sum(values.values()), []
    for key in sorted(values, key=values.__getitem__, reverse=True):
        _, units, types, modules, *_ = zip(*groups[key], strict=True)
        where, value = key[0] + _starred(set(modules)) + key[2], values[key]
        commonest = tuple(kind for kind, _ in Counter(types).most_common())
        rows.append(Row(where, value, value / total, len(set(units)), commonest, min(modules)))
    return rows


def _numbered_modules(graph: Graph) -> set[str]:
    """The modules like `encoder_layer_3`, which repeat a class without being in a list."""
    families: dict[Hashable, list[str]] = {}
    for module in {module.rpartition(".")[0] for module in graph.classes} & graph.classes.keys():
        parent, _, name = module.rpartition(".")
        if re.fullmatch(".*_[0-9]+", name):
            family = parent, without_digits(name), graph.classes[module]
            families.setdefault(family, []).append(module)
    return {module for family in families.values() if len(family) > 1 for module in family}


def _amounts(layers: Layers, measure: Measure, per: RankPer) -> Iterator[_Amount]:
    """The amount of each op. A parameter counts for the first op that computes with it."""
    nodes, values = layers.graph.nodes, dict(measure.of_graph(layers.stored))
    every = [(layer, layers.name(layer)) for layer in layers] if values else []
    sizes = Counter((module, nodes[layer.main].call) for layer, module in every)
    holders = {"", *(outer for module, _ in sizes for outer in lineage(module)[:-1])}
    for layer, module in every:
        is_module = module not in holders and sizes[module, nodes[layer.main].call] == 1
        for op in layer.ops:
            value = sum([values.pop(node, 0) for node in (op, *layers.weights.of.get(op, ()))])
            if value and per == "op":
                yield _Amount(value, op, layers.label(op))
            elif value:
                own = layers.module(op) if per == "module" else module
                source = nodes[op if per == "line" else layer.main].source
                yield _Amount(value, layer.main, layer.type, own, source, is_module)
    for index, value in values.items():  # Parameters that no op uses.
        node = nodes[index]
        kind = f"{node.status or 'idle'} {'parameter' if node.is_parameter else node.kind}"
        yield _Amount(value, node.owner or index, kind, node.owner or "", None, bool(node.owner))


def _name(amount: _Amount, per: RankPer) -> tuple[str, str, str]:
    """A row's name in three parts: the text before the module, the module, and the text after it.

    What is in no module, such as a loss, goes by its type and line.
    """
    if per == "op":
        return amount.type, "", ""
    if per == "line" and amount.source:
        return amount.source, "", ""
    if amount.module and (amount.is_module or per == "module"):
        return "", amount.module, ""
    is_clear = amount.module and amount.type in TYPES
    line = f" at {amount.source}" if amount.source and not is_clear else ""
    return amount.type + " in " * bool(amount.module), amount.module, line


def _starred(modules: set[str]) -> str:
    """
    >>> _starred({"layer1.0.bn2", "layer1.1.bn2"})
    'layer1.*.bn2'
    """
    columns = zip(*(re.split("([0-9]+)", module) for module in modules), strict=False)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
