"""`loss-input`: a loss gets what it is not made for.

The rule reads an export's calls where there are any, since autograd has no op for `cross_entropy`
or `kl_div`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from dotgrad.model import ops
from dotgrad.model.findings import Finding
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.model.node import Shape
from dotgrad.model.paths import reached
from dotgrad.transforms.check.checked_graph import CheckedGraph
from dotgrad.transforms.check.losses import linear_terms
from dotgrad.transforms.check.wiring import keeps_or_drops_values

_BINARY = "BinaryCrossEntropyWithLogits"
_LOSSES = ("CrossEntropy", "NLLLoss", "KlDiv", "BinaryCrossEntropy", _BINARY)
# By the op that makes the input.
_NO_LOGS = {
    "Linear|Conv|ReLU": "takes log-probabilities, but gets the raw scores of {}. Apply log_softmax "
    "first.",
    "Softmax|Sigmoid": "takes log-probabilities, but gets the probabilities of {}. Use log_softmax "
    "instead.",
}
_NO_SCORES = (
    "takes raw scores, but gets the result of {}, which is never negative. Remove that activation."
)
_WRONG_INPUTS = {
    "NLLLoss": _NO_LOGS,
    "KlDiv": _NO_LOGS,
    "CrossEntropy": {"ReLU|Sigmoid": _NO_SCORES},
    _BINARY: {"ReLU|Softmax": _NO_SCORES},
}
_SWAPPED = (
    "gets data as its first argument and the prediction as its second. Swap them: the prediction "
    "comes first, and the target second."
)
_WRONG_AXIS = (
    "needs a softmax over the classes of {}, but the softmax runs over another axis. For "
    "cross_entropy, move the classes to axis 1 with transpose or permute. For log_softmax, set dim "
    "to the axis of the classes."
)
_VIEWED = (
    "gets the scores of {} through a view or reshape, which mixes up classes and positions. Move "
    "the class axis with permute or transpose first."
)


def loss_input(checked: CheckedGraph) -> Iterator[Finding]:
    calls = checked.layers.calls if checked.graph.calls else None
    view = CheckedGraph(calls.graph) if calls else checked
    terms, found = linear_terms(view), {}
    for loss, node in enumerate(view.graph.nodes):
        for source, words in _faults(view, loss, terms) if view.op(loss) in _LOSSES else ():
            nodes = tuple(calls.places[at] if calls else at for at in (loss, source))
            name = str(node.op).removeprefix("aten::") if calls else view.op(loss)
            place = f"{name} ({node.source})" if node.source else name
            text = f"{place} {words.format(checked.described(nodes[1]))}"
            found[place, words] = Finding("loss-input", "warning", name, text, nodes)
    yield from found.values()
    if (binary := checked.graph.facts.odd_target_at) is not None:
        text = (
            f"{checked.described(binary)} takes targets from 0 to 1, but one target is "
            f"{checked.graph.facts.odd_target}, so the loss has no lower bound. Convert the "
            "targets to 0 and 1. A mask often holds 0 and 255, and labels -1 and 1."
        )
        yield Finding("loss-input", "warning", checked.where(binary), text, (binary,))


def _faults(view: CheckedGraph, loss: int, terms: set[int]) -> Iterator[tuple[int, str]]:
    """Each with the op that makes the loss's input."""
    graph, label = view.graph, view.op(loss)
    sources = enumerate(graph.inputs[loss])
    slots = {graph.details.get((loss, at), PLAIN_EDGE).slot or at: one for at, one in sources}
    learned = {slot for slot, source in slots.items() if slot < 2 and _has_parameters(view, source)}
    if learned == {1} and label != "KlDiv":
        yield slots[1], _SWAPPED
    if 0 not in learned:
        return
    chain = _moves_before(view, slots[0])
    # nll_loss also serves to pick values for a formula that goes on, such as one with logsumexp.
    is_final = loss in terms and all(view.op(user) != "Neg" for user in view.consumers[loss])
    is_only_use = all(len(view.consumers[node]) == 1 for node in chain)
    maker = chain[0]
    if label == "KlDiv" and view.op(maker) == "Div" and len(graph.inputs[maker]) == 1:
        maker = _moves_before(view, graph.inputs[maker][0])[0]  # Past a temperature.
    for makers, words in _WRONG_INPUTS.get(label, {}).items():
        if (
            is_final
            and (is_only_use or label != "NLLLoss")
            and re.fullmatch(makers, view.op(maker))
        ):
            yield maker, words
    if label in ("CrossEntropy", "NLLLoss") and (fault := _misplaced_classes(view, chain, 1)):
        if is_only_use or fault == _VIEWED:  # A contrastive loss takes each axis in turn.
            yield chain[0], fault
    elif label == "NLLLoss" and view.op(chain[0]) == "LogSoftmax":
        yield from _faults_before_softmax(view, chain[0], (graph.nodes[chain[-1]].shape or ())[1:2])


