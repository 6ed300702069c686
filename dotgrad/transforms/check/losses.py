"""Losses that train, but not towards what was meant."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.base.wording import shape_text
from dotgrad.model import ops
from dotgrad.model.findings import Finding, Severity
from dotgrad.model.graph import Graph, Link
from dotgrad.model.paths import reached
from dotgrad.transforms.check.checked_graph import CheckedGraph

_SUMS = ("Add", "Sub", "Rsub")
_REDUCTIONS = ("Mean", "Sum", "Norm", "LinalgVectorNorm")
_SEQUENCE_MODULE = re.compile("LSTM|GRU|RNN|MultiheadAttention|Transformer(En|De)coderLayer")
_BATCH_MODULE = re.compile("batch|std_?dev", re.IGNORECASE)
_CUTS = {
    "grad": "torch.autograd.grad was called without create_graph=True",
    "no_grad": "it is computed under torch.no_grad()",
    "inference_mode": "it is computed under torch.inference_mode()",
}


def broadcast(checked: CheckedGraph) -> Iterator[Finding]:
    graph, seen = checked.graph, set()
    for index, node in enumerate(graph.nodes):
        shape = node.shape or ()
        if len(shape) < 2 or not shape[0] == shape[1] != 1 or not _is_in_loss(checked, index):
            continue
        sources = [graph.nodes[source] for source in graph.inputs[index]]
        is_spread = {one.elements * (shape[0] or 0) for one in sources} == {node.elements}
        if (
            is_spread
            and not _is_pairing(checked, index)
            and checked.kind_of_place(index) not in seen
        ):
            seen.add(checked.kind_of_place(index))
            text = (
                f"{checked.described(index)} broadcasts a prediction of shape "
                f"{shape_text(sources[0].shape or ())} to {shape_text(shape)}, so the loss "
                "compares each prediction with the targets of all samples, and the model learns "
                "only their mean. Give the prediction and the target the same shape, with "
                "squeeze(1) or unsqueeze(1)."
            )
            yield Finding("broadcast", "warning", checked.where(index), text, (index,))


def _is_in_loss(checked: CheckedGraph, op: int) -> bool:
    """Whether the op's result goes, value by value, into a loss op or into one number."""
    if checked.op(op) not in ("Expand", "Sub", "Rsub", "Mul"):
        return False
    while users := checked.consumers[op]:
        user = max(users)
        node = checked.graph.nodes[user]
        if checked.category(user) == "loss" or (
            checked.op(user) in _REDUCTIONS and node.elements == 1
        ):
            return True
        if checked.category(user) != "arithmetic" or user <= op:
            break
        op = user
    return False


def _is_pairing(checked: CheckedGraph, op: int) -> bool:
    """An axis that is added just before, as in `x[:, None] - y`, shows that all pairs are meant.

    Not so for a plain squared error, whose only use would be to learn the targets' mean.
    """
    graph, users = checked.graph, checked.consumers[op]
    if len({graph.nodes[source].shape for source in graph.inputs[op]}) > 1 and (
        len({_before_moves(checked, source) for source in graph.inputs[op]}) == 1
    ):
        return True  # Both sides are the prediction, as in `score - score.T`.
    if any(checked.category(user) == "loss" for user in users):
        return False
    if len(graph.inputs[op]) == 1 and [*map(checked.op, users)] == ["Pow"]:
        return any(checked.op(each) not in _REDUCTIONS for each in checked.consumers[users[0]])
    sources = [*graph.inputs[op], *(link.source for link in checked.forward_links.get(op, ()))]
    return len(graph.inputs[op]) > len(set(graph.inputs[op])) or any(
        checked.op(source) in ("Unsqueeze", "Transpose", "Permute", "View")
        and len(graph.nodes[source].shape or ()) > 1
        and graph.nodes[source].source == graph.nodes[op].source
        and graph.nodes[source].module == graph.nodes[op].module
        for source in sources
    )


def _before_moves(checked: CheckedGraph, node: int) -> int:
    while checked.op(node) in ops.RESHAPES and checked.graph.inputs[node]:
        node = checked.graph.inputs[node][0]
    return node


def constant_term(checked: CheckedGraph) -> Iterator[Finding]:
    graph, seen = checked.graph, set()
    terms = linear_terms(checked)
    for op in sorted(node for node in terms if checked.op(node) in _SUMS):
        cuts = [_cut_behind(checked, link, terms) for link in checked.forward_links.get(op, ())]
        if op == graph.facts.adds_number:
            cuts.append(f".item() makes it a Python number ({graph.facts.number_from})")
        if (cut := next(filter(None, cuts), None)) and cut not in seen:
            seen.add(cut)
            text = (
                f"{checked.described(op)} adds a term to the loss that is computed from the "
                f"parameters but has no gradient: {cut}. The term changes the value of the loss, "
                "but trains nothing. Compute it from tensors that still have their grad_fn."
            )
            yield Finding("constant-term", "warning", checked.where(op), text, (op,))


