"""Checks that recorded calls which fit a pattern also compute its formula.

    0.5 * x * (1 + erf(x * -0.7071))          has the ops of a GELU, but is another function

A norm or an activation is evaluated on a few numbers. For the other layers, the axes must agree.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence

from dotgrad.layers.wiring import Wiring
from dotgrad.model.indices import index_parts
from dotgrad.model.node import DATA, Node
from dotgrad.model.sketches import rms

Vector = Sequence[float]


def _mean(values: Vector) -> float:
    """Importing `statistics` would take longer than finding the layers of most models."""
    return math.fsum(values) / len(values)


def _centred(values: Vector) -> Vector:
    mean = _mean(values)
    return [x - mean for x in values]


_SAMPLE = (-2.5, -0.7, 0.4, 1.0, 4.0)
_ELEMENTWISE: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": math.pow,
    "Sqrt": math.sqrt,
    "Rsqrt": lambda x: 1 / math.sqrt(x),
    "Reciprocal": lambda x: 1 / x,
    "Tanh": math.tanh,
    "Erf": math.erf,
}
_STATISTICS: dict[str, Callable[[Vector], float]] = {
    "Mean": _mean,
    "Var": lambda x: rms(_centred(x)) ** 2,
    "Std": lambda x: rms(_centred(x)),
    "Sum": math.fsum,
    **dict.fromkeys(("Norm", "LinalgNorm", "LinalgVectorNorm"), lambda x: math.hypot(*x)),
}
_PERMUTATIONS = ("Transpose", "Permute")
_INTEGER = re.compile("-?[0-9]{1,9}")


def _is_gelu(wiring: Wiring, calls: list[int]) -> bool:
    exact = [x / 2 * (1 + math.erf(x / math.sqrt(2))) for x in _SAMPLE]
    root = math.sqrt(2 / math.pi)
    rough = [x / 2 * (1 + math.tanh(root * (x + 0.044715 * x**3))) for x in _SAMPLE]
    return _computes(wiring, calls, [exact, rough], 1e-4)


def _is_unit_length(wiring: Wiring, calls: list[int]) -> bool:
    return _computes(wiring, calls, [[x / math.hypot(*_SAMPLE) for x in _SAMPLE]], 1e-3)


def _is_norm(wiring: Wiring, calls: list[int], values: Vector) -> bool:
    """Whether the calls turn the sample into `values` over their RMS, along a weight's axis."""
    axes = {wiring.axes(op) for op in calls if wiring.labels[op] in _STATISTICS}
    taken = (source for op in calls if op not in wiring.moves for source in wiring.inputs[op])
    shapes = [wiring.nodes[x].shape or () for x in taken if x in wiring.weights.carried]
    # Without a weight to say otherwise, the last axis but one is time.
    if len(axes) != 1 or (not shapes and axes == {frozenset([-2])}):
        return False
    for shape in shapes:
        varying = {axis - len(shape) for axis, size in enumerate(shape) if size != 1}
        if varying and varying.isdisjoint(*axes):
            return False
    # Each parameter is evaluated as 1, so `1 + weight` is 2.
    size = rms(values)
    options = [[gain * x / size + bias for x in values] for gain in (1, 2) for bias in (0, 1)]
    return _computes(wiring, calls, options if shapes else options[:1], 0.01)


def _computes(wiring: Wiring, calls: list[int], options: list[list[float]], within: float) -> bool:
    """Whether the calls turn the sample into one of `options`. True if that cannot be known."""
    if any(value == DATA for op in calls for _, value in wiring.nodes[op].attrs):
        return True
    try:
        found = _evaluated(wiring, calls)
    except (ArithmeticError, ValueError, TypeError):
        return False
    return any(math.dist(found, each) < within for each in options)


def _evaluated(wiring: Wiring, calls: list[int]) -> Vector:
    """The result for the sample. Raises if the calls take two inputs, or permute the one."""
    carried, values, given = wiring.weights.carried, dict[int, Vector](), set()
    for op in calls:
        label, operands = wiring.labels[op], []
        for source in wiring.inputs[op]:
            operands.append(values.get(source, _all(1) if source in carried else _SAMPLE))
            if source not in values and source not in carried:
                while wiring.labels[source] == "Cast" and source in wiring.moves:
                    source = wiring.moves[source]
                given.add(source)
        if len(given) > 1 or (label in _PERMUTATIONS and op not in carried):
            raise ValueError
        if label in _ELEMENTWISE:
            for name, text in wiring.nodes[op].attrs:
                operands.insert(0 if name == "input" else len(operands), _all(float(text)))
            values[op] = list(map(_ELEMENTWISE[label], *operands))
        elif label in _STATISTICS:
            values[op] = _all(_STATISTICS[label](operands[0]))
        else:
            values[op] = operands[0]
    return values[calls[-1]]


def _all(value: float) -> Vector:
    return [value] * len(_SAMPLE)


def _given(call: Node) -> set[str]:
    """The names of a call's arguments that are numbers or constants, and not the default."""
    return {name for name, _ in (*call.attrs, *call.constants)}