def _faults_before_softmax(
    view: CheckedGraph, softmax: int, taken: Shape
) -> Iterator[tuple[int, str]]:
    """`taken` is the size of the axis that the loss takes for the classes."""
    chain, nodes = _moves_before(view, view.graph.inputs[softmax][0]), view.graph.nodes
    axis, own = _class_axis(view, softmax), _class_axis(view, chain[0])
    if axis is not None and own is not None:
        normalised, given = (nodes[softmax].shape or ())[axis], (nodes[chain[0]].shape or ())[own]
        if (normalised,) != taken == (given,):
            yield chain[0], _WRONG_AXIS
        elif fault := _misplaced_classes(view, chain, axis):
            yield chain[0], fault


def _has_parameters(view: CheckedGraph, node: int) -> bool:
    behind = reached([node], view.graph.inputs.__getitem__)
    return any(view.graph.nodes[each].is_parameter for each in behind)


def _moves_before(view: CheckedGraph, node: int) -> list[int]:
    """The op that made the node's values, and the ops that have only moved them since."""
    chain, inputs = [node], view.graph.inputs
    while (
        len(inputs[chain[0]]) == 1
        and keeps_or_drops_values(view, chain[0])
        and inputs[chain[0]][0] < chain[0]
    ):
        chain.insert(0, inputs[chain[0]][0])
    return chain


def _class_axis(view: CheckedGraph, op: int) -> int | None:
    node = view.graph.nodes[op]
    axis = {"Linear": "-1", "Conv": "1", "LogSoftmax": dict(node.attrs).get("dim")}.get(view.op(op))
    return (
        int(axis) % len(node.shape) if axis and axis.lstrip("-").isdigit() and node.shape else None
    )


def _misplaced_classes(view: CheckedGraph, chain: list[int], wanted: int) -> str | None:
    """Follows the axis of the classes by its stride, which a view keeps."""
    nodes, axis = view.graph.nodes, _class_axis(view, chain[0])
    shapes = [[size or 0 for size in nodes[node].shape or ()] for node in chain]
    if axis is None or not all(shapes) or len(shapes[-1]) <= wanted:
        return None
    classes, stride = shapes[0][axis], math.prod(shapes[0][axis + 1 :])
    for node, before, shape in zip(chain[1:], shapes, shapes[1:], strict=False):
        if view.op(node) in ("Transpose", "Permute"):
            axis, order = _axis_of(before, classes, stride), _order(view, node, len(shape))
            if axis not in order:
                return None
            stride = math.prod(shape[order.index(axis) + 1 :])
        elif view.op(node) not in (*ops.RESHAPES, "Dropout") or math.prod(shape) != math.prod(
            before
        ):
            return None
    last = shapes[-1]
    if classes == 1 or last[wanted] != classes or math.prod(last[wanted + 1 :]) == stride:
        return None
    return _VIEWED if last != shapes[0] and _axis_of(last, classes, stride) is None else _WRONG_AXIS


def _axis_of(shape: list[int], size: int, stride: int) -> int | None:
    places = (
        at for at in range(len(shape)) if (shape[at], math.prod(shape[at + 1 :])) == (size, stride)
    )
    return next(places, None)


def _order(view: CheckedGraph, op: int, rank: int) -> list[int | None]:
    """The axis of its input that each axis of a transpose's result is."""
    attrs = dict(view.graph.nodes[op].attrs)
    if view.op(op) == "Permute":
        return [int(axis) % rank for axis in re.findall(r"-?\d+", attrs.get("dims", ""))]
    first, second = (
        int(attrs.get(name, default)) % rank for name, default in (("dim0", 0), ("dim1", 1))
    )
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]
