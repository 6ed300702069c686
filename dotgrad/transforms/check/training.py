"""The words for what only a whole run shows. `producer/watch/` finds these symptoms."""

from __future__ import annotations

from dotgrad.base.wording import listed
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.run import Symptom
from dotgrad.transforms.check.checked_graph import CheckedGraph, finding_in

_NEVER_LEARNS = "Gradients reach {names}, but no optimizer holds them and they never change. "
_ZERO_GRAD = "Each update then follows the sum of all gradients so far. "

# By cause: the rule, the severity, and the text, for the symptom's details and its `names`.
_TEXTS: dict[str, tuple[str, Severity, str]] = {
    "no-graph": (
        "no-graph",
        "error",
        "The loss has no grad_fn, so backward() reaches no layer: {cause}.",
    ),
    "non-finite-elsewhere": (
        "non-finite",
        "error",
        "The .grad of {names} is NaN or infinite, though no op of this step was seen to make it "
        "so. Look at the other ranks' findings, at hooks on gradients, at code that writes to "
        ".grad, and for products too large for their dtype.",
    ),
    "ddp-unused": (
        "backward-failed",
        "error",
        "DistributedDataParallel is still waiting for the gradients of {names}, which the last "
        "step did not use, and so raised {error}. Delete or freeze what is never used. If it is "
        "used in some steps only, pass find_unused_parameters=True.",
    ),
    "illegal-write": (
        "backward-failed",
        "error",
        "This line raised {error}. To update a parameter, write to it under torch.no_grad(). To "
        "compute with it, write the change out of place (x = x + y for x += y), or clone() first.",
    ),
    "to-numpy": (
        "backward-failed",
        "error",
        "This line raised {error}. For a log, detach() it. If the result goes into the loss, "
        "compute it with torch instead, since no gradient passes through NumPy.",
    ),
    "grad-of-constant": (
        "backward-failed",
        "error",
        "This line raised {error}. Call requires_grad_() on the input before the forward pass, "
        "pass that very tensor, and give an inner torch.autograd.grad create_graph=True.",
    ),
    "grad-failed": (
        "backward-failed",
        "error",
        "This line raised {error}. Give an earlier pass through the same graph retain_graph=True, "
        "detach() what is carried over from the last step, and avoid writes in place.",
    ),
    "left-out": (
        "not-optimized",
        "warning",
        _NEVER_LEARNS + "Pass them to the optimizer, and make it after the model has its final "
        "layers and device. If they should not learn, freeze them with requires_grad_(False).",
    ),
    "unregistered": (
        "not-optimized",
        "warning",
        _NEVER_LEARNS + "The model does not register them, so parameters() leaves them out. Use "
        "nn.ModuleList or nn.ModuleDict for layers, and nn.Parameter for tensors.",
    ),
    "converted": (
        "not-optimized",
        "warning",
        "What is kept as {names} is only a tensor made from a parameter, as .to() or a product "
        "makes one. The parameter gets gradients, but no optimizer holds it and it never changes. "
        "Convert first and wrap last: nn.Parameter(tensor.to(device)).",
    ),
    "fixed": (
        "not-optimized",
        "info",
        _NEVER_LEARNS + "That looks meant. requires_grad_(False) would save the work.",
    ),
    "never-stepped": (
        "not-updated",
        "warning",
        "Gradients reach {names}, but the optimizer that holds them has never taken a step, "
        "so they do not move. Call optimizer.step() after backward().",
    ),
    "erased": (
        "not-updated",
        "warning",
        "The gradients of {names} are gone by the time of step(), so they do not learn. Call "
        "zero_grad() before backward() or after step(), and not between the two.",
    ),
    "zero-rate": (
        "not-updated",
        "warning",
        "The learning rate of {names} has been 0, or next to it, for the last {count:,} updates, "
        "so they do not move. Look at the optimizer's lr, and at how often the scheduler's step() "
        "is called.",
    ),
    "rounded": (
        "not-updated",
        "warning",
        "{count:,} updates at a learning rate of {rate} have not changed one bit of {names}: they "
        "are lost to rounding in {dtype}. Raise the rate, or keep the weights in a wider type and "
        "compute under torch.autocast.",
    ),
    "never-cleared": (
        "stale-gradient",
        "warning",
        "This step() uses gradients of {names} that an earlier one has already used. "
        + _ZERO_GRAD
        + "Call optimizer.zero_grad() after each step().",
    ),
    "never-cleared-by-hand": (
        "stale-gradient",
        "warning",
        "The .grad of {names} still holds what the last update used. "
        + _ZERO_GRAD
        + "Call zero_grad(), or set .grad to None, after each update.",
    ),
    "graph-grows": (
        "growing-graph",
        "warning",
        "Each step's graph contains that of the step before: it has grown from {first:,} ops to "
        "{last:,}, and time and memory grow with it. detach() what is carried over, such as a "
        "hidden state or a running loss. retain_graph=True is then not needed.",
    ),
    "graphs-kept": (
        "growing-graph",
        "warning",
        "The graphs of {count:,} steps are still alive, held by {names}, so memory grows with each "
        "step. Keep loss.item() or tensor.detach() in place of the tensor.",
    ),
    "eval-mode": (
        "eval-mode",
        "warning",
        "Training goes on after eval(), in a model that was trained in training mode before. "
        "Dropout is off, and BatchNorm no longer follows the data. Call train() after validating.",
    ),
    "apart-in-ddp": (
        "out-of-sync",
        "warning",
        "Ranks {ranks} hold different values of {names}, which DistributedDataParallel should keep "
        "equal. Call the wrapper and not its .module, end each accumulation outside no_sync(), and "
        "give every rank the same learning rate and the same updates.",
    ),
    "apart": (
        "out-of-sync",
        "warning",
        "Ranks {ranks} began with equal values of {names}, and now hold different ones, so their "
        "gradients are not averaged. Put them inside DistributedDataParallel before it is made.",
    ),
}


def finding_of(symptom: Symptom, checked: CheckedGraph) -> Finding:
    """`checked` is the graph on which to find the symptom's parameters."""
    rule, severity, text = _TEXTS[symptom.cause]
    parameters = {
        node.name: index
        for index, node in enumerate(checked.graph.nodes)
        if node.kind == "leaf" and node.is_parameter
    }
    nodes = [parameters[name] for name in symptom.places if name in parameters]
    places = [*symptom.places]
    if len(nodes) == len(places):
        places = [*checked.outermost_modules(nodes).values()]
        if len(nodes) == len(parameters) and len(set(places)) > 1 and checked.graph.title:
            places = [checked.graph.title]
    text = text.format(names=listed(symptom.places), **symptom.details)
    found = finding_in(rule, severity, places, text, nodes)
    return found._replace(source=symptom.source, step=symptom.step)
