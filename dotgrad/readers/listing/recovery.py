"""From a listing's boxes to a picture with arrows, and what remains uncertain."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from dotgrad.model import ops
from dotgrad.readers.listing.boxes import ListedBox
from dotgrad.readers.listing.costs import Costs
from dotgrad.readers.listing.grammar import Event, Grammar
from dotgrad.readers.listing.paint_order import TorchvizPicture
from dotgrad.readers.listing.search import BeamSearch, ParseStep
from dotgrad.readers.listing.skips import place_skips
from dotgrad.readers.listing.tokens import Token, tokenise
from dotgrad.readers.listing.values import MISMATCH, Operand
from dotgrad.readers.listing.wiring import PartialGraph

_WIDTHS = (12, 96)
_HIGHEST_USUAL_COST = 1.55
"""The costliest step that a correct parse commonly takes: a pull, or a grouped convolution."""
_UNUSUAL_EDGE_COST = 0.6
_STEPS_COMPARED = 400
"""How many steps back two alternative parses are compared."""
_VIEWS = {
    *("View", "Reshape", "Transpose", "Permute", "Expand", "Squeeze", "Unsqueeze"),
    *("Select", "Slice", "Split", "Unbind", "Alias", "AsStrided"),
}


class Recovery(NamedTuple):
    """The lists hold boxes.

    Attributes:
        guessed_skips: Ops with inputs that would not show in the paint order.
        ambiguous: Where another wiring fits as well.
        unusual: Ops with an input that models seldom give them, if the graph branches at all.
        mismatches: Ops whose inputs contradict their arity, shapes or names.
        shared: Parameters that more than two ops use.
        cut_short: Whether the budget ended the search before the last box.
    """

    picture: TorchvizPicture
    guessed_skips: list[int]
    ambiguous: list[int]
    unusual: list[int]
    mismatches: list[int]
    shared: list[int]
    cut_short: bool


def recover(boxes: list[ListedBox]) -> Recovery:
    tokens = tokenise(boxes)
    costs = Costs(boxes, {token.box for token in tokens if token.role == "result"})
    last, complete = _search(tokens, costs, budget_for(len(boxes)))
    steps = list(_history(last))[::-1]
    events = [event for step in steps for event in step.events]
    picture = _picture(events, tokens, len(boxes))
    tree = [event for event in events if event.target != costs.outputs]
    values = {event.source: event.value for event in events if event.value}
    parents = {event.source: event.target for event in tree if event.kind == "input"}
    pulled = {event.target for event in tree if event.kind == "puller"}
    skips = place_skips(PartialGraph(costs, picture.inputs, values, parents), pulled)
    _add_pulled_results(picture, tokens, boxes)
    ambiguous = {
        box for step in steps if step.alternative for box in _differing_op(step, step.alternative)
    }
    mismatches = {e.source if e.value else e.target for e in events if e.cost >= MISMATCH}
    pulls = Counter(event.source for event in tree if event.kind == "puller")
    leaves = {token.box for token in tokens if token.role == "leaf"}
    return Recovery(
        picture,
        sorted(skips.guessed),
        sorted((ambiguous | set(skips.doubtful)) - {costs.outputs}),
        _unusual(tree, values, costs) if pulled or skips.guessed else [],
        sorted(mismatches - {costs.outputs}),
        sorted(box for box, uses in pulls.items() if uses > 1 and box in leaves),
        not complete,
    )


def budget_for(boxes: int) -> int:
    """The most moves that the search tries for a listing, over all its passes."""
    return min(500_000 + 200 * boxes, 4_000_000)


def _search(tokens: list[Token], costs: Costs, budget: int) -> tuple[ParseStep, bool]:
    """The cheapest parse, and whether it is complete. The beam widens while a step is unusual."""
    parser = BeamSearch(Grammar(tokens, costs), 1, budget)
    best = parser.parse()
    if parser.budget <= 0:
        return best, False
    spent = budget - parser.budget
    for wanted in _WIDTHS:
        # Work is proportional to width, so the last pass shows what width the budget allows.
        width = min(wanted, int(0.7 * parser.width * parser.budget / spent))
        if width < 2 * parser.width:
            break
        budget = parser.budget
        parser = BeamSearch(Grammar(tokens, costs), width, budget)
        found = parser.parse()
        spent = budget - parser.budget
        if parser.budget > 0 and found.cost < best.cost + 1e-6:
            best = found
        if all(
            step.cost - step.previous.cost <= _HIGHEST_USUAL_COST
            for step in _history(best)
            if step.previous
        ):
            break
    return best, True


def _history(step: ParseStep | None) -> Iterator[ParseStep]:
    while step is not None:
        yield step
        step = step.previous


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


def _unusual(events: list[Event], values: dict[int, Operand], costs: Costs) -> list[int]:
    edges = [event for event in events if event.kind == "input" and event.source in values]
    edge_cost = costs.priors.edge_cost
    return sorted(
        {e.target for e in edges if edge_cost(values[e.source], e.target) >= _UNUSUAL_EDGE_COST}
    )


def _differing_op(step: ParseStep, alternative: ParseStep) -> set[int]:
    """An op whose inputs differ between two parses, if they diverged recently."""
    ours, theirs = (list(islice(_history(last), _STEPS_COMPARED)) for last in (step, alternative))
    common = set(map(id, ours)) & set(map(id, theirs))
    first, second = (
        {event[1:3] for old in steps if id(old) not in common for event in old.events}
        for steps in (ours, theirs)
    )
    return set(sorted(target for _, target in first ^ second if target >= 0)[-1:])
