"""Says what differs between the instances of one body, which folding would otherwise hide.

Such as "4 differs: BatchNorm in evaluation mode", or "widths 64, 128, 256". Whatever `diff` would
report between two instances is said here, but for the index of a loop.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from dotgrad.base.wording import clipped, listed, setting_name, shape_text, short_numbers
from dotgrad.layers import Layers
from dotgrad.layers.instances import Table, lined_up
from dotgrad.layers.sameness import OTHER_VALUES, UNSET, SettingChange, setting_changes
from dotgrad.model.graph import NO_GRAD_MODES
from dotgrad.model.hierarchy import Instance, ops_in
from dotgrad.model.indices import explicit_index
from dotgrad.model.names import numbers_in, ranges, without_digits
from dotgrad.model.node import Node

# These attributes of autograd's ops repeat a size, and are left out where that size is named.
_SIZES = {"groups", "group", "size", "repeats", "split_size", "start", "end", "source_dim"}
# These need no layer's name before them.
_PLAIN_SETTINGS = ("dtype", "mask", "window")
_MODES = {"True": "in training mode", "False": "in evaluation mode"}
_NUMBER = re.compile(r"(-?[0-9]{1,18}(?:\.[0-9]+)?)")
_MOST_LISTED = 4
_USUAL_OPS = "the usual ops"


class _Varying(NamedTuple):
    """One property that varies, with its value in each instance."""

    subject: str
    values: list[str]
    is_size: bool = False

    def said(self, value: str) -> str:
        """Without a subject, each value is a whole phrase."""
        return f"{self.subject} {value}".lstrip()


def differences(layers: Layers, instances: Sequence[Instance]) -> list[str]:
    """A phrase for each way in which a run's instances differ. Those about sizes come last."""
    if len(instances) == 1:
        return []
    names = short_names(instances)
    said: set[Hashable] = set()
    callers: dict[tuple[str, ...], str] = {}
    phrases: dict[str, bool] = {}
    for each in _varying(layers, instances):
        pattern = tuple(map({value: at for at, value in enumerate(each.values)}.get, each.values))
        # Of several sizes with many values, such as each expert's share, one is enough.
        irregular = each.subject if len(set(pattern)) > 2 else None
        # One number may be passed to several calls, and is then said only for the first.
        call = each.subject.partition(" ")[0]
        is_repeated = callers.setdefault(tuple(each.values), call) != call
        if not (is_repeated or (each.is_size and (pattern in said or irregular in said))):
            phrases.setdefault(_phrase(each, names), each.is_size)
            said |= {pattern, irregular} - {None}
    return sorted(phrases, key=phrases.__getitem__)


def departures(layers: Layers, instance: Instance, drawn: Instance) -> list[str]:
    """How an instance's settings differ from those of the one that is drawn for it."""
    found = (each for each in _varying(layers, (drawn, instance)) if not each.is_size)
    # The drawn one may be the odd one of the two.
    texts = (each.said(each.values[1].replace(_USUAL_OPS, "other ops")) for each in found)
    return [f"differs: {text}" for text in dict.fromkeys(texts)]


def sharing(layers: Layers, instances: Sequence[Instance]) -> str | None:
    """Whether the instances of a run use the same parameters."""
    weights = layers.weights.of
    first, *others = (
        set(chain.from_iterable(filter(None, map(weights.get, ops_in(each.items)))))
        - layers.learned
        for each in instances
    )
    distinct = len(first.union(*others))
    if distinct >= len(first) * len(instances):
        return None
    return "shared" if distinct == len(first) else "partly shared"


