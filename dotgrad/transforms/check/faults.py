"""Backward passes that went wrong: no graph, an error, NaN, or a hook that misleads."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from dotgrad.model.findings import Finding, Severity
from dotgrad.model.names import lineage
from dotgrad.model.paths import reached
from dotgrad.transforms.check.checked_graph import CheckedGraph

_DETACH = (
    "Call detach() on whatever you keep from the last step, such as a hidden state, or add up the "
    "losses and call backward() once."
)
# By the words of the error.
_ERROR_CURES = {
    "in-?place": "The op needs the old values for its backward pass. Do the change out of place (x "
    "= x + y instead of x += y, or inplace=False), or clone() the tensor first. If an optimizer "
    "step changed it, call step() after every backward() that needs the old weights.",
    "a second time": "An earlier backward pass freed this part of the graph. " + _DETACH,
    "No grad accumulator": "A leaf that the graph saved has lost its AccumulateGrad node. Keep "
    "the inputs and parameters alive, and try the same step without TorchScript.",
    "not implemented": "The op has no derivative. Replace it, or detach() its input.",
    "": "Run the step under torch.autograd.detect_anomaly() to see which line of the forward pass "
    "made the op.",
}
# By the op that makes NaN in the backward pass.
_BACKWARD_CURES = {
    "Sqrt|Rsqrt|Pow|Log|Log2|Log10|Reciprocal|Std|Xlogy": "Its derivative is infinite at 0: add a "
    "small epsilon to its input, or clamp it.",
    "Div": "Look for a divisor of 0, and add a small epsilon to it.",
    "Acos|Asin|Atanh|Acosh|Log1P|Logit": "Clamp its input to just inside the function's domain.",
    "Exp|Expm1|Cosh|Sinh": "It overflows: clamp its input, or compute with logarithms.",
    "NLLLoss|Mean": "Look for an empty batch or selection, or for targets that are all ignored.",
    "Softmax|LogSoftmax|Attention|Logsumexp": "Look for a row that is masked out entirely.",
    ".*": "Look at its inputs for infinities, and for values too large for their dtype.",
}
_FORWARD_CURES = {
    "Sqrt|Rsqrt|Pow|Log|Log2|Log10|Xlogy": "Some of its input is 0 or negative: clamp it to a "
    "small positive number.",
} | _BACKWARD_CURES


def no_graph(checked: CheckedGraph) -> Iterator[Finding]:
    nodes = checked.nodes
    outputs = [index for index in checked.graph.outputs if nodes[index].kind == "output"]
    bare = [one for one in outputs if all(nodes[x].kind != "op" for x in checked.inputs[one])]
    floating = [one for one in bare if re.search("float|complex", nodes[one].dtype or "float")]
    cure = (
        "Look for .detach(), .data, .item(), torch.tensor(...), argmax or torch.no_grad() on the "
        "way to it, and remove that."
    )
    if bare and not any(node.kind == "op" for node in nodes):
        text = f"The output has no grad_fn, so backward() reaches no layer. {cure}"
        yield checked.finding(bare, text, "error", map(checked.where, bare))
    elif floating:
        text = (
            "This output has no grad_fn, but other outputs have one. That is fine for a metric, "
            f"but a loss computed from it would train nothing. {cure}"
        )
        yield checked.finding(floating, text, "info", map(checked.where, floating))


def backward_failed(checked: CheckedGraph) -> Iterator[Finding]:
    facts = checked.facts
    if facts.error is None:
        return
    error = facts.error.rstrip(".!")
    cure = next(text for words, text in _ERROR_CURES.items() if re.search(words, error))
    if facts.error_at is None:
        where = "the backward pass" if facts.cotangent else "the end of the log"
        yield checked.finding((), f"It ends with {error}. {cure}", "error", [where])
        return
    text = f"The backward of {checked.described(facts.error_at)} raised {error}."
    line, nodes = facts.overwritten_at, [facts.error_at]
    if facts.overwritten_by is not None:
        doubt = "" if line else "most likely "
        text += f" The tensor was {doubt}overwritten by {checked.described(facts.overwritten_by)}."
        nodes.append(facts.overwritten_by)
    elif line:
        text += f" The tensor was overwritten at {line}."
    if facts.carried_into is not None:
        code = f", in `{facts.carried_by}`" if facts.carried_by else ""
        text += (
            " The last step's graph is still part of this one: "
            f"{checked.described(facts.carried_into)} uses one of its results without "
            f"detach(){code}."
        )
        cure, line = _DETACH, checked.nodes[facts.carried_into].source
        nodes.append(facts.carried_into)
    yield checked.finding(nodes, f"{text} {cure}", "error")._replace(source=line)


def non_finite(checked: CheckedGraph) -> Iterator[Finding]:
    nodes = [node for node in checked.backward_order if checked.sizes.get(node) == math.inf]
    leaves = [node for node in nodes if checked.nodes[node].kind == "leaf"]
    parameters = [node for node in leaves if checked.nodes[node].is_parameter]
    if checked.facts.non_finite_forward:
        yield _in_forward_pass(checked, checked.facts.non_finite_forward[0], parameters)
    elif nodes:
        yield _in_backward_pass(checked, nodes, leaves, parameters)


def _in_forward_pass(checked: CheckedGraph, first: int, parameters: list[int]) -> Finding:
    place, cause = checked.described(first), checked.facts.non_finite_cause
    cure = _cure(checked, first, _FORWARD_CURES)
    if cause == "weights":
        text = f"NaN or infinity was already in the weights, in {place}, before this forward pass."
        cure = "Look at how they were initialised or loaded, and at the last update."
        if checked.nodes[first].dtype == "float16":
            cure += (
                " In float16, Adam's eps of 1e-8 rounds to 0: keep the weights in float32, and "
                "compute under torch.autocast."
            )
    elif cause == "data" or (cause == "unseen data" and not checked.facts.diverged):
        doubt = "" if cause == "data" else "most likely "
        text = f"NaN or infinity {doubt}comes from the data that goes into {place}."
        cure = "Test the inputs and targets with torch.isfinite, and look at how they are scaled."
    elif cause == "op":
        text = f"{place} is the first op to make NaN or infinity in the forward pass."
    else:
        text = f"NaN or infinity starts in the forward pass, at or shortly before {place}."
    if parameters:
        text += f" It spreads to the gradients of {checked.amount(parameters)}."
    return checked.finding([first], f"{text} {cure}", "error")


def _in_backward_pass(
    checked: CheckedGraph, nodes: list[int], leaves: list[int], parameters: list[int]
) -> Finding:
    """The lists hold the nodes whose gradient is not finite, in backward order."""
    facts = checked.facts
    # A mask can drop a NaN, so an op whose NaN does reach a leaf is the better answer.
    harmful = {*reached(parameters or leaves, checked.consumers.__getitem__, {*nodes}.__contains__)}
    makers = facts.non_finite_from or [checked.main_consumer.get(nodes[0], nodes[0])]
    first = next((op for op in makers if not harmful.isdisjoint(checked.inputs[op])), makers[0])
    place, size = checked.described(first), checked.sizes.get(first)
    if facts.scaler_overflow:
        text = (
            f"The loss scaler's factor of {facts.loss_scale or 1:,g} overflows float16 at {place}. "
            "That is normal in the first steps: the scaler skips this update and tries a smaller "
            "factor. The gradients of earlier layers could not be checked, so look at a later "
            "step too, with `dotgrad record --step`."
        )
        return checked.finding([first], text, "info")
    is_one_op = checked.sizes.keys() == set(checked.inputs[first]) and not checked.ran_backward
    if facts.non_finite_from and is_one_op:
        # Anomaly mode names the op and measures nothing. It stops at NaN, but not at infinity.
        text = (
            f"The backward of {place} is the first to return NaN. {_cure(checked, first)} Its "
            "incoming gradient may already have been infinite, for example from a square root or "
            "logarithm of 0. `dotgrad record --grads` shows where that starts."
        )
        return checked.finding([first], text, "error")
    if size is None and facts.non_finite_from:
        text = (
            f"{place} is the first op that was seen to make NaN or infinity in the backward pass."
        )
    elif size not in (None, math.inf) and not checked.is_log:
        text = (
            f"{place} is the first op to make NaN or infinity in the backward pass. Its incoming "
            f"gradient is finite (RMS {size:.1e})."
        )
    else:
        first = nodes[0]
        text = f"The gradient is first seen to be NaN or infinite at {checked.described(first)}."
    severity: Severity = "info"
    if parameters or not checked.ran_backward:
        severity, text = "error", f"{text} It spreads to {checked.amount(parameters or nodes)}."
    elif leaves or checked.from_parameters.isdisjoint(nodes):
        text += (
            " No parameter gets it. It reaches only the gradients of the inputs, so it matters "
            "only if you use those."
        )
    else:
        text += " Another op masks it before it reaches a parameter, at least in this step."
    return checked.finding([first], f"{text} {_cure(checked, first)}", severity)


def _cure(checked: CheckedGraph, op: int, cures: dict[str, str] = _BACKWARD_CURES) -> str:
    if checked.facts.diverged:
        return "The loss had been growing: lower the learning rate, or clip with clip_grad_norm_."
    if checked.facts.non_finite_forward == ():
        return "The output is not finite either, so fix the forward pass first."
    if checked.labels[op] == "CompiledFunction":
        return "That is compiled code. To see the op, watch a run with TORCH_COMPILE_DISABLE=1."
    cure = next(text for labels, text in cures.items() if re.fullmatch(labels, checked.labels[op]))
    if any(checked.nodes[node].dtype == "float16" for node in (op, *checked.inputs[op])):
        cure += (
            " float16 overflows at 65,504. With a loss scaler that is normal in the first steps, "
            "so look at a later step with `dotgrad record --step`."
        )
    if op in checked.main_consumer:
        after = checked.labels[checked.main_consumer[op]]
        if after in ("Where", "MaskedFill"):
            cure += f" The {after} after it does not help, since 0 × inf is NaN."
    return cure


def legacy_hook(checked: CheckedGraph) -> Iterator[Finding]:
    if evidence := checked.facts.legacy_hook:
        text = (
            f"{evidence}. So the log came from register_backward_hook, whose grad_input is that of "
            "the module's last op, and not the gradient of the module's input. Use "
            "register_full_backward_hook, or `dotgrad export --grads`."
        )
        module, nodes = evidence.partition(" ")[0], enumerate(checked.nodes)
        inside = [index for index, node in nodes if module in lineage(node.module or "")]
        yield checked.finding(inside[-1:], text, places=[module])
