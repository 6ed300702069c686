"""The text of a torchviz picture, copied without its arrows.

boxes       text -> labels
tokens      labels -> ops, leaves and outputs
grammar     the moves of a parser that retraces torchviz's depth-first walk
costs       their costs, from `signatures` (arities), `values` and `tensors` (shapes, names)
            and `priors` (wiring that is rare in real models)
search      the cheapest series of moves
skips       the edges that do not show in that walk, with `residuals` and `wiring`
paint_order replays the paint order, as the check of the result
recovery    runs these in turn, and lists what is uncertain
"""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.wording import counted, listed
from dotgrad.layers import layers_of
from dotgrad.model import ops
from dotgrad.model.graph import PLAIN_EDGE, Graph
from dotgrad.readers.dialects import torchviz
from dotgrad.readers.listing.boxes import ACCUMULATOR, ListedBox, find_boxes
from dotgrad.readers.listing.recovery import Recovery, budget_for, recover
from dotgrad.readers.source import Source

_LINES_AT_ONCE = 2000
_PLACES_NAMED = 3


def recognises(source: Source) -> bool:
    """Labels must be on nearby lines, which rules out prose that names a few ops."""
    lines = source.lines
    pieces = (lines[at : at + _LINES_AT_ONCE] for at in range(0, len(lines), _LINES_AT_ONCE))
    runs = (run for piece in pieces for run in _unbroken_runs(find_boxes(piece)[0]))
    return any(map(_is_distinctive, runs))


def read(source: Source) -> list[Graph]:
    boxes, positions = find_boxes(source.lines)
    if not any(box.op for box in boxes):
        return []
    recovery = recover(boxes)
    graph = torchviz.interpret(recovery.picture.diagram(boxes), is_from_file=False)
    if graph is None:
        return []
    _mark_inferred(graph)
    graph.caveats += _caveats(boxes, recovery, _labels(graph))
    graph.reader = None
    source.account_for(graph, positions)
    return [graph]


def _unbroken_runs(boxes: list[ListedBox]) -> Iterator[list[ListedBox]]:
    run: list[ListedBox] = []
    for box in boxes:
        # Between two labels stand at most a name, and the first one's attributes and rule.
        if run and box.position - run[-1].position > 2 + 2 * len(run[-1].attrs):
            yield run
            run = []
        run.append(box)
    yield run


def _is_distinctive(run: list[ListedBox]) -> bool:
    names = [box.op for box in run if box.op]
    tensors = len(run) - len(names)
    if any("Backward" in name for name in names):
        return len(names) >= 5 or (tensors >= 1 and len(run) >= 3)
    # A list of layers and their shapes alternates; a picture starts with a run of ops.
    return tensors >= 2 and all(box.op for box in run[:3])


def _mark_inferred(graph: Graph) -> None:
    inferred = PLAIN_EDGE._replace(inferred=True)
    graph.details = {
        (target, position): inferred
        for target, sources in enumerate(graph.inputs)
        for position in range(len(sources))
    }
    graph.links = [link._replace(inferred=True) for link in graph.links]


def _labels(graph: Graph) -> dict[str, str]:
    """By spelling, what pictures call an op wherever they agree, as ReLU for an old Threshold."""
    layers = layers_of(graph)
    found: dict[str, set[str]] = {}
    for index, node in enumerate(graph.nodes):
        if node.op:
            found.setdefault(node.op, set()).add(layers.label(index))
    return {op: min(labels) for op, labels in found.items() if len(labels) == 1}


def _caveats(boxes: list[ListedBox], recovery: Recovery, labels: dict[str, str]) -> Iterator[str]:
    def places(indices: list[int]) -> str:
        shown = [_place(boxes, recovery, index, labels) for index in indices[:_PLACES_NAMED]]
        return listed(shown + [""] * (len(indices) - len(shown)), _PLACES_NAMED)

    painted = recovery.picture.paint_order()
    first_wrong = next((i for i in range(len(boxes)) if painted[i : i + 1] != [i]), None)
    yield "the text has no edges, so they are guessed from the order of its labels and may be wrong"
    if recovery.guessed_skips:
        yield (
            "the text does not show where a skip connection starts. The start is guessed from "
            f"names and shapes, and may be wrong at {places(recovery.guessed_skips)}"
        )
    if recovery.ambiguous:
        yield f"several graphs fit, so this one may be wrong at {places(recovery.ambiguous)}"
    if recovery.unusual:
        yield f"the edges are unusual, and so may be wrong, at {places(recovery.unusual)}"
    if recovery.mismatches:
        yield f"expect wrong edges: the guessed inputs do not fit {places(recovery.mismatches)}"
    if recovery.shared:
        yield f"expect wrong edges among the many ops that share {places(recovery.shared)}"
    if first_wrong is not None:
        unreached = len(boxes) - len(painted)
        rest = f", and no output reaches {counted(unreached, 'label')}" if unreached else ""
        yield f"no graph was found that fits; this one differs at {places([first_wrong])}{rest}"
    if recovery.cut_short:
        yield f"the search for edges stopped at its limit of {budget_for(len(boxes)):,} moves"


def _place(boxes: list[ListedBox], recovery: Recovery, index: int, labels: dict[str, str]) -> str:
    """Such as `label 8 (Add near layer4.1.bn2.weight)`."""
    box = boxes[index]
    if box.op == ACCUMULATOR and recovery.picture.inputs[index]:
        box = boxes[recovery.picture.inputs[index][0]]
    what = labels.get(box.op, ops.label(box.op)) if box.op else box.name or "a tensor"
    nearby = [index] if box.op else []
    for _ in range(6):
        nearby = [source for at in nearby for source in recovery.picture.inputs[at][:4]][:16]
        if name := next((boxes[at].name for at in nearby if boxes[at].name), None):
            return f"label {index + 1} ({what} near {name})"
    return f"label {index + 1} ({what})"
