"""`double-softmax` and `loss-input`: a loss gets an input that it is not made for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from dotgrad.layers.formulas import axis_order
from dotgrad.model import ops
from dotgrad.model.findings import Finding
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.transforms.check.checked_graph import CheckedGraph
from dotgrad.transforms.check.losses import linear_terms

_BINARY = "BinaryCrossEntropyWithLogits"
_LOSSES = ("CrossEntropy", "NLLLoss", "KlDiv", "BinaryCrossEntropy", _BINARY)
# The ops that begin with a Softmax or a Sigmoid of their own.
_BEGINS_WITH = ops.inverted(
    {
        "Softmax": "LogSoftmax CrossEntropyLoss CrossEntropy SoftmaxCrossEntropyLoss",
        "Sigmoid": f"{_BINARY} BCEWithLogitsLoss LogSigmoid SoftMarginLoss "
        "MultiLabelSoftMarginLoss",
    }
)
_TAKE_SCORES = {
    "Softmax": "cross_entropy and log_softmax",
    "Sigmoid": "with-logits and soft-margin losses",
}

# Each of these texts follows the name of the loss. `{}` is the op that makes its input.
_RAW = "takes log-probabilities, but gets the raw scores of {}. Apply log_softmax first."
_NO_LOG = "takes log-probabilities, but gets the probabilities of {}. Use log_softmax instead."
_POSITIVE = (
    "takes raw scores, but gets the result of {}, which is never negative. Remove that activation."
)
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
_NEEDS_LOGS = {"Linear": _RAW, "Conv": _RAW, "ReLU": _RAW, "Softmax": _NO_LOG, "Sigmoid": _NO_LOG}
_WRONG_INPUTS = {
    "NLLLoss": _NEEDS_LOGS,
    "KlDiv": _NEEDS_LOGS,
    "CrossEntropy": {"ReLU": _POSITIVE, "Sigmoid": _POSITIVE},
    _BINARY: {"ReLU": _POSITIVE, "Softmax": _POSITIVE},
}


def double_softmax(checked: CheckedGraph) -> Iterator[Finding]:
    origins, labels = checked.probabilities, checked.labels
    places: dict[object, list[int]] = defaultdict(list)
    for second in sorted({user for node in origins for user in checked.consumers[node]}):
        # Probabilities are right as the target, which is a later argument.
        first = origins.get(_arguments(checked, second).get(0, -1))
        if first is not None and labels[first] == _BEGINS_WITH.get(labels[second].lower()):
            places[checked.kind_of_place(first)] += [first, second]
    for nodes in places.values():
        label = labels[nodes[0]]
        text = (
            f"{checked.described(nodes[0])} is followed by {checked.described(nodes[1])}, which "
            f"applies {label} again. The model can then never make a confident prediction, so the "
            f"loss stops falling. Remove the {label}: {_TAKE_SCORES[label]} take raw scores."
        )
        yield checked.finding(nodes, text, places=map(checked.where, nodes[::2]))


def loss_input(checked: CheckedGraph) -> Iterator[Finding]:
    """Check each loss's input. Calls are read, since autograd has no op for `cross_entropy`."""
    calls = checked.layers.calls if checked.graph.calls else None
    view = CheckedGraph(calls.graph) if calls else checked
    losses, found = view.with_label(_LOSSES), {}
    terms = linear_terms(view) if losses else set()
    for loss in losses:
        node = view.nodes[loss]
        name = str(node.op).removeprefix("aten::") if calls else view.labels[loss]
        place = f"{name} ({node.source})" if node.source else name
        for maker, words in _faults(view, loss, terms):
            nodes = [calls.places[at] if calls else at for at in (loss, maker)]
            text = f"{place} {words.format(checked.described(nodes[1]))}"
            found[place, words] = checked.finding(nodes, text, places=[name])
    yield from found.values()
    if (binary := checked.facts.odd_target_at) is not None:
        text = (
            f"{checked.described(binary)} takes targets from 0 to 1, but one target is "
            f"{checked.facts.odd_target}, so the loss has no lower bound. Convert the targets to 0 "
            "and 1. A mask often holds 0 and 255, and labels -1 and 1."
        )
        yield checked.finding([binary], text)


def _arguments(view: CheckedGraph, op: int) -> dict[int, int]:
    """The op's inputs, by their position in the call."""
    details, sources = view.graph.details, enumerate(view.inputs[op])
    return {details.get((op, at), PLAIN_EDGE).slot or at: source for at, source in sources}