def linear_terms(checked: CheckedGraph) -> set[int]:
    """The nodes on which a loss depends linearly, so that a constant added there does nothing."""
    graph = checked.graph

    def linear_inputs(node: int) -> tuple[int, ...]:
        label, sources = checked.op(node), graph.inputs[node]
        factors = [source for source in sources if graph.nodes[source].kind != "value"]
        scales = label in ("Mul", "Div") and len(factors) == 1 and graph.nodes[node].elements == 1
        is_linear = label in (*_SUMS, "Mean", "Sum", "Neg", "Stack") or label in ops.RESHAPES
        return sources if scales or is_linear or graph.nodes[node].kind == "output" else ()

    losses = [output for output in graph.outputs if graph.nodes[output].elements == 1]
    return set(reached(losses, linear_inputs))


def _cut_behind(checked: CheckedGraph, term: Link, terms: set[int]) -> str | None:
    """What cuts the term off from parameters that the loss trains, if any lie behind it."""
    graph = checked.graph
    stack: list[tuple[int, Link | None]] = [(term.source, term if term.label else None)]
    seen, cut_off = set(), None
    while stack:
        index, cut = stack.pop()
        node = graph.nodes[index]
        # `x - x.detach()` keeps a term's gradient and hides its value, as does a straight-through
        # estimator, which adds x to a constant that is made of x.
        is_straight_through = index in graph.inputs[term.target] and node.elements > 1
        is_hidden = (
            index in terms and node.elements == 1 and cut is not None and cut.source == index
        )
        if cut and cut.label == "detach" and (is_straight_through or is_hidden):
            return None
        if cut and node.is_parameter and node.kind == "leaf" and checked.consumers[index]:
            cut_off = cut_off or cut
        if index not in seen:
            seen.add(index)
            stack += [(source, cut) for source in graph.inputs[index]]
            for link in checked.forward_links.get(index, ()):
                stack.append((link.source, cut or (link if link.label else None)))
    if cut_off is None or _is_target(checked, cut_off, term.target):
        return None
    label = str(cut_off.label)
    line = graph.nodes[cut_off.target].source
    return _CUTS.get(label, f"{label}() passes on no gradient") + (f" ({line})" if line else "")


def _is_target(checked: CheckedGraph, cut: Link, addition: int) -> bool:
    """Whether what is cut off also enters the loss elsewhere, as p does in p log p - p log q."""
    nodes = checked.graph.nodes
    users: dict[int, list[int]] = {}
    for link in checked.graph.links:
        users.setdefault(link.source, []).append(link.target)
    start = cut.source if nodes[cut.source].kind == "forward" else cut.target
    later = reached([start], lambda node: () if nodes[node].kind == "op" else users.get(node, ()))
    return any(
        nodes[op].kind == "op" and op != addition and checked.op(op) not in _SUMS for op in later
    )


def batch_mixing(checked: CheckedGraph) -> Iterator[Finding]:
    for op in checked.graph.facts.mixes_samples or ():
        severity, advice = _about_mixing(checked, op)
        text = (
            f"{checked.described(op)} makes one sample's output depend on other samples. {advice}"
        )
        yield Finding("batch-mixing", severity, checked.where(op), text, (op,))


def _about_mixing(checked: CheckedGraph, op: int) -> tuple[Severity, str]:
    graph, label = checked.graph, checked.op(op)
    kind = (
        graph.classes.get(graph.nodes[op].module or "", "")
        if graph.nodes[op].module is not None
        else ""
    )
    if _SEQUENCE_MODULE.fullmatch(kind):
        if _has_several_sequences(graph, graph.nodes[op].module):
            return (
                "warning",
                f"{kind} treats the first axis as time. Pass batch_first=True.",
            )
    elif label in ("View", "Reshape"):
        return "warning", (
            "A view or reshape keeps the values in their order in memory, so it cannot swap axes. "
            "Use transpose or permute instead."
        )
    elif not _BATCH_MODULE.search(kind) and (
        "Softmax" in label or checked.category(op) in ("pool", "norm")
    ):
        return "warning", "It runs over the batch axis. Set its dim to the feature axis."
    return "info", (
        "That is fine if the first axis holds graph nodes or positions, and not samples."
    )


def _has_several_sequences(graph: Graph, module: str | None) -> bool:
    """Whether the model is given a batch of sequences, or makes one for `module`."""
    nodes = graph.nodes
    inputs = (node for node in nodes if node.role == "input" and node.shape)
    taken = (
        nodes[edge.source].shape or ()
        for edge in graph.edges()
        if nodes[edge.target].module == module != nodes[edge.source].module
    )
    return any(len(node.shape or ()) + node.is_discrete > 2 for node in inputs) or any(
        len(shape) == 3 and 1 not in shape[:2] for shape in taken
    )
