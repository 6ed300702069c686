"""The text of a torchviz picture, copied without its arrows. The edges are guessed.

boxes       cuts the text into labels
tokens      tells ops, leaves and outputs apart
grammar     the moves of a parser that retraces torchviz's depth-first walk
costs       what each move costs, by `signatures` (numbers of inputs), `tensors` (shapes and
            names) and `priors` (edges that are rare in real models)
search      finds the cheapest series of moves
skips       adds the edges that do not show in that walk, with `residuals` and `wiring`
paint_order replays the order in which Graphviz paints, to check the result
recovery    runs these in turn, and lists what is uncertain
"""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.wording import listed
from dotgrad.layers import layers_of
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.readers.chains import GUESSED
from dotgrad.readers.dialects import torchviz
from dotgrad.readers.listing.boxes import ACCUMULATOR, ListedBox, find_boxes
from dotgrad.readers.listing.recovery import Recovery, recover
from dotgrad.readers.source import Source

_LINES_AT_ONCE = 2000
_PLACES_NAMED = 3


def recognises(source: Source) -> bool:
    """Labels must be on nearby lines, which rules out prose that names a few ops."""
    for start in range(0, len(source.lines), _LINES_AT_ONCE):
        runs: list[list[ListedBox]] = []
        for box in find_boxes(source.lines[start : start + _LINES_AT_ONCE])[0]:
            # Between two labels stand at most a name, and the first one's attributes and rule.
            if not runs or box.position - runs[-1][-1].position > 2 + 2 * len(runs[-1][-1].attrs):
                runs.append([])
            runs[-1].append(box)
        if any(map(_is_distinctive, runs)):
            return True
    return False


def _is_distinctive(run: list[ListedBox]) -> bool:
    names = [box.op for box in run if box.op]
    tensors = len(run) - len(names)
    if any("Backward" in name for name in names):
        return len(names) >= 5 or (tensors >= 1 and len(run) >= 3)
    # A list of layers and their shapes alternates; a picture starts with a run of ops.
    return tensors >= 2 and all(box.op for box in run[:3])


def read(source: Source) -> list[Graph]:
    boxes, positions = find_boxes(source.lines)
    if not any(box.op for box in boxes):
        return []
    recovery = recover(boxes)
    graph = torchviz.interpret(recovery.picture.diagram(boxes), is_from_file=False)
    if graph is None:
        return []
    for target, sources in enumerate(graph.inputs):
        graph.details.update(((target, position), GUESSED) for position in range(len(sources)))
    graph.links = [link._replace(inferred=True) for link in graph.links]
    graph.caveats += _caveats(boxes, recovery, graph)
    graph.reader = None
    source.account_for(graph, positions)
    return [graph]


def _caveats(boxes: list[ListedBox], recovery: Recovery, graph: Graph) -> Iterator[str]:
    yield "the text has no edges, so they are guessed from the order of its labels and may be wrong"
    inputs, labels = recovery.picture.inputs, _labels(graph) if recovery.doubts else {}

    def place(index: int) -> str:
        """Such as `label 8 (Add near layer4.1.bn2.weight)`."""
        box = boxes[index]
        if box.op == ACCUMULATOR and inputs[index]:
            box = boxes[inputs[index][0]]
        what = labels.get(box.op, ops.label(box.op)) if box.op else box.name or "a tensor"
        nearby = [index] if box.op else []
        for _ in range(6):
            nearby = [source for at in nearby for source in inputs[at][:4]][:16]
            if name := next((boxes[at].name for at in nearby if boxes[at].name), None):
                return f"label {index + 1} ({what} near {name})"
        return f"label {index + 1} ({what})"

    for caveat, indices in recovery.doubts.items():
        places = [place(index) if at < _PLACES_NAMED else "" for at, index in enumerate(indices)]
        yield caveat.format(listed(places, _PLACES_NAMED))


def _labels(graph: Graph) -> dict[str, str]:
    """What pictures call each op, if that is always the same: ReLU for an old Threshold."""
    layers = layers_of(graph)
    found: dict[str, set[str]] = {}
    for index, node in enumerate(graph.nodes):
        if node.op:
            found.setdefault(node.op, set()).add(layers.label(index))
    return {op: min(labels) for op, labels in found.items() if len(labels) == 1}
