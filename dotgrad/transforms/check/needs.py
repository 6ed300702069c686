"""What a rule needs. Each function returns why a graph lacks it, or None if the graph has it."""

from __future__ import annotations

from dotgrad.transforms.check.case import Case
from dotgrad.transforms.check.wiring import squashed

_EXPORT = "make the graph with `dotgrad export` or `dotgrad record`"


def gradients(case: Case) -> str | None:
    if any(case.graph.nodes[node].kind != "output" for node in case.sizes):
        return None
    if case.graph.facts.error and case.graph.facts.cotangent:
        return "the backward pass failed at once"
    if case.is_log:
        return "the log gives shapes but no norms"
    return f"no gradient was measured; {_EXPORT}, with --grads"


def backward_pass(case: Case) -> str | None:
    return None if case.graph.facts.error or case.is_log else gradients(case)


def all_parameters(case: Case) -> str | None:
    graph = case.graph
    if graph.facts.all_parameters or any(node.status for node in graph.nodes):
        return None
    return f"the input does not list the parameters that are outside the graph; {_EXPORT}"


def outputs(case: Case) -> str | None:
    nodes = case.graph.nodes
    if any(node.kind == "output" for node in nodes) or any(
        "Backward" in (node.op or "") for node in nodes
    ):
        return None
    return "the input is not an autograd graph"


def loss(case: Case) -> str | None:
    if not any(case.graph.inputs):
        return "the input has no connected ops"
    origins = squashed(case)
    last = sorted(case.label(origins[output]) for output in case.graph.outputs if output in origins)
    if last and not any(case.category(node) == "loss" for node in case.backward_order):
        return (
            f"the model ends in {last[0]} and its loss is not in the graph; make sure that "
            "the loss takes probabilities, or add it with `dotgrad export --loss`"
        )
    return None


def telling_log(case: Case) -> str | None:
    """Only a log can have this fault, and it shows only in a shape that does not fit."""
    if case.is_log and not case.graph.facts.legacy_hook:
        return "nothing in the log tells which kind of hook wrote it"
    return None
