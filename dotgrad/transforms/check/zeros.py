"""`zero`: gradients that are exactly zero, and the op that got a gradient but passed none on."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from dotgrad.model import ops
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.names import sorted_span_name
from dotgrad.model.paths import reached
from dotgrad.transforms.check.checked_graph import CheckedGraph, in_text

# Where these give zeros, their derivative is zero too.
_FLAT = re.compile("ReLU6?|Threshold|(Hards|S)igmoid|Softmax|Exp|Round|Floor|Ceil|Trunc|Sign|Sgn")
_DEAD = (
    "Every unit is dead, because all its inputs are negative{}. Check the bias and the "
    "initialisation of the layer before it, and the learning rate."
)
_CAUSES = {
    "ReLU|ReLU6|Hardswish|GELU|SiLU": _DEAD.format(""),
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
    users, sizes, nodes = checked.users(), checked.sizes, checked.nodes
    stops = {
        parameter: checked.zero_sources[using[0]]
        for parameter, using in users.items()
        if not any(map(sizes.get, (parameter, *using))) and 0 not in (nodes[using[0]].shape or ())
    }
    if not stops:
        yield from _weights_with_zero_input(checked, [one for one in users if sizes.get(one) == 0])
        return
    dead_factors, learning = _dead_factors(checked), _learning(checked)
    groups: dict[object, dict[int, int]] = defaultdict(dict)
    for parameter, stop in stops.items():
        if not checked.has_vanished(stop):  # Otherwise zero is only underflow.
            stop = dead_factors.get(stop, stop)
            groups[checked.kind_of_place(stop)][parameter] = stop
    for group in groups.values():
        starts = [*dict.fromkeys(group.values())]
        severity, cause = _cause(checked, starts[0], learning)
        modules = in_text(sorted_span_name(checked.outermost_modules(group)))
        text = (
            f"{checked.described(starts[0])} passes back a gradient of exactly zero to "
            f"{checked.amount(group)}: {modules}. {cause}"
        )
        yield checked.finding(starts, text, severity, map(checked.where, starts))


def _cause(checked: CheckedGraph, op: int, learning: set[int]) -> tuple[Severity, str]:
    label, attrs = checked.labels[op], dict(checked.nodes[op].attrs)
    normalised = set(re.findall(r"\d+", attrs.get("normalized_shape", "")))
    is_single = attrs.get("HxW") == "1" and attrs.get("C") == attrs.get("group")
    if (label == "LayerNorm" and normalised == {"1"}) or (label == "GroupNorm" and is_single):
        return "warning", (
            "It normalises each value by itself, so its result is always its bias. Remove it, or "
            "normalise over more than one value."
        )
    if _has_learning_factor(checked, op, learning):
        return "info", (
            "The op multiplies by a zero-initialised parameter that does get a gradient, so this "
            "ends after the first optimizer step."
        )
    hides_learning = any(checked.nodes[each].status == "hidden" for each in learning)
    if hides_learning and checked.nodes[op].status == "hidden":
        return "info", (
            "A reentrant checkpoint hides the op. It also holds a zero-initialised parameter that "
            "does get a gradient, so this probably ends after the first optimizer step."
        )
    if re.search("Drop|Stochastic", checked.module_class(op)):
        return "info", "The layer drops at random, and dropped everything in this batch."
    if label == "Hardtanh" and attrs.get("min_val") in ("0", "0.0"):
        return "warning", _DEAD.format(" or above the upper limit")
    if checked.category(op) in ("linear", "norm"):
        return "warning", (
            "Look for an all-zero weight whose input is zero too, and initialise it randomly. Or "
            "look for a hook that sets the gradient to zero."
        )
    return "warning", next(text for labels, text in _CAUSES.items() if re.fullmatch(labels, label))


def _learning(checked: CheckedGraph) -> set[int]:
    """The nodes whose values, if they are zeros, an optimizer step would change."""

    def can_change(node: int) -> bool:
        return bool(checked.sizes.get(node)) and not _FLAT.fullmatch(checked.labels[node])

    zeroed = checked.facts.zero_parameters or ()
    return set(reached(zeroed, checked.consumers.__getitem__, can_change))


def _has_learning_factor(checked: CheckedGraph, op: int, learning: set[int]) -> bool:
    """Whether a factor of the op will stop being zero. A bias is not a factor."""
    factors, carried = [*checked.inputs[op]], checked.layers.weights.carried
    if checked.category(op) in ("linear", "norm"):
        names = {each: checked.nodes[carried.get(each, each)].name or "" for each in factors}
        factors = [each for each in factors if not names[each].endswith("bias")]
    elif checked.labels[op] != "Mul":
        return False
    return len(factors) > 1 and not learning.isdisjoint(factors)


def _dead_factors(checked: CheckedGraph) -> dict[int, int]:
    """For a product with the zeros of a dead op, that op: it stops both factors' gradients."""
    stops, dead = set(checked.zero_sources.values()), {}
    for op in reversed(checked.backward_order):
        label, sources = checked.labels[op], checked.inputs[op]
        rearranges = len(sources) == 1 and ops.keeps_values(checked.nodes[op].op or "")
        if op in stops and _FLAT.fullmatch(label):
            dead[op] = op
        elif rearranges or label in ("Mul", "MatMul", "Dropout"):
            dead.update((op, dead[each]) for each in sources if each in dead)
    return dead


def _weights_with_zero_input(checked: CheckedGraph, parameters: list[int]) -> Iterator[Finding]:
    """Report matrices with a zero gradient. A bias before a norm rightly has none."""
    nodes = checked.nodes
    if weights := [x for x in parameters if sum((n or 0) > 1 for n in nodes[x].shape or ()) > 1]:
        text = (
            f"The gradient is exactly zero for {checked.amount(weights)}, although the ops that "
            "use them get a gradient. Their input is all zeros in this batch, as the first hidden "
            "state of an RNN is."
        )
        yield checked.finding(weights, text, "info", map(checked.where, weights))