def _faults(view: CheckedGraph, loss: int, terms: set[int]) -> Iterator[tuple[int, str]]:
    """What is wrong with the input of a loss: the op that makes the input, and a text."""
    label, arguments = view.labels[loss], _arguments(view, loss)
    if arguments.get(0) not in view.from_parameters:
        if arguments.get(1) in view.from_parameters and label != "KlDiv":
            yield arguments[1], _SWAPPED
        return
    chain = _moves_before(view, arguments[0])
    # nll_loss is also used to pick values for a longer formula, such as one with logsumexp.
    is_final = loss in terms and all(view.labels[user] != "Neg" for user in view.consumers[loss])
    is_only_use = all(len(view.consumers[node]) == 1 for node in chain)
    maker = chain[0]
    if label == "KlDiv" and view.labels[maker] == "Div" and len(view.inputs[maker]) == 1:
        maker = _moves_before(view, view.inputs[maker][0])[0]  # Past a temperature.
    words = _WRONG_INPUTS.get(label, {}).get(view.labels[maker])
    if words and is_final and (is_only_use or label != "NLLLoss"):
        yield maker, words
    if label in ("CrossEntropy", "NLLLoss") and (words := _misplaced_classes(view, chain, 1)):
        if is_only_use or words == _VIEWED:  # A contrastive loss takes each axis in turn.
            yield chain[0], words
    elif label == "NLLLoss" and view.labels[chain[0]] == "LogSoftmax":
        yield from _faults_before_softmax(view, chain[0], _shape(view, chain[-1])[1:2])


def _faults_before_softmax(
    view: CheckedGraph, softmax: int, taken: list[int]
) -> Iterator[tuple[int, str]]:
    """`taken` holds the size of the axis on which the loss expects the classes."""
    chain = _moves_before(view, view.inputs[softmax][0])
    axis, own = _class_axis(view, softmax), _class_axis(view, chain[0])
    if axis is not None and own is not None:
        if [_shape(view, softmax)[axis]] != taken == [_shape(view, chain[0])[own]]:
            yield chain[0], _WRONG_AXIS
        elif words := _misplaced_classes(view, chain, axis):
            yield chain[0], words


def _moves_before(view: CheckedGraph, node: int) -> list[int]:
    """The op that made the node's values, and the ops that have only moved them since."""
    chain, inputs = [node], view.inputs
    while len(inputs[node]) == 1 and inputs[node][0] < node and view.passes_values_on(node):
        chain.append(node := inputs[node][0])
    return chain[::-1]


def _shape(view: CheckedGraph, node: int) -> list[int]:
    return [size or 0 for size in view.nodes[node].shape or ()]


def _class_axis(view: CheckedGraph, op: int) -> int | None:
    axes = {"Linear": "-1", "Conv": "1", "LogSoftmax": dict(view.nodes[op].attrs).get("dim", "")}
    axis, rank = axes.get(view.labels[op], ""), len(_shape(view, op))
    return int(axis) % rank if rank and axis.lstrip("-").isdigit() else None


def _misplaced_classes(view: CheckedGraph, chain: list[int], wanted: int) -> str | None:
    """Say why the classes do not end up on axis `wanted`. Their stride identifies their axis."""
    shapes, axis = [_shape(view, node) for node in chain], _class_axis(view, chain[0])
    if axis is None or not all(shapes) or len(shapes[-1]) <= wanted:
        return None
    classes, stride = _sizes_and_strides(shapes[0])[axis]
    for node, before, shape in zip(chain[1:], shapes, shapes[1:], strict=False):
        if view.labels[node] in ("Transpose", "Permute"):
            axes = _sizes_and_strides(before)
            moved = [axes[at] for at in axis_order(view.nodes[node], len(shape)) if at < len(axes)]
            if (classes, stride) not in moved:
                return None
            stride = math.prod(shape[moved.index((classes, stride)) + 1 :])
        elif view.labels[node] not in (*ops.RESHAPES, "Dropout"):
            return None
        if math.prod(shape) != math.prod(before):
            return None
    axes = _sizes_and_strides(shapes[-1])
    if classes == 1 or axes[wanted][0] != classes or axes[wanted][1] == stride:
        return None
    return _WRONG_AXIS if shapes[-1] == shapes[0] or (classes, stride) in axes else _VIEWED


def _sizes_and_strides(shape: list[int]) -> list[tuple[int, int]]:
    return [(size, math.prod(shape[at + 1 :])) for at, size in enumerate(shape)]
