"""Gradients that are exactly zero, traced to the op that got a gradient and passed none on."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.model.findings import Finding, Severity
from dotgrad.transforms.check.case import Case, spanned
from dotgrad.transforms.check.flow import has_vanished, trails

_RANDOM_LAYER = re.compile("Drop|Stochastic")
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
    groups: dict[object, dict[int, int]] = {}
    for subject, users in case.users.items():
        dead = not case.sizes.get(subject) and not any(case.sizes[user] for user in users)
        if dead and 0 not in (case.graph.nodes[users[0]].shape or ()):
            stop = case.stops[users[0]]
            # Behind a gradient that has vanished, zero is only underflow.
            if has_vanished(case, found, stop):
                underflow = True
            else:
                groups.setdefault(case.kind_of_place(stop), {})[subject] = stop
    for group in groups.values():
        starts = list(dict.fromkeys(group.values()))
        severity, cause = _cause(case, starts[0])
        text = (
            f"The gradient is exactly zero behind {case.described(starts[0])}, for "
            f"{case.amount(group)}: {spanned(case.holders(group).values())}. {cause}"
        )
        yield Finding("zero", severity, spanned(map(case.where, starts)), text, tuple(starts))
    if not groups and not underflow:
        yield from _idle_weights(case)


def _cause(case: Case, stop: int) -> tuple[Severity, str]:
    graph, label = case.graph, case.label(stop)
    multiplies = label == "Mul" or case.category(stop) in ("linear", "norm")
    if multiplies and _has_learning_factor(case, stop):
        return "info", (
            "The op multiplies by zeros that do get a gradient, as a zero-initialised layer does, "
            "so this ends with the first optimizer step."
        )
    if _RANDOM_LAYER.search(graph.classes.get(graph.nodes[stop].module or "", "")):
        return "info", "The layer drops at random, and dropped everything in this batch."
    return "warning", next(text for names, text in _CAUSES.items() if re.fullmatch(names, label))


def _has_learning_factor(case: Case, op: int) -> bool:
    """A bias does not count: it learns even where the weight and the input are both stuck at 0."""
    factors = case.graph.inputs[op]
    if case.label(op) != "Mul":
        parameters = (case.graph.nodes[case.carriers.get(each, each)] for each in factors)
        pairs = zip(factors, parameters, strict=True)
        factors = tuple(each for each, node in pairs if not (node.name or "").endswith("bias"))
    return len(factors) > 1 and any(case.sizes.get(each) for each in factors)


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
