"""Adds up a measure by layer, module, line or op, with the repeats of a layer as one row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dotgrad.layers import TYPES, Layer, Layers, layers_of
from dotgrad.model.graph import Graph
from dotgrad.model.measures import Measure
from dotgrad.model.names import lineage, without_digits, without_indices
from dotgrad.model.ranking import RankPer, Row

_NUMBER = re.compile("([0-9]+)")


class _Part(NamedTuple):
    """Some of the total. Parts of one `unit`, such as the ops of one layer, count as one repeat."""

    value: float
    unit: Hashable
    type: str
    module: str
    source: str | None
    is_module: bool


@dataclass
class _Sum:
    value: float = 0
    units: set[Hashable] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    types: Counter[str] = field(default_factory=Counter)


def rows_of(graph: Graph, measure: Measure, per: RankPer, depth: int | None = None) -> list[Row]:
    """Largest first. With a `depth`, a row is one module at that level, with all that is in it."""
    series = _numbered_modules(graph)
    sums: dict[tuple[str, Hashable, str, str], _Sum] = {}
    for part in _parts(layers_of(graph), measure, per):
        if depth is not None:
            part = part._replace(module="".join(lineage(part.module)[:depth][-1:]))
        before, module, after = _name(part, per)
        kind = graph.classes.get(module, part.type) if per == "module" and module else part.type
        # In a Sequential, neighbours have like names but other types.
        steps = zip(lineage(module), without_indices(module).split("."), strict=False)
        repeated = tuple(without_digits(step) if path in series else step for path, step in steps)
        key = before, repeated if depth is None else (module,), after, kind if module else ""
        found = sums.setdefault(key, _Sum())
        found.value += part.value
        found.units.add(part.module if per == "module" and module else part.unit)
        found.modules.add(module)
        found.types[kind] += 1
    total = sum(each.value for each in sums.values())
    rows = [
        Row(
            before + _starred(each.modules) + after,
            each.value,
            each.value / total,
            len(each.units),
            tuple(kind for kind, _ in each.types.most_common()),
            min(each.modules),
        )
        for (before, _, after, _), each in sums.items()
    ]
    return sorted(rows, key=lambda row: -row.value)


def _numbered_modules(graph: Graph) -> set[str]:
    """Those like `encoder_layer_3`: one of several blocks of a class, though in no list."""
    holders = {module.rpartition(".")[0] for module in graph.classes}
    families: dict[Hashable, list[str]] = {}
    for module in holders & graph.classes.keys():
        parent, _, name = module.rpartition(".")
        if re.fullmatch(".*_[0-9]+", name):
            families.setdefault((parent, without_digits(name), graph.classes[module]), []).append(
                module
            )
    return {module for family in families.values() if len(family) > 1 for module in family}


def _parts(layers: Layers, measure: Measure, per: RankPer) -> Iterator[_Part]:
    """A parameter goes to the first op that computes with it."""
    nodes = layers.graph.nodes
    values = dict(measure.of_graph(layers.stored))
    every = list(layers) if values else []
    neighbours = Counter((layers.name(each), nodes[each.main].call) for each in every)
    holders = {"", *(outer for module, _ in neighbours for outer in lineage(module)[:-1])}
    for layer in every:
        module = layers.name(layer)
        is_module = module not in holders and neighbours[module, nodes[layer.main].call] == 1
        for op in layer.ops:
            held = (op, *layers.weights.of.get(op, ()))
            if value := sum(values.pop(node, 0) for node in held):
                yield _part(layers, layer, op, per)._replace(value=value, is_module=is_module)
    for index, value in values.items():  # Parameters that no op uses.
        node = nodes[index]
        kind = f"{node.status or 'idle'} {'parameter' if node.is_parameter else node.kind}"
        yield _Part(value, node.owner or index, kind, node.owner or "", None, bool(node.owner))


def _part(layers: Layers, layer: Layer, op: int, per: RankPer) -> _Part:
    nodes = layers.graph.nodes
    if per == "op":
        return _Part(0, op, layers.label(op), "", None, False)
    source = nodes[op if per == "line" else layer.main].source
    module = layers.module(op) if per == "module" else layers.name(layer)
    return _Part(0, layer.main, layer.type, module, source, False)


def _name(part: _Part, per: RankPer) -> tuple[str, str, str]:
    """The text before the module, the module, and the text after it.

    What is in no module, such as a loss, goes by its type and line.
    """
    if per == "op":
        return part.type, "", ""
    if per == "line" and part.source:
        return part.source, "", ""
    if part.module and (part.is_module or per == "module"):
        return "", part.module, ""
    is_clear = part.module and part.type in TYPES
    line = f" at {part.source}" if part.source and not is_clear else ""
    return (f"{part.type} in ", part.module, line) if part.module else (part.type, "", line)


def _starred(modules: set[str]) -> str:
    """
    >>> _starred({"layer1.0.bn2", "layer1.1.bn2"})
    'layer1.*.bn2'
    """
    columns = zip(*map(_NUMBER.split, modules), strict=False)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
