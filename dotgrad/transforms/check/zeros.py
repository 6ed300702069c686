"""Gradients that are exactly zero, traced to the op that got a gradient and passed none on."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.model.findings import Finding, Severity
from dotgrad.transforms.check.case import Case, spanned
from dotgrad.transforms.check.flow import has_vanished, trails

_RANDOM_LAYER = re.compile("Drop|Stochastic")
# Where these give zeros, their derivative is zero too.
_FLAT = re.compile("ReLU6?|Threshold|(Hards|S)igmoid|Softmax|Exp|Round|Floor|Ceil|Trunc|Sign|Sgn")
_CAUSES = {
    "ReLU|ReLU6|Hardswish|GELU|SiLU": "Every unit is dead: its input is negative throughout. Look "
    "at the bias and the initialisation of the layer before, and at the learning rate.",
    "Sigmoid|Tanh|Hardsigmoid|Hardtanh|Clamp(Min|Max)?": "It is saturated: every input lies where "
    "the function is flat. Scale or normalise its input.",
    "Softmax|LogSoftmax": "A saturated Softmax is the first thing to look at: print its input, and "
    "scale the data. Or it runs over a dimension of size 1, or the loss is its plain sum.",
    "Round|Floor|Ceil|Trunc|Sign|Sgn": "Its derivative is zero everywhere. A straight-through "
    "estimator passes the gradient on: x + (f(x) - x).detach().",
    "Mul|Where|MaskedFill": "Look for a factor or a mask that is zero throughout.",
    ".*": "Look at the values that it takes in or, in a custom Function, at what backward returns.",
}


def zero(case: Case) -> Iterator[Finding]:
    if not case.stops:
        return
    found, underflow = trails(case), False
    learning, gates = _learning(case), _shut_gates(case)
    groups: dict[object, dict[int, int]] = {}
    for subject, users in case.users.items():
        dead = not case.sizes.get(subject) and not any(case.sizes[user] for user in users)
        if dead and 0 not in (case.graph.nodes[users[0]].shape or ()):
            stop = case.stops[users[0]]
            # Behind a gradient that has vanished, zero is only underflow.
            if has_vanished(case, found, stop):
                underflow = True
            else:
                stop = gates.get(stop, stop)
                groups.setdefault(case.kind_of_place(stop), {})[subject] = stop
    for group in groups.values():
        starts = list(dict.fromkeys(group.values()))
        severity, cause = _cause(case, starts[0], learning)
        text = (
            f"The gradient is exactly zero behind {case.described(starts[0])}, for "
            f"{case.amount(group)}: {spanned(case.holders(group).values())}. {cause}"
        )
        yield Finding("zero", severity, spanned(map(case.where, starts)), text, tuple(starts))
    if not groups and not underflow:
        yield from _idle_weights(case)


def _cause(case: Case, stop: int, learning: set[int]) -> tuple[Severity, str]:
    graph, label = case.graph, case.label(stop)
    if _normalises_single_values(case, stop):
        return "warning", (
            "It normalises each value by itself, so its result is its bias, whatever goes in. "
            "Remove it, or normalise over more than one value."
        )
    if _has_learning_factor(case, stop, learning):
        return "info", (
            "The op's other factor comes from an all-zero parameter that does get a gradient, as "
            "a zero-initialised layer's does, so this ends with the first optimizer step."
        )
    if _RANDOM_LAYER.search(graph.classes.get(graph.nodes[stop].module or "", "")):
        return "info", "The layer drops at random, and dropped everything in this batch."
    if case.category(stop) in ("linear", "norm"):
        return "warning", (
            "Look for an all-zero weight, which cannot learn while its input is zero too, and "
            "initialise it at random. Or look for a hook that zeroes the gradient."
        )
    return "warning", next(text for names, text in _CAUSES.items() if re.fullmatch(names, label))


def _normalises_single_values(case: Case, op: int) -> bool:
    attrs = dict(case.graph.nodes[op].attrs)
    if case.label(op) == "GroupNorm":
        return attrs.get("HxW") == "1" and attrs.get("C") == attrs.get("group")
    shape = attrs.get("normalized_shape", "")
    return case.label(op) == "LayerNorm" and set(re.findall(r"\d+", shape)) == {"1"}


def _learning(case: Case) -> set[int]:
    """The nodes whose values, if they are zeros, an optimizer step would change."""
    learning: set[int] = set()
    zeroed = set(case.graph.facts.zero_parameters or ())
    for index in reversed(case.backward_order):
        sources = case.graph.inputs[index]
        follows = not learning.isdisjoint(sources) and not _FLAT.fullmatch(case.label(index))
        if case.sizes.get(index) and (follows or index in zeroed):
            learning.add(index)
    return learning


def _has_learning_factor(case: Case, op: int, learning: set[int]) -> bool:
    """A bias does not count: it learns even where the weight and the input are both stuck at 0."""
    factors = case.graph.inputs[op]
    if case.category(op) in ("linear", "norm"):
        parameters = (case.graph.nodes[case.carriers.get(each, each)] for each in factors)
        pairs = zip(factors, parameters, strict=True)
        factors = tuple(each for each, node in pairs if not (node.name or "").endswith("bias"))
    elif case.label(op) != "Mul":
        return False
    return len(factors) > 1 and not learning.isdisjoint(factors)


def _shut_gates(case: Case) -> dict[int, int]:
    """For a product with the zeros of a dead op, that op: it stops both factors' gradients."""
    stops = set(case.stops.values())
    gates: dict[int, int] = {}
    for op in reversed(case.backward_order):
        label, sources = case.label(op), case.graph.inputs[op]
        rearranges = len(sources) == 1 and case.category(op) == "shape"
        if op in stops and _FLAT.fullmatch(label):
            gates[op] = op
        elif rearranges or label in ("Mul", "MatMul", "Dropout"):
            gates.update((op, gates[each]) for each in sources if each in gates)
    return gates


def _idle_weights(case: Case) -> Iterator[Finding]:
    """Vectors are left alone: a bias before a norm, or on attention's keys, has no gradient."""
    nodes = case.graph.nodes
    idle = [
        subject
        for subject in case.users
        if case.sizes.get(subject) == 0
        and nodes[subject].elements > max(filter(None, nodes[subject].shape or ()), default=1)
    ]
    if idle:
        text = (
            f"The gradient is exactly zero for {case.amount(idle)}, though the ops that use them "
            "get one. What they multiply is all zeros in this batch, as a first hidden state is."
        )
        yield Finding("zero", "info", spanned(map(case.where, idle)), text, tuple(idle))
