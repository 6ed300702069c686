"""`broadcast` and `constant-term`: losses that fall, but are not the loss that was meant."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from dotgrad.base.wording import shape_text
from dotgrad.model import ops
from dotgrad.model.findings import Finding
from dotgrad.model.graph import Edge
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
    sums = sorted(node for node in terms if checked.labels[node] in _SUMS)
    finder, additions = _CutFinder(checked, terms, sums), dict[str, int]()
    for op in sums:
        cuts = [finder.cut_before(link) for link in checked.forward_links[op]]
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


class _CutFinder:
    """Finds what cuts the terms of some `sums` off from the parameters that the loss trains."""

    def __init__(self, checked: CheckedGraph, terms: set[int], sums: list[int]) -> None:
        self._checked, self._terms = checked, terms
        self._after_parameters: set[int] = set()
        self._cuts: dict[int, Edge] = {}  # For each node, the last cut between it and a parameter.
        self._cancelling: set[int] = set()  # Made of a detached term, as in `term - term.detach()`.
        added = [link.source for op in sums for link in checked.forward_links[op]]
        for index in sorted(reached(added, self._sources)):
            node = checked.nodes[index]
            is_used = node.kind == "leaf" and node.is_parameter and checked.consumers[index]
            if is_used or not self._after_parameters.isdisjoint(self._sources(index)):
                self._after_parameters.add(index)
            edges = [Edge(source, index, kind="forward") for source in checked.inputs[index]]
            for link in (*edges, *checked.forward_links[index]):
                if cut := self._cut_of(link):
                    self._cuts[index] = cut
                if self._cancels(link):
                    self._cancelling.add(index)

    def cut_before(self, term: Edge) -> str | None:
        """Say why a term has no gradient. Return None if it needs none, or if that is intended."""
        cut, nodes = self._cut_of(term), self._checked.nodes
        if cut is None or self._cancels(term) or self._is_straight_through(term, cut):
            return None
        if (cut.source if nodes[cut.source].kind == "forward" else cut.target) in self._targets:
            return None
        label, line = str(cut.label), nodes[cut.target].source
        how = _CUTS.get(label, f"{label}() passes on no gradient")
        return f"{how} ({line})" if line else how

    def _sources(self, node: int) -> list[int]:
        links = self._checked.forward_links[node]
        return [*self._checked.inputs[node], *(link.source for link in links)]

    def _cut_of(self, link: Edge) -> Edge | None:
        if link.label:
            return link if link.source in self._after_parameters else None
        return self._cuts.get(link.source)

    def _cancels(self, link: Edge) -> bool:
        if link.label == "detach":
            return link.source in self._terms and self._checked.nodes[link.source].elements == 1
        return not link.label and link.source in self._cancelling

    def _is_straight_through(self, term: Edge, cut: Edge) -> bool:
        """Whether the term is made of the tensor that it is added to: `x + (f(x) - x).detach()`."""
        nodes, others = self._checked.nodes, self._checked.inputs[term.target]
        tensors = {node for node in others if nodes[node].elements > 1 and cut.label == "detach"}
        first = min(tensors, default=term.target)
        return not tensors.isdisjoint(reached([term.source], self._sources, first.__le__))

    @cached_property
    def _targets(self) -> set[int]:
        """The constants that also enter the loss elsewhere, as p does in p log p - p log q."""
        nodes, links = self._checked.nodes, self._checked.forward_links

        def constant_sources(node: int) -> list[int]:
            return [link.source for link in links[node] if nodes[link.source].kind != "op"]

        users = [x for x in links if nodes[x].kind == "op" and self._checked.labels[x] not in _SUMS]
        return set(reached(users, constant_sources))
