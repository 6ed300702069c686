"""From a listing's boxes to a picture with arrows, and what remains uncertain."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from dotgrad.base.wording import counted
from dotgrad.model import ops
from dotgrad.readers.listing.boxes import ListedBox
from dotgrad.readers.listing.costs import Costs
from dotgrad.readers.listing.grammar import Event
from dotgrad.readers.listing.paint_order import TorchvizPicture
from dotgrad.readers.listing.search import cheapest_parse
from dotgrad.readers.listing.skips import place_skips
from dotgrad.readers.listing.tensors import MISMATCH
from dotgrad.readers.listing.tokens import Token, tokenise
from dotgrad.readers.listing.wiring import PartialGraph

_UNUSUAL_EDGE_COST = 0.6
_VIEWS = (ops.RESHAPES | ops.SELECTIONS) - {"Clone", "Cast", "Repeat"}
_GUESSED_SKIPS = (
    "the text does not show where a skip connection starts. The start is guessed from names and "
    "shapes, and may be wrong at {}"
)


class Recovery(NamedTuple):
    """`doubts` maps each caveat to the boxes that it names in place of `{}`."""

    picture: TorchvizPicture
    doubts: dict[str, list[int]]


def budget_for(boxes: int) -> int:
    """The most moves that the search tries for a listing, over all its passes."""
    return min(500_000 + 200 * boxes, 4_000_000)


def recover(boxes: list[ListedBox]) -> Recovery:
    tokens, budget = tokenise(boxes), budget_for(len(boxes))
    costs = Costs(boxes, {token.box for token in tokens if token.role == "result"})
    last, is_complete = cheapest_parse(tokens, costs, budget)
    steps = list(last.history())[::-1]
    events = [event for step in steps for event in step.events]
    picture = _picture(events, tokens, len(boxes))
    tree = [event for event in events if event.target != costs.outputs]
    values = {event.source: event.value for event in events if event.value}
    parents = {event.source: event.target for event in tree if event.kind == "input"}
    pulls = [event for event in tree if event.kind == "puller"]
    wiring = PartialGraph(costs, picture.inputs, values, parents)
    guessed, close_calls = place_skips(wiring, {event.target for event in pulls})
    _add_pulled_results(picture, tokens, boxes)

    ambiguous = close_calls.union(*(step.ambiguous_ops() for step in steps if step.alternative))
    # A graph without branches can hardly be misread, however unusual it is.
    unusual = {
        op
        for source, op in (parents.items() if pulls or guessed else ())
        if source in values and costs.priors.edge_cost(values[source], op) >= _UNUSUAL_EDGE_COST
    }
    mismatched = {e.source if e.value else e.target for e in events if e.cost >= MISMATCH}
    uses = Counter(event.source for event in pulls)
    shared = {token.box for token in tokens if token.role == "leaf" and uses[token.box] > 1}
    places = {
        _GUESSED_SKIPS: guessed,
        "several graphs fit, so this one may be wrong at {}": ambiguous,
        "the edges are unusual, and so may be wrong, at {}": unusual,
        "expect wrong edges: the guessed inputs do not fit {}": mismatched,
        "expect wrong edges among the many ops that share {}": shared,
    }
    doubts = {text: at for text, each in places.items() if (at := sorted(each - {costs.outputs}))}
    painted = picture.paint_order()
    if wrong := [index for index in range(len(boxes)) if painted[index : index + 1] != [index]]:
        unreached = len(boxes) - len(painted)
        rest = f", and no output reaches {counted(unreached, 'label')}" if unreached else ""
        doubts["no graph was found that fits; this one differs at {}" + rest] = wrong[:1]
    if not is_complete:
        doubts[f"the search for edges stopped at its limit of {budget:,} moves"] = []
    return Recovery(picture, doubts)


def _picture(events: list[Event], tokens: list[Token], size: int) -> TorchvizPicture:
    picture = TorchvizPicture([[] for _ in range(size + 1)])
    for kind, source, target, *_ in sorted(events, key=lambda event: event.slot):
        if kind in ("input", "puller", "leaf"):
            picture.inputs[target].append(source)
        elif kind in ("saved", "kept"):
            tensors = picture.saved if kind == "saved" else picture.kept
            tensors.setdefault(target, []).append(source)
    picture.roots = picture.inputs.pop()
    for token in tokens:
        pairs = [(token.box, token.tensor)] if token.role == "leaf" else token.leaves
        for accumulator, tensor in pairs:
            if tensor is not None and tensor != accumulator:
                picture.inputs[accumulator].append(tensor)
    return picture


def _add_pulled_results(
    picture: TorchvizPicture, tokens: list[Token], boxes: list[ListedBox]
) -> None:
    """A tensor that an op pulled is the base of an output that views it, or another output."""
    roots = set(picture.roots)
    results = [
        token.box for token in tokens if token.role == "result" and picture.inputs[token.box]
    ]
    pulled = {picture.inputs[box][0]: box for box in results if box not in roots}
    for output in picture.roots:
        sources = picture.inputs[output]
        while pulled and sources and ops.label(boxes[sources[0]].op or "") in _VIEWS:
            sources = picture.inputs[sources[0]]
            if sources and sources[0] in pulled:
                picture.bases[output] = pulled.pop(sources[0])
                break
    placed = roots | set(picture.bases.values())
    picture.roots += [box for box in results if box not in placed]
