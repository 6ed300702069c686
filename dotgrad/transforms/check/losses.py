"""`broadcast` and `constant-term`: losses that fall, but are not the loss that was meant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from dotgrad.base.wording import shape_text
from dotgrad.model import ops
from dotgrad.model.findings import Finding
from dotgrad.model.graph import Link
from dotgrad.model.paths import reached
from dotgrad.transforms.check.checked_graph import CheckedGraph

_SUMS = ("Add", "Sub", "Rsub")
_LINEAR = {*_SUMS, "Mean", "Sum", "Neg", "Stack", *ops.RESHAPES}
_REDUCTIONS = ("Mean", "Sum", "Norm", "LinalgVectorNorm")
_CUTS = {
    "data": ".data passes on no gradient",
    "grad": "torch.autograd.grad was called without create_graph=True",
    "no_grad": "it is computed under torch.no_grad()",
    "inference_mode": "it is computed under torch.inference_mode()",
}


def broadcast(checked: CheckedGraph) -> Iterator[Finding]:
    places: dict[object, int] = {}
    for op in checked.with_label(("Expand", "Sub", "Rsub", "Mul")):
        if _makes_square(checked, op) and _ends_in_loss(checked, op) and not _is_meant(checked, op):
            places.setdefault(checked.kind_of_place(op), op)
    for op in places.values():
        before, after = (
            shape_text(checked.nodes[x].shape or ()) for x in (checked.inputs[op][0], op)
        )
        text = (
            f"{checked.described(op)} broadcasts a prediction of shape {before} to {after}, so the "
            "loss compares each prediction with the targets of all samples, and the model learns "
            "only their mean. Give the prediction and the target the same shape, with squeeze(1) "
            "or unsqueeze(1)."
        )
        yield checked.finding([op], text)


def _makes_square(checked: CheckedGraph, op: int) -> bool:
    """Whether the op makes N×N values out of N."""
    shape, elements = checked.nodes[op].shape or (), checked.nodes[op].elements
    if len(shape) < 2 or not shape[0] == shape[1] != 1:
        return False
    return {checked.nodes[x].elements * (shape[0] or 0) for x in checked.inputs[op]} == {elements}


def _ends_in_loss(checked: CheckedGraph, op: int) -> bool:
    """Whether the op's result goes, value by value, into a loss op or into one number."""
    while (user := max(checked.consumers[op], default=op)) > op:
        if checked.category(user) != "arithmetic":
            is_total = checked.labels[user] in _REDUCTIONS and checked.nodes[user].elements == 1
            return is_total or checked.category(user) == "loss"
        op = user
    return False


def _is_meant(checked: CheckedGraph, op: int) -> bool:
    """Whether the code asks for all pairs, as `score - score.T` and `x[:, None] - y` do.

    A plain squared error of all pairs is never meant: it only learns the mean of the targets.
    """
    nodes, labels, inputs = checked.nodes, checked.labels, checked.inputs[op]
    users, origins = checked.consumers[op], {_before_reshapes(checked, one) for one in inputs}
    if len(origins) == 1 < len({nodes[one].shape for one in inputs}):
        return True
    if "loss" in map(checked.category, users):
        return False
    if len(inputs) == 1 and [labels[user] for user in users] == ["Pow"]:
        return any(labels[each] not in _REDUCTIONS for each in checked.consumers[users[0]])
    return len(inputs) > len(set(inputs)) or any(
        labels[one] in ("Unsqueeze", "Transpose", "Permute", "View")
        and len(nodes[one].shape or ()) > 1
        and (nodes[one].source, nodes[one].module) == (nodes[op].source, nodes[op].module)
        for one in (*inputs, *(link.source for link in checked.forward_links[op]))
    )


def _before_reshapes(checked: CheckedGraph, node: int) -> int:
    while checked.labels[node] in ops.RESHAPES and min(checked.inputs[node], default=node) < node:
        node = min(checked.inputs[node])
    return node


def constant_term(checked: CheckedGraph) -> Iterator[Finding]:
    terms = linear_terms(checked)
    additions: dict[str, int] = {}
    for op in sorted(node for node in terms if checked.labels[node] in _SUMS):
        cuts = [_cut_before(checked, link, terms) for link in checked.forward_links[op]]
        if op == checked.facts.adds_number:
            cuts.append(f".item() makes it a Python number ({checked.facts.number_from})")
        if cut := next(filter(None, cuts), None):
            additions.setdefault(cut, op)
    for cut, op in additions.items():
        text = (
            f"{checked.described(op)} adds a term to the loss that is computed from the parameters "
            f"but has no gradient: {cut}. The term changes the value of the loss, but trains "
            "nothing. Compute it from tensors that still have their grad_fn."
        )
        yield checked.finding([op], text)


def linear_terms(checked: CheckedGraph) -> set[int]:
    """The nodes on which a loss depends linearly, so that a constant added there does nothing."""

    def linear_inputs(index: int) -> tuple[int, ...]:
        node, label, sources = checked.nodes[index], checked.labels[index], checked.inputs[index]
        factors = sum(checked.nodes[source].kind != "value" for source in sources)
        scales = label in ("Mul", "Div") and factors == 1 and node.elements == 1
        return sources if scales or label in _LINEAR or node.kind == "output" else ()

    losses = [output for output in checked.graph.outputs if checked.nodes[output].elements == 1]
    return set(reached(losses, linear_inputs))


def _cut_before(checked: CheckedGraph, term: Link, terms: set[int]) -> str | None:
    """Says what cuts the term off from parameters that the loss trains, if it depends on any."""
    stack: list[tuple[int, Link | None]] = [(term.source, term if term.label else None)]
    seen, found = set(), None
    while stack:
        index, cut = stack.pop()
        node = checked.nodes[index]
        if cut and cut.label == "detach":
            # These are meant: a straight-through estimator, and `term - term.detach()`.
            if index in checked.inputs[term.target] and node.elements > 1:
                return None
            if cut.source == index and index in terms and node.elements == 1:
                return None
        if node.kind == "leaf" and node.is_parameter and checked.consumers[index]:
            found = found or cut
        if index not in seen:
            seen.add(index)
            stack += [(source, cut) for source in checked.inputs[index]]
            for link in checked.forward_links[index]:
                stack.append((link.source, cut or (link if link.label else None)))
    if found is None or _is_target(checked, found, term.target):
        return None
    label, line = str(found.label), checked.nodes[found.target].source
    return _CUTS.get(label, f"{label}() passes on no gradient") + (f" ({line})" if line else "")


def _is_target(checked: CheckedGraph, cut: Link, addition: int) -> bool:
    """Whether what is cut off also enters the loss elsewhere, as p does in p log p - p log q."""
    nodes, users = checked.nodes, defaultdict(list)
    for link in checked.graph.links:
        users[link.source].append(link.target)
    start = cut.source if nodes[cut.source].kind == "forward" else cut.target
    later = reached([start], lambda node: () if nodes[node].kind == "op" else users[node])
    return any(
        nodes[op].kind == "op" and op != addition and checked.labels[op] not in _SUMS
        for op in later
    )