def _varying(layers: Layers, instances: Sequence[Instance]) -> Iterator[_Varying]:
    """Every property that varies. Widths come before shapes, since they explain most of them."""
    table = lined_up(layers, instances)
    nodes, weights = table.layers.graph.nodes, table.layers.weights
    if any(table.structure):
        yield _Varying("", [text or _USUAL_OPS for text in table.structure])
    yield from _gradients(table)
    yield from _inputs(table)
    for column in [column for column in table.columns if column[0] in weights.of]:
        for leaves in zip(*[weights.of.get(op, ()) for op in column], strict=False):
            is_alike = not _differ([nodes[op].op for op in column])
            if is_alike and len({nodes[leaf].shape for leaf in set(leaves)}) > 1:
                yield from _weight_sizes([nodes[leaf] for leaf in leaves])
    rows = [(ops, row) for ops in table.columns if _differ(row := [*map(nodes.__getitem__, ops)])]
    for _, row in rows:
        # A product flattens its batch, and a frozen `linear` does not.
        if _differ([node.shape for node in row]) and not _differ([node.op for node in row]):
            shapes = ["?" if node.shape is None else shape_text(node.shape) for node in row]
            yield _Varying("shape", shapes, is_size=True)
    for column, row in rows:
        yield from _settings(table, column[0], row)


def _gradients(table: Table) -> list[_Varying]:
    """Where gradients are off or cut. A frozen layer does not count as a difference."""
    graph, weights = table.layers.graph, table.layers.weights.of
    missed, modes = [], []
    for body in table.bodies if table.layers.wiring.graph.details else ():
        leaves = (graph.nodes[leaf] for op in body for leaf in weights.get(op, ()))
        cut_off = ((x.module or "").rpartition(".")[2] for x in leaves if x.status == "detached")
        names = listed([*dict.fromkeys(cut_off)])
        missed.append(f"no gradient reaches {names}" if names else "gradients reach all its layers")
        labels = (graph.detail(op, 0).label for op in body)
        mode = next((x for x in labels if x in NO_GRAD_MODES), None)
        modes.append(f"runs under {mode}" if mode else "runs with gradients on")
    return [_Varying("", values) for values in (modes, missed) if values and _differ(values)]


def _inputs(table: Table) -> Iterator[_Varying]:
    """Which instance takes which value, unless they all take the same or each its own."""
    layers, nodes = table.layers, table.layers.graph.nodes
    edges = list(table.inputs())
    taken = list(zip(*edges, strict=True))
    if taken and _differ(taken) and not _differ([*map(set, taken)]):
        orders = ["in the drawn order" if each == taken[0] else "swapped" for each in taken]
        yield _Varying("its inputs are", orders)
        return
    for origins in edges:
        distinct = list(dict.fromkeys(origins))
        is_mask = all(
            x in layers.wiring.constants and layers.wiring.names[x] and not result
            for x, result in distinct
        )
        if 1 < len(distinct) < len(origins) + is_mask:
            kinds = (
                layers.label(x) if x in layers.hosts else layers.layer(x).type or nodes[x].name
                for x, _ in distinct
            )
            names = {
                x: f"{kind} {at}"
                for at, (x, kind) in enumerate(zip(distinct, kinds, strict=True), 1)
            }
            yield _Varying("takes", [names[each] for each in origins])


def _differ(row: Sequence[object]) -> bool:
    return row.count(row[0]) < len(row)


def _weight_sizes(leaves: list[Node]) -> list[_Varying]:
    """The first axis of a weight whose width varies, and the first whose kernel size does."""
    shapes, found = [leaf.shape or () for leaf in leaves], dict[str, _Varying]()
    for axis, sizes in enumerate(zip(*shapes, strict=False)):
        is_kernel = axis > 1 and (leaves[0].name or "weight").endswith("weight")
        if _differ(sizes):
            subject = "kernel" if is_kernel else "width"
            found.setdefault(subject, _Varying(subject, [*map(str, sizes)], not is_kernel))
    return [*found.values()] or [_Varying("weight", [*map(shape_text, shapes)], is_size=True)]


