"""Gradients that are exactly zero, traced to the op that got a gradient and passed none on."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.model import ops
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.names import sorted_span_name
from dotgrad.transforms.check.checked_graph import CheckedGraph, finding_in
from dotgrad.transforms.check.flow import gradient_paths, has_vanished

_RANDOM_LAYER = re.compile("Drop|Stochastic")
# Where these give zeros, their derivative is zero too.
_FLAT = re.compile("ReLU6?|Threshold|(Hards|S)igmoid|Softmax|Exp|Round|Floor|Ceil|Trunc|Sign|Sgn")
_CAUSES = {
    "ReLU|ReLU6|Hardswish|GELU|SiLU": "Every unit is dead, because all its inputs are negative. "
    "Check the bias and the initialisation of the layer before it, and the learning rate.",
    "Sigmoid|Tanh|Hardsigmoid|Hardtanh|Clamp(Min|Max)?": "It is saturated: every input lies where "
    "the function is flat. Scale or normalise its input.",
    "Softmax|LogSoftmax": "A saturated Softmax is the likely cause: print its input, and normalise "
    "the data. It may also run over an axis of size 1, or the loss may be just its sum.",
    "Round|Floor|Ceil|Trunc|Sign|Sgn": "Its derivative is zero everywhere. To let the gradient "
    "through, use a straight-through estimator: x + (f(x) - x).detach().",
    "Mul|Where|MaskedFill": "Look for a factor or a mask that is all zeros.",
    ".*": "Check its input values. In a custom Function, check what backward returns.",
}


def zero(checked: CheckedGraph) -> Iterator[Finding]:
    if not checked.zero_sources:
        return
    found, underflow = gradient_paths(checked), False
    learning, dead_factors = _learning(checked), _dead_factors(checked)
    groups: dict[object, dict[int, int]] = {}
    for subject, users in checked.users.items():
        dead = not checked.sizes.get(subject) and not any(checked.sizes[user] for user in users)
        if dead and 0 not in (checked.graph.nodes[users[0]].shape or ()):
            stop = checked.zero_sources[users[0]]
            # Behind a gradient that has vanished, zero is only underflow.
            if has_vanished(checked, found, stop):
                underflow = True
            else:
                stop = dead_factors.get(stop, stop)
                groups.setdefault(checked.kind_of_place(stop), {})[subject] = stop
    for group in groups.values():
        starts = list(dict.fromkeys(group.values()))
        severity, cause = _cause(checked, starts[0], learning)
        modules = sorted_span_name(checked.outermost_modules(group).values())
        text = (
            f"{checked.described(starts[0])} passes back a gradient of exactly zero to "
            f"{checked.amount(group)}: {modules}. {cause}"
        )
        yield finding_in("zero", severity, map(checked.where, starts), text, starts)
    if not groups and not underflow:
        yield from _weights_with_zero_input(checked)


def _cause(checked: CheckedGraph, stop: int, learning: set[int]) -> tuple[Severity, str]:
    graph, label = checked.graph, checked.op(stop)
    if _normalises_single_values(checked, stop):
        return "warning", (
            "It normalises each value by itself, so its result is always its bias. Remove it, or "
            "normalise over more than one value."
        )
    if _has_learning_factor(checked, stop, learning):
        return "info", (
            "The op multiplies by a zero-initialised parameter that does get a gradient, so this "
            "ends after the first optimizer step."
        )
    if graph.nodes[stop].status == "hidden" and any(
        graph.nodes[each].status == "hidden" for each in learning
    ):
        return "info", (
            "A reentrant checkpoint hides the op. It also holds a zero-initialised parameter that "
            "does get a gradient, so this probably ends after the first optimizer step."
        )
    if _RANDOM_LAYER.search(graph.classes.get(graph.nodes[stop].module or "", "")):
        return "info", "The layer drops at random, and dropped everything in this batch."
    if label == "Hardtanh" and dict(graph.nodes[stop].attrs).get("min_val") in ("0", "0.0"):
        return "warning", (
            "Every unit is dead, because all its inputs are negative or above the upper limit. "
            "Check the bias and the initialisation of the layer before it, and the learning rate."
        )
    if checked.category(stop) in ("linear", "norm"):
        return "warning", (
            "Look for an all-zero weight whose input is zero too, and initialise it randomly. Or "
            "look for a hook that sets the gradient to zero."
        )
    return "warning", next(text for names, text in _CAUSES.items() if re.fullmatch(names, label))


def _normalises_single_values(checked: CheckedGraph, op: int) -> bool:
    attrs = dict(checked.graph.nodes[op].attrs)
    if checked.op(op) == "GroupNorm":
        return attrs.get("HxW") == "1" and attrs.get("C") == attrs.get("group")
    shape = attrs.get("normalized_shape", "")
    return checked.op(op) == "LayerNorm" and set(re.findall(r"\d+", shape)) == {"1"}


def _learning(checked: CheckedGraph) -> set[int]:
    """The nodes whose values, if they are zeros, an optimizer step would change."""
    learning: set[int] = set()
    zeroed = set(checked.graph.facts.zero_parameters or ())
    for index in reversed(checked.backward_order):
        sources = checked.graph.inputs[index]
        follows = not learning.isdisjoint(sources) and not _FLAT.fullmatch(checked.op(index))
        if checked.sizes.get(index) and (follows or index in zeroed):
            learning.add(index)
    return learning


def _has_learning_factor(checked: CheckedGraph, op: int, learning: set[int]) -> bool:
    """A bias does not count: it learns even where the weight and the input are both stuck at 0."""
    factors = checked.graph.inputs[op]
    if checked.category(op) in ("linear", "norm"):
        parameters = (
            checked.graph.nodes[checked.weights.carried.get(each, each)] for each in factors
        )
        pairs = zip(factors, parameters, strict=True)
        factors = tuple(each for each, node in pairs if not (node.name or "").endswith("bias"))
    elif checked.op(op) != "Mul":
        return False
    return len(factors) > 1 and not learning.isdisjoint(factors)


def _dead_factors(checked: CheckedGraph) -> dict[int, int]:
    """For a product with the zeros of a dead op, that op: it stops both factors' gradients."""
    stops = set(checked.zero_sources.values())
    dead_factors: dict[int, int] = {}
    for op in reversed(checked.backward_order):
        label, sources = checked.op(op), checked.graph.inputs[op]
        rearranges = len(sources) == 1 and ops.keeps_values(checked.graph.nodes[op].op or "")
        if op in stops and _FLAT.fullmatch(label):
            dead_factors[op] = op
        elif rearranges or label in ("Mul", "MatMul", "Dropout"):
            dead_factors.update(
                (op, dead_factors[each]) for each in sources if each in dead_factors
            )
    return dead_factors


def _weights_with_zero_input(checked: CheckedGraph) -> Iterator[Finding]:
    """Vectors are left alone: a bias before a norm, or on attention's keys, has no gradient."""
    nodes = checked.graph.nodes
    idle = [
        subject
        for subject in checked.users
        if checked.sizes.get(subject) == 0
        and nodes[subject].elements > max(filter(None, nodes[subject].shape or ()), default=1)
    ]
    if idle:
        text = (
            f"The gradient is exactly zero for {checked.amount(idle)}, although the ops that use "
            "them get a gradient. Their input is all zeros in this batch, as the first hidden "
            "state of an RNN is."
        )
        yield finding_in("zero", "info", map(checked.where, idle), text, idle)
