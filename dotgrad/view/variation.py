"""Says what differs between the instances of one body, which folding would otherwise hide.

Such as "4 differs: BatchNorm in evaluation mode", or "width 64 → 512".
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from dotgrad.base.wording import counted, listed, setting_name, shape_text, short_numbers
from dotgrad.layers import Layers
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.model.hierarchy import Block, Instance, ops_in
from dotgrad.model.names import numbers_in, ranges, without_digits
from dotgrad.model.node import Node

# These attributes restate a size, so they go unsaid where a size that varies alike is said.
_SIZES = frozenset(
    {"normalized_shape", "groups", "group", "N", "C", "HxW", "size", "output_size", "repeats"}
    | {"split_size", "split_sizes", "start", "end", "source_dim"}
)
_MODES = {"True": "in training mode", "False": "in evaluation mode"}


class _Varying(NamedTuple):
    """One property that varies, with its value in each instance."""

    subject: str
    values: list[str]
    is_size: bool = False


def differences(layers: Layers, block: Block) -> list[str]:
    """A phrase for each way in which a run's instances differ, the most telling first."""
    if len(block.instances) == 1:
        return []
    names = short_names(block.instances)
    said: set[Hashable] = set()
    phrases: dict[str, bool] = {}
    for each in _varying(layers, block.instances):
        pattern = tuple(map({value: at for at, value in enumerate(each.values)}.get, each.values))
        # Of sizes that are all over the place, such as each expert's share, one says it.
        irregular = each.subject if len(set(pattern)) > 2 else None
        if not (each.is_size and (pattern in said or irregular in said)):
            phrases.setdefault(_phrase(each, names), each.is_size)
            said |= {pattern, irregular} - {None}
    return sorted(phrases, key=phrases.__getitem__)


def departures(layers: Layers, block: Block, drawn: Block) -> list[str]:
    """How a block's settings differ from those of the body that is drawn for it."""
    pair = drawn.instances[0], block.instances[0]
    found = (each for each in _varying(layers, pair) if not each.is_size)
    return list(dict.fromkeys(f"differs: {each.subject} {each.values[1]}" for each in found))


def sharing(layers: Layers, block: Block) -> str | None:
    """Whether the instances of a run use the same parameters."""
    weights = layers.weights.of
    first = {leaf for op in ops_in(block.instances[0].items) for leaf in weights.get(op, ())}
    every = list(chain.from_iterable(filter(None, map(weights.get, block.ops()))))
    distinct = len(set(every))
    if distinct >= len(first) * len(block.instances):
        return None
    return "shared" if distinct == len(first) else "partly shared"


def _varying(layers: Layers, instances: Sequence[Instance]) -> Iterator[_Varying]:
    wiring = layers.wiring
    bodies = [ops_in(instance.items) for instance in instances]
    if layers.graph is not layers.stored:
        yield from _gradient_reach(layers, bodies)
        yield from _constants_taken(layers, bodies)
        bodies = [[op for op in body if op not in wiring.constants] for body in bodies]
    if not wiring.has_frozen_flow:
        yield from _op_by_op(layers, bodies, layers.weights.of)
        return
    # Such instances have the same layers, but not always the same ops.
    steps = [[op for op in body if op not in layers.hosts] for body in bodies]
    mains = [[op for op in body if op == layers.layer(op).main] for body in steps]
    weights = {
        op: sorted(layers.parameters(layers.layer(op)), key=layers.weights.sort_key)
        for op in chain.from_iterable(mains)
    }
    yield from _op_by_op(layers, mains, weights)
    yield from _spellings(layers, bodies)


def _spellings(layers: Layers, bodies: list[list[int]]) -> Iterator[_Varying]:
    """Compares the ops of the instances that have gradients in the usual places."""
    labels, inputs, details = layers.wiring.labels, layers.graph.inputs, layers.graph.details
    gaps = [
        sum(
            details.get((op, at), PLAIN_EDGE).forward
            for op in body
            for at in range(len(inputs[op]))
        )
        for body in bodies
    ]
    keys = [
        (gap, tuple(map(labels.__getitem__, body))) for gap, body in zip(gaps, bodies, strict=True)
    ]
    usual = max(keys, key=Counter(keys).__getitem__)
    texts = []
    for key in keys:
        extra, missing = (
            Counter(key[1]) - Counter(usual[1]),
            Counter(usual[1]) - Counter(key[1]),
        )
        text = f"extra {listed([*extra])}" if extra else f"no {listed([*missing])}" * bool(missing)
        texts.append(text if text and key[0] == usual[0] else "the usual ops")
    if _differ(texts):
        yield _Varying("has", texts)
    model = bodies[keys.index(usual)]
    alike = [body if key == usual else model for key, body in zip(keys, bodies, strict=True)]
    yield from (each for each in _op_by_op(layers, alike, {}) if not each.is_size)