def _is_linear(wiring: Wiring, calls: list[int]) -> bool:
    """No summand is scaled, and an einsum sums over just one axis, which both factors have."""
    for call in map(wiring.nodes.__getitem__, calls):
        if {"alpha", "beta"} & _given(call):
            return False
        factors, _, result = call.arguments.get("equation", "").partition("->")
        if result:
            summed = set(factors) - {*result, ",", "."}
            return len(summed) == 1 and set.intersection(*map(set, factors.split(","))) == summed
    return True


def _is_attention(wiring: Wiring, calls: list[int]) -> bool:
    """The weights must add up to one along the axis that the last product sums over."""
    nodes, labels, inputs = wiring.nodes, wiring.labels, wiring.inputs
    if labels[calls[-1]] == "Attention":
        return True
    if any(labels[op] in ("Sub", "Div") and "input" in _given(nodes[op]) for op in calls):
        return False  # Such as `1 / scores`.
    for at, op in enumerate(inputs[calls[-1]]):
        axis = _summed_axis(nodes[calls[-1]], at)
        while axis is not None and op in calls and inputs[op]:
            if labels[op] == "Softmax":
                return wiring.axes(op) == {axis}
            if labels[op] == "Div" and labels[inputs[op][-1]] == "Sum":
                return wiring.axes(inputs[op][-1]) == {axis}
            if labels[op] in _PERMUTATIONS and (rank := len(nodes[op].shape or ())) >= -axis:
                axis = axis_order(nodes[op], rank)[axis] - rank
            op = inputs[op][0]
    return False


def _summed_axis(product: Node, operand: int) -> int | None:
    factors, _, result = product.arguments.get("equation", "").partition("->")
    if not result:
        return -1 - operand
    letters = [*factors.split(","), ""][operand].replace("...", "")
    summed = [at - len(letters) for at, letter in enumerate(letters) if letter not in result]
    return summed[0] if len(summed) == 1 else None


def axis_order(node: Node, rank: int) -> list[int]:
    """For each axis of the result of a Transpose or a Permute, that axis of its input."""
    given = " ".join(value for name, value in node.attrs if name in ("dims", "dim0", "dim1"))
    axes = [int(axis) % rank for axis in _INTEGER.findall(given)] or [0, 1 % rank]
    if len(axes) == rank and "dims" in dict(node.attrs):
        return axes
    return [{axes[0]: axes[-1], axes[-1]: axes[0]}.get(axis, axis) for axis in range(rank)]


def _is_rope(wiring: Wiring, calls: list[int]) -> bool:
    """There must be two different tables, and each feature of a pair must meet the other."""
    products = [wiring.nodes[op] for op in calls if wiring.labels[op] == "Mul"]
    tables = [each.constants for each in products]
    if len(tables) > 1 and all(tables) and len(set(tables)) < 2:
        return False
    # A table is one number only at the first position, where every cosine is 1 and every sine 0.
    if not {dict(each.attrs).get("other") for each in products} <= {None, "0", "1"}:
        return False
    for op in calls:
        is_cut = wiring.labels[op] in ("Slice", "Select", "Split", "Unbind")
        if is_cut and not _cuts_features(wiring, op):
            return False
        slots = _data_slots(wiring, op) if len(wiring.inputs[op]) == 2 else ()
        halves = [_is_second_half(wiring, calls, op, at) for at in slots]
        if halves and None not in halves:
            makers = map(wiring.before_reshapes, wiring.inputs[op])
            is_swap = any(wiring.labels[maker] == "Neg" for maker in makers)
            if halves[0] == halves[1] or (is_swap and halves[1]):
                return False
    return True


def _cuts_features(wiring: Wiring, op: int) -> bool:
    """Whether a selection cuts the last axis, or one of size 2 just before it."""
    shape = wiring.nodes[wiring.inputs[op][0]].shape or ()
    axes = wiring.axes(op)
    if index := dict(wiring.nodes[op].attrs).get("index"):
        parts = [part for part in index_parts(index) if part != "None"]
        axes = frozenset(at - len(shape) for at, part in enumerate(parts) if part != ":")
    return axes == {-1} or (axes == {-2} and shape[-2] == 2)


def _data_slots(wiring: Wiring, op: int) -> list[int]:
    return [at for at, each in enumerate(wiring.graph.inputs[op]) if each not in wiring.constants]


def _is_second_half(wiring: Wiring, calls: list[int], op: int, at: int) -> bool | None:
    """Which half of the features an input of `op` is made of; None if not of one alone."""
    while (source := wiring.graph.inputs[op][at]) in calls and len(wiring.inputs[source]) == 1:
        if wiring.labels[source] in ("Split", "Unbind"):
            return bool(wiring.graph.detail(op, at).result)
        if index := dict(wiring.nodes[source].attrs).get("index"):
            return index_parts(index)[-1].partition(":")[0] not in ("", "0")
        op, (at,) = source, _data_slots(wiring, source)
    return None


# By type of layer. Each takes the matched calls, in forward order.
CHECKS: dict[str, Callable[[Wiring, list[int]], bool]] = {
    "LayerNorm": lambda wiring, calls: _is_norm(wiring, calls, _centred(_SAMPLE)),
    "RMSNorm": lambda wiring, calls: _is_norm(wiring, calls, _SAMPLE),
    "Normalize": _is_unit_length,
    "GELU": _is_gelu,
    "RoPE": _is_rope,
    "Attention": _is_attention,
    "Linear": _is_linear,
}
