"""Checks that recorded calls which have the shape of a pattern also compute its formula.

    0.5 * x * (1 + erf(x * -0.7071))          the ops of a GELU, and another function

A norm or an activation is worked out on a few numbers. In the others, the axes must agree.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence

from dotgrad.layers.matcher import Match
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.model.indices import index_parts
from dotgrad.model.node import DATA, Node

Vector = Sequence[float]


# Importing `statistics` for these would take longer than finding the layers of most models.
def _mean(values: Vector) -> float:
    return math.fsum(values) / len(values)


def _variance(values: Vector) -> float:
    centre = _mean(values)
    return _mean([(x - centre) ** 2 for x in values])


_SAMPLE = (-2.5, -0.7, 0.4, 1.0, 4.0)
_EACH: dict[str, Callable[..., float]] = {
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
    "Var": _variance,
    "Std": lambda x: math.sqrt(_variance(x)),
    "Sum": math.fsum,
    **dict.fromkeys(("Norm", "LinalgNorm", "LinalgVectorNorm"), lambda x: math.hypot(*x)),
}
_PERMUTATIONS = ("Transpose", "Permute")
_INTEGER = re.compile("-?[0-9]{1,9}")


def is_gelu(match: Match) -> bool:
    exact = [x / 2 * (1 + math.erf(x / math.sqrt(2))) for x in _SAMPLE]
    inner = [math.sqrt(2 / math.pi) * (x + 0.044715 * x**3) for x in _SAMPLE]
    rough = [x / 2 * (1 + math.tanh(y)) for x, y in zip(_SAMPLE, inner, strict=True)]
    return _computes(match, [exact, rough], 1e-4)


def is_rms_norm(match: Match) -> bool:
    return _is_norm(match, _SAMPLE)


def is_layer_norm(match: Match) -> bool:
    return _is_norm(match, [x - _mean(_SAMPLE) for x in _SAMPLE])


def is_unit_length(match: Match) -> bool:
    return _computes(match, [[x / math.hypot(*_SAMPLE) for x in _SAMPLE]], 1e-3)


def _is_norm(match: Match, values: Vector) -> bool:
    """Each parameter is 1 here, so the weight is 1 or 2, and the bias 0 or 1."""
    nodes, carried = match.wiring.nodes, match.weights.carried
    axes = {_axes(match, op) for op in match.ops if match.wiring.labels[op] in _STATISTICS}
    if len(axes) != 1:
        return False
    weights = [source for op in match.steps for source in match.inputs(op) if source in carried]
    for shape in (nodes[weight].shape or () for weight in weights):
        varying = {axis - len(shape) for axis, size in enumerate(shape) if size != 1}
        if varying and varying.isdisjoint(*axes):
            return False
    if not weights and axes == {frozenset([-2])}:  # Over time, as far as one can tell.
        return False
    size = math.sqrt(_mean([x * x for x in values]))
    options = [[gain * x / size + bias for x in values] for gain in (1, 2) for bias in (0, 1)]
    return _computes(match, options if weights else options[:1], 0.01)


def _computes(match: Match, options: list[list[float]], tolerance: float) -> bool:
    try:
        found = _evaluated(match)
    except (ArithmeticError, ValueError, TypeError):
        return False
    return found is None or any(math.dist(found, each) < tolerance for each in options)


def _evaluated(match: Match) -> Vector | None:
    """The result for the sample; None if a number came from the data. Other calls may raise."""
    wiring, carried = match.wiring, match.weights.carried
    values: dict[int, Vector] = {}
    given = set()
    for op in match.ops:
        label, arguments = wiring.labels[op], dict(wiring.nodes[op].attrs)
        operands = []
        for source in match.inputs(op):
            if source not in values and source not in carried:
                given.add(_before_casts(match, source))
            operands.append(
                values.get(source, [1.0] * len(_SAMPLE) if source in carried else _SAMPLE)
            )
        if DATA in arguments.values():
            return None
        for name, text in arguments.items() if label in _EACH else ():
            operands.insert(0 if name == "input" else len(operands), [float(text)] * len(_SAMPLE))
        if label in _EACH:
            values[op] = list(map(_EACH[label], *operands))
        elif label in _STATISTICS:
            values[op] = [_STATISTICS[label](operands[0])] * len(_SAMPLE)
        elif label not in _PERMUTATIONS or op in carried:
            values[op] = operands[0]
        if op not in values or len(given) > 1:
            raise ValueError
    return values[match.ops[-1]]


def _before_casts(match: Match, node: int) -> int:
    while match.wiring.labels[node] == "Cast" and node in match.wiring.moves:
        node = match.wiring.moves[node]
    return node


def _axes(match: Match, op: int) -> frozenset[int]:
    """Those that a call works along, counted from the end."""
    rank = len(match.wiring.nodes[match.inputs(op)[0]].shape or ())
    given = _INTEGER.findall(match.wiring.nodes[op].arguments.get("dim", ""))
    return frozenset(axis % (rank or 1) - rank for axis in map(int, given or range(rank)))


def is_attention(match: Match) -> bool:
    """The weights must add up to one along the axis that the last product sums over."""
    wiring, op = match.wiring, match.ops[-1]
    is_inverted = (
        wiring.labels[each] in ("Sub", "Div") and "input" in _given(wiring.nodes[each])
        for each in match.ops
    )
    if any(is_inverted):
        return False
    for at, source in enumerate(match.inputs(op)):
        axis = _summed_axis(wiring.nodes[op], at)
        while axis is not None and source in match.ops and wiring.inputs[source]:
            if wiring.labels[source] == "Softmax":
                return _axes(match, source) == {axis}
            total = match.inputs(source)[-1]
            if wiring.labels[source] == "Div" and wiring.labels[total] == "Sum":
                return _axes(match, total) == {axis}
            before = wiring.inputs[source][0]
            axis, source = _axis_before(wiring.nodes[source], axis), before
    return False


def is_linear(match: Match) -> bool:
    """An einsum must sum over just one axis of the matrix, which the data has too."""
    nodes = match.wiring.nodes
    for op in match.ops:
        if {"alpha", "beta"} & _given(nodes[op]):
            return False
        factors, _, result = nodes[op].arguments.get("equation", "").partition("->")
        if result:
            summed = set(factors) - {*result, ",", "."}
            return len(summed) == 1 and set.intersection(*map(set, factors.split(","))) == summed
    return True


def _given(call: Node) -> set[str]:
    return {name for name, _ in (*call.attrs, *call.constants)}


def _summed_axis(product: Node, operand: int) -> int | None:
    factors, _, result = product.arguments.get("equation", "").partition("->")
    if not result:
        return -1 - operand
    letters = [*factors.split(","), ""][operand].replace("...", "")
    summed = [at - len(letters) for at, letter in enumerate(letters) if letter not in result]
    return summed[0] if len(summed) == 1 else None


def _axis_before(call: Node, axis: int) -> int:
    """The axis of a call's input that becomes `axis` of its result, both counted from the end."""
    rank, arguments = len(call.shape or ()), call.arguments
    order = list(range(rank))
    if call.op == "aten::permute":
        order = list(map(int, _INTEGER.findall(arguments.get("dims", ""))))
    elif call.op == "aten::transpose":
        pair = [
            int(each)
            for each in _INTEGER.findall(f"{arguments.get('dim0')} {arguments.get('dim1')}")
        ]
        order = [sum(pair) - at if at in pair else at for at in order]
    return order[axis] - rank if -len(order) <= axis else axis


