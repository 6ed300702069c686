"""Backward passes that went wrong: errors, NaN, and hooks that mislead."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from dotgrad.model.findings import Finding, Severity
from dotgrad.model.names import lineage
from dotgrad.transforms.check.checked_graph import CheckedGraph

_DETACH = (
    "Call detach() on whatever you keep from the last step, such as a hidden state, or add up the "
    "losses and call backward() once."
)
_REMEDIES = {
    "in-?place": "A tensor that the op needs was overwritten before the backward pass. Do the "
    "change out of place (x = x + y instead of x += y, or inplace=False), or clone() the tensor "
    "first. If an optimizer step overwrote it, call step() after every backward() that needs the "
    "old weights.",
    "a second time": "An earlier backward pass freed this part of the graph. " + _DETACH,
    "No grad accumulator": "A leaf that the graph saved has lost its AccumulateGrad node. Keep "
    "the inputs and parameters alive, and try the same step without TorchScript.",
    "not implemented": "The op has no derivative. Replace it, or detach() its input.",
    "": (
        "Run the step under torch.autograd.detect_anomaly() to see which line of the forward pass "
        "made the op."
    ),
}
_NEAR_ZERO = "Its derivative is infinite at 0: add a small epsilon to its input, or clamp it."
_SINGULARITIES = {
    "Sqrt|Rsqrt|Pow|Log|Log2|Log10|Reciprocal|Std|Xlogy": _NEAR_ZERO,
    "Div": "Look for a divisor of 0, and add a small epsilon to it.",
    "Acos|Asin|Atanh|Acosh|Log1P|Logit": "Clamp its input to just inside the function's domain.",
    "Exp|Expm1|Cosh|Sinh": "It overflows: clamp its input, or compute with logarithms.",
    "NLLLoss|Mean": "Look for an empty batch or selection, or for targets that are all ignored.",
    "Softmax|LogSoftmax|Attention|Logsumexp": "Look for a row that is masked out entirely.",
    ".*": "Look at its inputs for infinities, and for values too large for their dtype.",
}
_DOMAINS = {
    "Sqrt|Rsqrt|Pow|Log|Log2|Log10|Xlogy": "Some of its input is 0 or negative: clamp it to a "
    "small positive number.",
} | _SINGULARITIES


def backward_failed(checked: CheckedGraph) -> Iterator[Finding]:
    facts = checked.graph.facts
    if facts.error is None:
        return
    error = facts.error.rstrip(".!")
    remedy = next(text for sign, text in _REMEDIES.items() if re.search(sign, error))
    node = facts.error_at
    if node is None:
        where = "the backward pass" if facts.cotangent else "the end of the log"
        yield Finding("backward-failed", "error", where, f"It ends with {error}. {remedy}")
        return
    text, line = f"The backward of {checked.described(node)} raised {error}.", facts.overwritten_at
    if facts.overwritten_by is not None:
        doubt = "" if line else "most likely "
        text += f" The tensor was {doubt}overwritten by {checked.described(facts.overwritten_by)}."
    elif line:
        text += f" The tensor was overwritten at {line}."
    if facts.carried_into is not None:
        code = f", in `{facts.carried_by}`" if facts.carried_by else ""
        text += (
            " The last step's graph is still part of this one: "
            f"{checked.described(facts.carried_into)} uses one of its results without "
            f"detach(){code}."
        )
        remedy, line = _DETACH, checked.graph.nodes[facts.carried_into].source
    nodes = tuple(at for at in (node, facts.overwritten_by, facts.carried_into) if at is not None)
    yield Finding(
        "backward-failed", "error", checked.where(node), f"{text} {remedy}", nodes, source=line
    )


def non_finite(checked: CheckedGraph) -> Iterator[Finding]:
    graph = checked.graph
    non_finite_nodes = [
        node for node in checked.backward_order if checked.sizes.get(node) == math.inf
    ]
    if graph.facts.non_finite_forward:
        yield _in_forward_pass(checked, graph.facts.non_finite_forward[0], non_finite_nodes)
        return
    if not non_finite_nodes:
        return
    # A later mask can drop a NaN, so an op whose NaN does reach a leaf is the better answer.
    leaves = [node for node in non_finite_nodes if graph.nodes[node].kind == "leaf"]
    parameters = [node for node in leaves if graph.nodes[node].is_parameter]
    harmful = set(parameters or leaves)
    for node in reversed(non_finite_nodes):
        if not harmful.isdisjoint(graph.inputs[node]):
            harmful.add(node)
    makers = graph.facts.non_finite_from or [
        checked.main_consumer.get(non_finite_nodes[0], non_finite_nodes[0])
    ]
    first = next((op for op in makers if not harmful.isdisjoint(graph.inputs[op])), makers[0])
    if graph.facts.scaler_overflow:
        text = (
            f"The loss scaler's factor of {graph.facts.loss_scale or 1:,g} overflows float16 at "
            f"{checked.described(first)}. That is normal in the first steps: the scaler skips this "
            "update and tries a smaller factor. The gradients of earlier layers could not be "
            "checked, so look at a later step too, with `dotgrad record --step`."
        )
        yield Finding("non-finite", "info", checked.where(first), text, (first,))
        return
    is_one_op = checked.sizes.keys() == set(graph.inputs[first]) and not checked.ran_backward
    if graph.facts.non_finite_from and is_one_op:
        # Anomaly mode names the op and measures nothing. It stops at NaN, but not at infinity.
        text = (
            f"The backward of {checked.described(first)} is the first to return NaN. "
            f"{_remedy(checked, first)} Its incoming gradient may already have been infinite, for "
            "example from a square root or logarithm of 0. `dotgrad record --grads` shows where "
            "that starts."
        )
        yield Finding("non-finite", "error", checked.where(first), text, (first,))
        return
    if checked.sizes.get(first, math.inf) < math.inf and not checked.is_log:
        text = (
            f"{checked.described(first)} is the first op to make NaN or infinity in the backward "
            f"pass. Its incoming gradient is finite (RMS {checked.sizes[first]:.1e})."
        )
    elif first not in checked.sizes and graph.facts.non_finite_from:
        text = (
            f"{checked.described(first)} is the first op that was seen to make NaN or infinity in "
            "the backward pass."
        )
    else:
        first = non_finite_nodes[0]
        text = f"The gradient is first seen to be NaN or infinite at {checked.described(first)}."
    severity: Severity
    if parameters or not checked.ran_backward:
        severity = "error"
        text += f" It spreads to {checked.amount(parameters or non_finite_nodes)}."
    elif leaves or _computed_from_parameters(checked).isdisjoint(non_finite_nodes):
        severity = "info"
        text += (
            " No parameter gets it. It reaches only the gradients of the inputs, so it matters "
            "only if you use those."
        )
    else:
        severity = "info"
        text += " Another op masks it before it reaches a parameter, at least in this step."
    text = f"{text} {_remedy(checked, first)}"
    yield Finding("non-finite", severity, checked.where(first), text, (first,))


def _in_forward_pass(checked: CheckedGraph, first: int, non_finite_nodes: list[int]) -> Finding:
    graph, place = checked.graph, checked.described(first)
    parameters = [node for node in non_finite_nodes if graph.nodes[node].is_parameter]
    remedy, cause = _remedy(checked, first, _DOMAINS), graph.facts.non_finite_cause
    if cause == "weights":
        text = f"NaN or infinity was already in the weights, in {place}, before this forward pass."
        remedy = "Look at how they were initialised or loaded, and at the last update."
        if graph.nodes[first].dtype == "float16":
            remedy += (
                " In float16, Adam's eps of 1e-8 rounds to 0: keep the weights in float32, and "
                "compute under torch.autocast."
            )
    elif cause == "data" or (cause == "unseen data" and not graph.facts.diverged):
        doubt = "" if cause == "data" else "most likely "
        text = f"NaN or infinity {doubt}comes from the data that goes into {place}."
        remedy = "Test the inputs and targets with torch.isfinite, and look at how they are scaled."
    elif cause == "op":
        text = f"{place} is the first op to make NaN or infinity in the forward pass."
    else:
        text = f"NaN or infinity starts in the forward pass, at or shortly before {place}."
    if parameters:
        text += f" It spreads to the gradients of {checked.amount(parameters)}."
    return Finding("non-finite", "error", checked.where(first), f"{text} {remedy}", (first,))


def _computed_from_parameters(checked: CheckedGraph) -> set[int]:
    computed: set[int] = set()
    for node in reversed(checked.backward_order):
        if node in checked.weights.carried or not computed.isdisjoint(checked.graph.inputs[node]):
            computed.add(node)
    return computed


def _remedy(checked: CheckedGraph, first: int, table: dict[str, str] = _SINGULARITIES) -> str:
    graph = checked.graph
    if graph.facts.diverged:
        return "The loss had been growing: lower the learning rate, or clip with clip_grad_norm_."
    if graph.facts.non_finite_forward == ():
        return "The output is not finite either, so fix the forward pass first."
    if checked.op(first) == "CompiledFunction":
        return "That is compiled code. To see the op, watch a run with TORCH_COMPILE_DISABLE=1."
    remedy = next(text for names, text in table.items() if re.fullmatch(names, checked.op(first)))
    nodes = [graph.nodes[node] for node in (first, *graph.inputs[first])]
    if any(node.dtype == "float16" for node in nodes):
        remedy += (
            " float16 overflows at 65,504. With a loss scaler that is normal in the first steps, "
            "so look at a later step with `dotgrad record --step`."
        )
    consumer = checked.main_consumer.get(first)
    if consumer is not None and checked.op(consumer) in ("Where", "MaskedFill"):
        remedy += f" The {checked.op(consumer)} after it does not help, since 0 × inf is NaN."
    return remedy


def legacy_hook(checked: CheckedGraph) -> Iterator[Finding]:
    if evidence := checked.graph.facts.legacy_hook:
        text = (
            f"{evidence}. So the log came from register_backward_hook, whose grad_input is that of "
            "the module's last op, and not the gradient of the module's input. Use "
            "register_full_backward_hook, or `dotgrad export --grads`."
        )
        module = evidence.partition(" ")[0]
        nodes = enumerate(checked.graph.nodes)
        inside = [index for index, node in nodes if module in lineage(node.module or "")]
        # The gradient in question is that of the module's last op.
        yield Finding("legacy-hook", "warning", module, text, tuple(inside[-1:]))
