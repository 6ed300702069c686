"""What a rule needs. Each function returns why a graph lacks it, or None if the graph has it."""

from __future__ import annotations

from dotgrad.transforms.check.checked_graph import CheckedGraph
from dotgrad.transforms.check.wiring import squashed

_EXPORT = "make the graph with `dotgrad export` or `dotgrad record`"


def gradients(checked: CheckedGraph) -> str | None:
    if any(checked.graph.nodes[node].kind != "output" for node in checked.sizes):
        return None
    if checked.graph.facts.error and checked.graph.facts.cotangent:
        return "the backward pass failed before any gradient was measured"
    if checked.is_log:
        return "the log gives shapes but no norms"
    return f"no gradient was measured; {_EXPORT}, with --grads"


def values(checked: CheckedGraph) -> str | None:
    """A forward pass can be at fault while every gradient is finite."""
    return None if checked.graph.facts.non_finite_forward else gradients(checked)


def backward_pass(checked: CheckedGraph) -> str | None:
    return None if checked.graph.facts.error or checked.is_log else gradients(checked)


def all_parameters(checked: CheckedGraph) -> str | None:
    graph = checked.graph
    if graph.facts.all_parameters or any(node.status for node in graph.nodes):
        return None
    return f"the input does not list the parameters that are outside the graph; {_EXPORT}"


def outputs(checked: CheckedGraph) -> str | None:
    nodes = checked.graph.nodes
    if any(node.kind == "output" for node in nodes) or any(
        "Backward" in (node.op or "") for node in nodes
    ):
        return None
    return "the input is not an autograd graph"


def loss(checked: CheckedGraph) -> str | None:
    if not any(checked.graph.inputs):
        return "the input has no connected ops"
    origins = squashed(checked)
    last = sorted(
        checked.op(origins[output]) for output in checked.graph.outputs if output in origins
    )
    if last and not any(checked.category(node) == "loss" for node in checked.backward_order):
        return (
            f"the model ends in {last[0]} and its loss is not in the graph; make sure that "
            "the loss takes probabilities, or add it with `dotgrad export --loss`"
        )
    return None


def loss_shapes(checked: CheckedGraph) -> str | None:
    """A graph that does not end in one number has no loss that could be at fault."""
    nodes = checked.graph.nodes
    if checked.is_log or not any(node.kind == "op" and node.shape for node in nodes):
        return f"the input does not give the shapes of a loss's ops; {_EXPORT}"
    return None


def loss_flow(checked: CheckedGraph) -> str | None:
    if checked.graph.facts.idle_ops is None:
        return f"the input does not show the ops that need no gradient; {_EXPORT}"
    return None


def probe(checked: CheckedGraph) -> str | None:
    if checked.graph.facts.mixes_samples is not None:
        return None
    return gradients(checked) or _not_probed(checked)


def targets(checked: CheckedGraph) -> str | None:
    """Only a model that embeds ids has such targets."""
    graph, facts = checked.graph, checked.graph.facts
    labels = {*map(checked.op, range(len(graph.nodes))), *graph.classes.values()}
    is_seen = facts.token_loss is not None or facts.leaks_target is not None
    if "Embedding" not in labels or is_seen:
        return None
    return gradients(checked) or _not_probed(checked)


def target_probe(checked: CheckedGraph) -> str | None:
    facts = checked.graph.facts
    is_unprobed = facts.token_loss is not None and facts.leaks_target is None
    return _not_probed(checked) if is_unprobed else targets(checked)


def _not_probed(checked: CheckedGraph) -> str:
    reason = "no sample could be followed through the model"
    if not checked.graph.facts.recorded:
        return (
            f"{reason}; this needs two or more samples, on the first axis of the input and of "
            "the output"
        )
    target = f"FILE.py:{checked.graph.title or 'Model'}"
    return (
        f"{reason}. Inside a script, dotgrad does not try this through compiled code, a "
        "checkpoint, a custom Function or sharded weights, or when memory is short. To check it, "
        f"run `dotgrad export {target} --grads --loss EXPR | dotgrad check -`"
    )


def telling_log(checked: CheckedGraph) -> str | None:
    """Only a log can have this fault, and it shows only in a shape that does not fit."""
    is_of_hooks = checked.is_log and not checked.weights.carried
    if is_of_hooks and not checked.graph.facts.legacy_hook:
        return "nothing in the log tells which kind of hook wrote it"
    return None