def is_rope(match: Match) -> bool:
    """Two tables, and each of a pair of features meets the other."""
    wiring = match.wiring
    products = [wiring.nodes[op] for op in match.ops if wiring.labels[op] == "Mul"]
    factors = [dict(each.attrs).get("other") for each in products]
    tables = [each.constants for each in products]
    # At the first position, every cosine is 1 and every sine 0.
    if not set(factors) <= {None, "0", "1"} or (
        len(tables) > 1 and all(tables) and len({*tables}) < 2
    ):
        return False
    cuts = [op for op in match.ops if wiring.labels[op] in ("Slice", "Select", "Split", "Unbind")]
    if not all(_cuts_features(match, op) for op in cuts):
        return False
    for op in match.ops:
        places = [_part(match, op, at) for at in range(len(match.inputs(op)))]
        if len(places) == 2 and None not in places:
            makers = map(wiring.before_reshapes, match.inputs(op))
            is_swap = any(wiring.labels[maker] == "Neg" for maker in makers)
            if places[0] == places[1] or (is_swap and places[1]):
                return False
    return True


def _cuts_features(match: Match, op: int) -> bool:
    """Along the last axis, or along one just before it that holds the pair."""
    arguments = match.wiring.nodes[op].arguments
    shape = match.wiring.nodes[match.inputs(op)[0]].shape or ()
    if "index" in arguments:
        parts = [part for part in index_parts(arguments["index"]) if part != "None"]
        axes = {at - len(shape) for at, part in enumerate(parts) if part != ":"}
    else:
        axes = set(_axes(match, op))
    return axes == {-1} or (axes == {-2} and shape[-2] == 2)


def _part(match: Match, op: int, at: int) -> bool | None:
    """Whether an input of `op` is made of the second of two parts; None if of no part alone."""
    wiring = match.wiring
    while (source := match.inputs(op)[at]) in match.ops and len(match.inputs(source)) == 1:
        if wiring.labels[source] in ("Split", "Unbind"):
            return bool(wiring.core.details.get((op, at), PLAIN_EDGE).result)
        if index := wiring.nodes[source].arguments.get("index"):
            return index_parts(index)[-1].partition(":")[0] not in ("", "0")
        op, at = source, 0
    return None
