"""Faults that show in the graph's structure alone."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.model import ops
from dotgrad.model.findings import Finding
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.transforms.check.checked_graph import CheckedGraph, finding_in

# For each squashing op, the ops that apply it themselves.
SQUASHES_AGAIN = {
    "Softmax": ("LogSoftmax", "CrossEntropyLoss", "CrossEntropy", "SoftmaxCrossEntropyLoss"),
    "Sigmoid": (
        "BinaryCrossEntropyWithLogits",
        "BCEWithLogitsLoss",
        "LogSigmoid",
        "SoftMarginLoss",
        "MultiLabelSoftMarginLoss",
    ),
}
_LOSSES = {
    "Softmax": "cross_entropy and log_softmax take",
    "Sigmoid": "with-logits and soft-margin losses take",
}


def no_graph(checked: CheckedGraph) -> Iterator[Finding]:
    graph = checked.graph
    outputs = [index for index in graph.outputs if graph.nodes[index].kind == "output"]
    bare = [
        output
        for output in outputs
        if all(graph.nodes[source].kind != "op" for source in graph.inputs[output])
    ]
    causes = "Look for .detach(), .data, .item(), torch.tensor(...), argmax or torch.no_grad()."
    if bare and not any(node.kind == "op" for node in graph.nodes):
        text = f"The output has no grad_fn, so backward() reaches no layer. {causes}"
        yield finding_in("no-graph", "error", map(checked.where, bare), text, bare)
    elif bare := [output for output in bare if _could_have_gradient(graph.nodes[output].dtype)]:
        text = (
            "This output has no grad_fn, but other outputs have one. That is fine for a metric, "
            f"but a loss computed from it would train nothing. {causes}"
        )
        yield finding_in("no-graph", "info", map(checked.where, bare), text, bare)


def _could_have_gradient(dtype: str | None) -> bool:
    return dtype is None or "float" in dtype or "complex" in dtype


def double_softmax(checked: CheckedGraph) -> Iterator[Finding]:
    graph = checked.graph
    firsts = {second: first for first, seconds in SQUASHES_AGAIN.items() for second in seconds}
    places: dict[object, list[tuple[int, int]]] = {}
    origins = squashed(checked)
    for second, sources in enumerate(graph.inputs):
        # Probabilities are right as the target, which is a later argument.
        takes_scores = sources and not graph.details.get((second, 0), PLAIN_EDGE).slot
        if takes_scores and sources[0] in origins:
            first = origins[sources[0]]
            if checked.op(first) == firsts.get(checked.op(second)):
                places.setdefault(checked.kind_of_place(first), []).append((first, second))
    for pairs in places.values():
        first, second = pairs[0]
        label = checked.op(first)
        text = (
            f"{checked.described(first)} is followed by {checked.described(second)}, which applies "
            f"{label} again. The model can then never make a confident prediction, so the loss "
            f"stops falling. Remove the {label}: {_LOSSES[label]} raw scores (logits)."
        )
        nodes = tuple(dict.fromkeys(node for pair in pairs for node in pair))
        wheres = [checked.where(first) for first, _ in pairs]
        yield finding_in("double-softmax", "warning", wheres, text, nodes)


def squashed(checked: CheckedGraph) -> dict[int, int]:
    """The nodes that hold only results of one kind of squashing op, each with the first such op.

    The results may since have been rearranged, joined with their like, or dropped out.
    """
    origins: dict[int, int] = {}
    for node, sources in enumerate(checked.graph.inputs):
        if checked.op(node) in SQUASHES_AGAIN:
            origins[node] = node
        elif sources and all(each in origins for each in sources):
            is_alike = len({checked.op(origins[each]) for each in sources}) == 1
            if is_alike and keeps_or_drops_values(checked, node):
                origins[node] = origins[sources[0]]
    return origins


def keeps_or_drops_values(checked: CheckedGraph, index: int) -> bool:
    op = checked.graph.nodes[index].op
    return op is None or ops.keeps_values(op) or checked.layers.label(index) == "Dropout"