def _settings(table: Table, op: int, row: list[Node]) -> Iterator[_Varying]:
    if _differ(devices := [node.device for node in row]):
        yield _Varying("device", list(map(str, devices)))
    keys = [(node.dtype, node.attrs, *[each[:4] for _, each in node.constants]) for node in row]
    if not (_differ(keys) or any(node.constants for node in row)):
        return
    usual = row[keys.index(max(keys[table.starts_constant :], key=Counter(keys).__getitem__))]
    found: dict[str, dict[int, SettingChange]] = {}
    for at, node in enumerate(row):
        for change in setting_changes(usual, node):
            if not (at == 0 and table.starts_constant and UNSET in change[1:3]):
                name = change.old if change.new == OTHER_VALUES else change.name
                found.setdefault(name, {})[at] = change
    for name, changes in found.items():
        label, has_weights = table.layers.label(op), op in table.layers.weights.of
        first = next(iter(changes.values()))
        texts = [changes[at].new if at in changes else first.old for at in range(len(row))]
        recipes = [each.recipe for node in row for key, each in node.constants if key == name]
        # A loop may take a table row by row, and the first row may hold one value alone.
        if len(recipes) >= max(len(row) - 1, 2) and _is_loop_index(recipes):
            continue
        if OTHER_VALUES in texts:
            subject = next(each.name for each in changes.values() if each.new == OTHER_VALUES)
            yield _Varying(f"{subject.rpartition('.')[2]} has", texts)
        elif name == "index" or (name in ("start", "end") and usual.defaults is None):
            sizes = (dict(node.attrs).get("input_size", "") for node in row)
            if not _is_loop_index(list(map(explicit_index, texts, sizes))):
                yield _Varying(f"{label} {name}", [f"[{x}]" for x in texts], first.is_size)
        elif name in ("training", "train"):
            yield _Varying(label, [_MODES.get(text, text) for text in texts])
        elif has_weights or len(row) < 3 or not _is_loop_index(texts, by_one=True):
            subject = name if name in _PLAIN_SETTINGS else f"{label} {setting_name(name)}"
            is_size = first.is_size or (name in _SIZES and usual.defaults is None)
            yield _Varying(subject, [clipped(x, 40) for x in short_numbers(texts)], is_size)


def _is_loop_index(texts: list[str], *, by_one: bool = False) -> bool:
    """Whether only whole numbers differ, each by the same step from one text to the next.

    Any two numbers do that, so of only two texts the second must come right after the first.

    >>> list(map(_is_loop_index, [[":, 0", ":, 2", ":, 4"], ["0:4", "4:8"], [":, 0", ":, -1"]]))
    [True, True, False]
    """
    parts = [_NUMBER.split(text) for text in texts]
    if not texts or _differ([each[::2] for each in parts]):
        return False
    columns = [column for column in zip(*[x[1::2] for x in parts], strict=True) if _differ(column)]
    if not columns or any("." in text for column in columns for text in column):
        return False
    # Parallel instances come in any order.
    rows = [*zip(*[map(int, column) for column in columns], strict=True)]
    numbers = [*zip(*(sorted(rows) if len(rows) > 2 else rows), strict=True)]
    steps = [{after - before for before, after in pairwise(each)} for each in numbers]
    if len(texts) == 2:
        is_next = len(numbers) == 2 and numbers[0][1] == numbers[1][0]
        return is_next or all(each == {1} for each in steps)
    return all(each == {1} if by_one else len(each) == 1 for each in steps)


def _phrase(varying: _Varying, names: list[str]) -> str:
    subject, values, is_size = varying
    counts = Counter(values)
    is_trend = len(list(groupby(values))) == len(counts)
    if is_trend and is_size:
        shown = [*counts] if len(counts) <= _MOST_LISTED else [*[*counts][:2], "…", values[-1]]
        return f"{subject}{'s' * (subject in ('width', 'shape'))} {', '.join(shown)}"
    if is_trend and len(counts) > 2 and " " not in values[0]:
        return f"{subject} from {values[0]} to {values[-1]}"
    usual = counts.most_common()[0][0]
    if len(counts) > 3:
        return varying.said(f"varies: {listed(list(counts))}")
    phrases = []
    for odd in [value for value in counts if value != usual]:
        which = [name for name, value in zip(names, values, strict=True) if value == odd]
        verb = "differs" if len(which) == 1 else "differ"
        phrases.append(f"{listed(ranges(which))} {verb}: {varying.said(odd)}")
    return "; ".join(phrases)


def short_names(instances: Sequence[Instance]) -> list[str]:
    """The number in the instances' names that tells them apart, or else their index."""
    names = [instance.name or "" for instance in instances]
    is_series = len(set(map(without_digits, names))) == 1
    columns = zip(*map(numbers_in, names if is_series else ()), strict=False)
    unique = [column for column in columns if len(set(column)) == len(instances)]
    return list(map(str, unique[0] if unique else range(len(instances))))
