"""The FLOPs of a forward pass, computed from an export's calls.

They are 2 for each multiply-add of a matrix product, a convolution or attention, which counts as
the whole square, masked or not. Norms, activations and sums count as nothing, as is usual.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from dotgrad.base.wording import listed
from dotgrad.model import ops
from dotgrad.model.calls import CallGraph, call_graph
from dotgrad.model.derived import once_per_graph
from dotgrad.model.graph import Graph

_KnownShape = Sequence[int]

# Matches torch's other functions that multiply matrices. Any function of another library may too.
_HAS_PRODUCTS = re.compile(
    r"(?:^|_)(?:\w*(?:mm|mv|dot|fft|stft|matmul)[2n]?|conv(?:olution|[123]d)?|attention|rnn|lstm"
    r"|linear|matrix|[cp]dist|solve|p?inverse|cholesky|svd|qr|det|inner|cov|corrcoef|affine|grad)"
    r"(?:_|$)|^linalg_(?!vector_norm|norm|cross)"
)


class Flops(NamedTuple):
    """The FLOPs of each node. `unknown` counts the calls of each function with an unknown cost."""

    by_node: dict[int, float]
    unknown: Counter[str]


class _Operation(NamedTuple):
    """One call. `taken` has the shape of each operand by its slot, but no constant."""

    taken: dict[int, _KnownShape]
    weights: list[_KnownShape]
    result: _KnownShape
    arguments: dict[str, str]


@once_per_graph
def flops_of(stored: Graph) -> Flops:
    flops, calls = Flops({}, Counter()), call_graph(stored)
    for index, node in enumerate(calls.graph.nodes):
        if node.op is None or (formula := _formula(node.op)) is None:
            continue
        try:
            counts = formula(_described(calls, index))
        except (LookupError, TypeError):  # Also if an operand is a constant, or has no shape.
            flops.unknown[node.op.rpartition("::")[2]] += 1
            continue
        places = _products(stored, calls, index) if len(counts) > 1 else [calls.places[index]]
        for place, count in zip(places, counts, strict=True):
            flops.by_node[place] = flops.by_node.get(place, 0) + 2 * count
    return flops


def unknown_costs(stored: Graph) -> str | None:
    """The sentence that goes with any total of FLOPs that leaves some calls out."""
    names = [f"{name} ×{count:,}" for name, count in flops_of(stored).unknown.most_common()]
    return f"Not counted, as their FLOPs are unknown: {listed(names, most=12)}." if names else None


@lru_cache(maxsize=4096)
def _formula(op: str) -> Callable[[_Operation], list[int]] | None:
    """What counts the multiply-adds of a function; None if it multiplies no matrices."""
    namespace, _, name = op.rpartition("::")
    default = _unknown if namespace != "aten" or _HAS_PRODUCTS.search(name) else None
    return _FORMULAS.get(re.sub("[123]d$", "", name.lstrip("_")), default)


def _unknown(call: _Operation) -> list[int]:
    raise LookupError


def _described(calls: CallGraph, index: int) -> _Operation:
    graph, taken, weights = calls.graph, {}, []
    for at, source in enumerate(graph.inputs[index]):
        several, result = calls.shapes.get(source, ()), graph.detail(index, at).result
        shape = several[result] if result < len(several) else graph.nodes[source].shape
        taken[graph.slot(index, at)] = shape
        weights += [shape] if graph.nodes[source].is_parameter else []
    node = graph.nodes[index]
    return _Operation(taken, weights, node.shape, node.arguments)  # type: ignore[arg-type]


def _products(stored: Graph, calls: CallGraph, index: int) -> list[int]:
    """The ops of torch's own attention that project its inputs, attend, and project its result."""
    labels = {op: ops.label(stored.nodes[op].op or "") for op in sorted(calls.held[index])}
    linear = [op for op in labels if labels[op] in ("Linear", "MatMul")] or [calls.places[index]]
    core = next((op for op in labels if labels[op] in ("Attention", "Softmax")), linear[0])
    return [linear[0], core, linear[-1]]


def _linear(call: _Operation) -> list[int]:
    return [math.prod(call.result) * (call.taken.get(0) or call.taken[1])[-1]]


def _matmul(call: _Operation, first: int = 0) -> list[int]:
    inner = call.taken[first][-1] if first in call.taken else call.taken[first + 1][-2:][0]
    return [math.prod(call.result) * inner]


def _grouped(call: _Operation) -> list[int]:
    left, right = call.taken[0], call.taken[1]
    return _matmul(call) if max(len(left), len(right)) > 2 else [math.prod(left) * right[-1]]


def _attention(call: _Operation) -> list[int]:
    depth, keys = call.taken[0][-1], (call.taken.get(1) or call.taken[2])[-2]
    return [math.prod(call.result[:-1]) * keys * (depth + call.result[-1])]


def _multi_head(call: _Operation) -> list[int]:
    inputs, width = [call.taken[slot] for slot in range(3)], call.result[-1]
    outputs = math.prod(call.result)
    return [sum(map(math.prod, inputs)) * width, 2 * outputs * inputs[1][0], outputs * width]


def _recurrent(call: _Operation) -> list[int]:
    """Every weight matrix is applied once to each item of each sequence."""
    matrices = sum(math.prod(shape) for shape in call.weights if len(shape) == 2)
    if not matrices:  # They are computed, as under weight normalisation.
        raise LookupError
    return [math.prod(call.taken[0][:-1]) * matrices]


def _einsum(call: _Operation) -> list[int]:
    """From left to right, as torch does without `opt_einsum`. Only a sum makes it a product."""
    left, _, result = call.arguments["equation"].partition("->")
    terms, sizes = left.split(","), dict[str, int]()
    shapes = [call.taken.get(slot) for slot in range(1, len(terms) + 1)]
    for term, shape in [*zip(terms, shapes, strict=True), (result, call.result)]:
        before, _, after = term.partition("...")
        if shape is not None:
            stop = len(shape) - len(after)
            named = [*shape[: len(before)], math.prod(shape[len(before) : stop]), *shape[stop:]]
            for letter, size in zip(f"{before}.{after}", named, strict=True):
                sizes[letter] = max(size, sizes.get(letter, 0))
    count, held = 0, set(terms[0])
    for at, term in enumerate(terms[1:], 2):
        later = set(result).union(*terms[at:])
        if shared := held.intersection(term) - later:
            count += math.prod(sizes[letter] for letter in shared | (held.union(term) & later))
        held = held.union(term) & later
    return [count]


def _tensordot(call: _Operation) -> list[int]:
    return [math.isqrt(math.prod([*call.taken[0], *call.taken[1], *call.result]))]


_FORMULAS: dict[str, Callable[[_Operation], list[int]]] = {
    "linear": _linear,
    "bilinear": lambda call: [math.prod(call.result) * math.prod(call.taken[2][1:])],
    **dict.fromkeys(("matmul", "mv", "dot", "vdot"), _matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), lambda call: _matmul(call, 1)),
    "grouped_mm": _grouped,
    "conv": lambda call: [math.prod(call.result) * math.prod(call.taken[1][1:])],
    "conv_transpose": lambda call: [math.prod(call.taken[0]) * math.prod(call.taken[1][1:])],
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    **dict.fromkeys(("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"), _recurrent),
    "einsum": _einsum,
    "tensordot": _tensordot,
}