def _op_by_op(
    layers: Layers, bodies: list[list[int]], weights: Mapping[int, list[int]]
) -> Iterator[_Varying]:
    """Widths come first, since they explain most shapes."""
    nodes = layers.graph.nodes
    places = list(zip(*bodies, strict=False))
    for ops in [ops for ops in places if ops[0] in weights]:
        for leaves in zip(*[weights.get(op, ()) for op in ops], strict=False):
            if len({nodes[leaf].shape for leaf in set(leaves)}) > 1:
                yield _width([nodes[leaf] for leaf in leaves])
    rows = [(ops[0], row) for ops in places if _differ(row := list(map(nodes.__getitem__, ops)))]
    for _, row in rows:
        if _differ([node.op for node in row]):  # A product flattens its batch; `linear` does not.
            continue
        shapes = ["?" if node.shape is None else shape_text(node.shape) for node in row]
        if _differ(shapes):
            yield _Varying("shape", shapes, is_size=True)
    for op, row in rows:
        yield from _settings(layers.label(op), row)


def _gradient_reach(layers: Layers, bodies: list[list[int]]) -> Iterator[_Varying]:
    wiring = layers.wiring
    missed = (
        [op for op in body if op in wiring.forward and op not in wiring.constants]
        for body in bodies
    )
    counts = [sum(op == layers.result(layers.layer(op)) for op in ops) for ops in missed]
    if _differ(counts):
        texts = [
            f"misses {counted(count, 'layer')}" if count else "reaches all" for count in counts
        ]
        yield _Varying("the gradient", texts)


def _constants_taken(layers: Layers, bodies: list[list[int]]) -> Iterator[_Varying]:
    """The masks and tables that each instance takes from outside, numbered by their type."""
    wiring, inputs = layers.wiring, layers.graph.inputs
    names: dict[int, str] = {}
    numbers: Counter[str] = Counter()
    taken = []
    for body in bodies:
        sources = {layers.origins.get(source, source) for op in body for source in inputs[op]}
        made = sorted(sources.difference(body) & wiring.constants & wiring.forward)
        found = {layer.main: layer.type for layer in map(layers.layer, made)}
        for main, kind in found.items():
            if main not in names:
                numbers[kind] += 1
                names[main] = f"{kind} {numbers[kind]}"
        taken.append(set(map(names.__getitem__, found)))
    common = set.intersection(*taken)
    if _differ(taken):
        yield _Varying("takes", [listed(sorted(each - common)) or "no mask" for each in taken])


def _differ(row: Sequence[object]) -> bool:
    return row.count(row[0]) < len(row)


def _width(leaves: list[Node]) -> _Varying:
    shapes = [leaf.shape or () for leaf in leaves]
    for axis, sizes in enumerate(zip(*shapes, strict=False)):
        if _differ(sizes):
            is_kernel = axis > 1 and (leaves[0].name or "weight").endswith("weight")
            return _Varying(
                "kernel" if is_kernel else "width", list(map(str, sizes)), not is_kernel
            )
    return _Varying("weight", list(map(shape_text, shapes)), is_size=True)


def _settings(label: str, row: list[Node]) -> Iterator[_Varying]:
    for subject, values in (
        ("dtype", [node.dtype for node in row]),
        ("device", [node.device for node in row]),
    ):
        if _differ(values):
            yield _Varying(subject, list(map(str, values)))
    attributes = [dict(node.attrs) for node in row] if _differ([node.attrs for node in row]) else []
    for key in dict.fromkeys(key for each in attributes for key in each):
        # An op that needs no gradient may record other attributes than autograd's node for it.
        usual = next(each[key] for each in attributes if key in each)
        missing = usual if _differ([node.op for node in row]) else "unset"
        texts = [each.get(key, missing) for each in attributes]
        if _differ(texts) and key in ("training", "train"):
            yield _Varying(label, [_MODES.get(text, text) for text in texts])
        elif _differ(texts):
            yield _Varying(f"{label} {setting_name(key)}", short_numbers(texts), key in _SIZES)


def _phrase(varying: _Varying, names: list[str]) -> str:
    subject, values, is_size = varying
    counts = Counter(values)
    is_trend = len(list(groupby(values))) == len(counts)
    if is_trend and (is_size or len(counts) > 2):
        return f"{subject} {values[0]} → {values[-1]}"
    if len(counts) > 2:
        return f"{subject} varies: {listed(list(counts))}"
    odd = counts.most_common()[1][0]
    which = [name for name, value in zip(names, values, strict=True) if value == odd]
    return f"{listed(ranges(which))} differ{'s' * (len(which) == 1)}: {subject} {odd}"


def short_names(instances: Sequence[Instance]) -> list[str]:
    """The number in the instances' names that tells them apart, or else their index."""
    names = [instance.name or "" for instance in instances]
    is_series = len(set(map(without_digits, names))) == 1
    columns = zip(*map(numbers_in, names if is_series else ()), strict=False)
    telling = [column for column in columns if len(set(column)) == len(instances)]
    return list(map(str, telling[0] if telling else range(len(instances))))
