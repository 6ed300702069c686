"""What the rules need. Each function returns why a graph lacks it, or None if the graph has it."""

from __future__ import annotations

from dotgrad.transforms.check.checked_graph import CheckedGraph

_EXPORT = "make the graph with `dotgrad export` or `dotgrad record`"
_NO_FORWARD_PASS = f"the input says too little about the forward pass; {_EXPORT}"


def gradients(checked: CheckedGraph) -> str | None:
    if any(checked.nodes[node].kind != "output" for node in checked.sizes):
        return None
    if checked.facts.error and checked.facts.cotangent:
        return "the backward pass failed before any gradient was measured"
    if checked.is_log:
        return "the log gives shapes but no norms"
    return f"no gradient was measured; {_EXPORT}, with --grads"


def values(checked: CheckedGraph) -> str | None:
    """A forward pass can be at fault while every gradient is finite."""
    return None if checked.facts.non_finite_forward else gradients(checked)


def backward_pass(checked: CheckedGraph) -> str | None:
    return None if checked.facts.error or checked.is_log else gradients(checked)


def all_parameters(checked: CheckedGraph) -> str | None:
    are_listed = checked.facts.all_parameters or any(node.status for node in checked.nodes)
    return None if are_listed else _NO_FORWARD_PASS


def outputs(checked: CheckedGraph) -> str | None:
    if any(node.kind == "output" or "Backward" in (node.op or "") for node in checked.nodes):
        return None
    return "the input is not an autograd graph"


def loss(checked: CheckedGraph) -> str | None:
    if not any(checked.inputs):
        return "the input has no connected ops"
    origins = checked.probabilities
    last = [checked.labels[origins[node]] for node in checked.graph.outputs if node in origins]
    if last and "loss" not in map(checked.category, range(len(checked.nodes))):
        return (
            f"the model ends in {min(last)} and its loss is not in the graph; make sure that "
            "the loss takes probabilities, or add it with `dotgrad export --loss`"
        )
    return None


def loss_shapes(checked: CheckedGraph) -> str | None:
    has_shapes = any(node.kind == "op" and node.shape for node in checked.nodes)
    return None if has_shapes and not checked.is_log else _NO_FORWARD_PASS


def loss_flow(checked: CheckedGraph) -> str | None:
    """Only a traced forward pass shows the ops that need no gradient."""
    return _NO_FORWARD_PASS if checked.facts.idle_ops is None else None


def sample_probe(checked: CheckedGraph) -> str | None:
    return _not_probed(checked) if checked.facts.mixes_samples is None else None


def targets(checked: CheckedGraph) -> str | None:
    """Only a model that embeds ids has tokens as its targets."""
    embeds = "Embedding" in checked.labels or "Embedding" in checked.graph.classes.values()
    is_seen = checked.facts.token_loss is not None or checked.facts.leaks_target is not None
    return _not_probed(checked) if embeds and not is_seen else None


def target_probe(checked: CheckedGraph) -> str | None:
    is_unprobed = checked.facts.token_loss is not None and checked.facts.leaks_target is None
    return _not_probed(checked) if is_unprobed else targets(checked)


def _not_probed(checked: CheckedGraph) -> str:
    reason = "no sample could be followed through the model"
    return gradients(checked) or (
        f"{reason}. Inside a script, dotgrad does not try this through compiled code, a "
        "checkpoint, a custom Function or sharded weights, or when memory is short. To check it, "
        f"run `dotgrad export FILE.py:{checked.graph.title or 'Model'} --grads --loss EXPR | "
        "dotgrad check -`"
        if checked.facts.recorded
        else f"{reason}; this needs two or more samples, on the first axis of input and output"
    )


def kind_of_hook(checked: CheckedGraph) -> str | None:
    """A legacy hook shows in a log only through a shape that does not fit."""
    if checked.is_log and not (checked.facts.legacy_hook or checked.layers.weights.carried):
        return "nothing in the log tells which kind of hook wrote it"
    return None
