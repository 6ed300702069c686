"""From a listing's boxes to a picture with arrows, and what remains in doubt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dotgrad import ops
from dotgrad.readers.listing.boxes import Box
from dotgrad.readers.listing.costs import MISMATCH, Costs
from dotgrad.readers.listing.picture import Picture
from dotgrad.readers.listing.search import Event, Parser, Step
from dotgrad.readers.listing.skips import Skips
from dotgrad.readers.listing.tokens import Token, tokenise

BUDGET = 150_000
"""The most moves that the search tries for one listing, over all its passes."""
_WIDTHS = (1, 6, 48)
_VIEWS = {
    *("View", "Reshape", "Transpose", "Permute", "Expand", "Squeeze", "Unsqueeze"),
    *("Select", "Slice", "Split", "Unbind", "Alias", "AsStrided"),
}


class Recovery(NamedTuple):
    """The lists hold boxes.

    Attributes:
        untraced: How many edges leave no trace in the paint order.
        ambiguous: Where another wiring fits as well.
        misfits: Ops whose inputs contradict their arity, shapes or names.
        cut_short: Whether the budget ended the search before the last box.
    """

    picture: Picture
    untraced: int
    ambiguous: list[int]
    misfits: list[int]
    cut_short: bool


def recover(boxes: list[Box]) -> Recovery:
    tokens = tokenise(boxes)
    costs = Costs(boxes, {token.box for token in tokens if token.role == "result"})
    last, complete = _search(tokens, costs)
    steps = list(_history(last))[::-1]
    events = [event for step in steps for event in step.events]
    picture = _picture(events, tokens, len(boxes))
    tree = [event for event in events if event.target != costs.outputs]
    skips = Skips(
        costs,
        picture.inputs,
        values={event.source: event.value for event in events if event.value},
        parents={event.source: event.target for event in tree if event.kind == "input"},
        pullers={event.target: event.source for event in tree if event.kind == "puller"},
    )
    skips.place()
    _add_pulled_results(picture, tokens, boxes)
    ambiguous = {box for step in steps if step.rival for box in _disputed(step, step.rival)}
    return Recovery(
        picture,
        sum(skips.placed.values()),
        sorted((ambiguous | set(skips.doubtful)) - {costs.outputs}),
        sorted(set(_misfits(steps)) - {costs.outputs}),
        not complete,
    )


def _search(tokens: list[Token], costs: Costs) -> tuple[Step, bool]:
    """Search ever more widely while the budget lasts, and keep the cheapest whole parse."""
    budget = BUDGET
    best = None
    for width in _WIDTHS:
        parser = Parser(tokens, costs, width, budget)
        found = parser.parse()
        if parser.budget <= 0:
            return best or found, best is not None
        if best is None or found.cost <= best.cost + 1e-6:
            best = found
        budget = parser.budget
    return best or found, True


def _history(step: Step | None) -> Iterator[Step]:
    while step is not None:
        yield step
        step = step.previous


def _picture(events: list[Event], tokens: list[Token], size: int) -> Picture:
    picture = Picture([[] for _ in range(size + 1)])
    for kind, source, target, _, _ in sorted(events, key=lambda event: event.slot):
        if kind in ("input", "puller", "leaf"):
            picture.inputs[target].append(source)
        elif kind in ("saved", "kept"):
            (picture.saved if kind == "saved" else picture.kept).setdefault(target, []).append(
                source
            )
    picture.roots = picture.inputs.pop()
    for token in tokens:
        pairs = [(token.box, token.tensor)] if token.role == "leaf" else token.leaves
        for accumulator, tensor in pairs:
            if tensor is not None and tensor != accumulator:
                picture.inputs[accumulator].append(tensor)
    return picture


def _add_pulled_results(picture: Picture, tokens: list[Token], boxes: list[Box]) -> None:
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


def _disputed(step: Step, rival: Step) -> set[int]:
    """The ops whose inputs differ between two parses, as far back as they are likely to."""
    ours, theirs = (
        {
            event[1:3]
            for _, old in zip(range(400), _history(s), strict=False)
            for event in old.events
        }
        for s in (step, rival)
    )
    ours_ids = {id(old) for _, old in zip(range(400), _history(step), strict=False)}
    common = next(
        (old for _, old in zip(range(400), _history(rival), strict=False) if id(old) in ours_ids),
        None,
    )
    differing = sorted(target for _, target in ours ^ theirs if target >= 0)
    return set(differing[-1:])


def _misfits(steps: list[Step]) -> Iterator[int]:
    for before, step in zip(steps, steps[1:], strict=False):
        if step.cost - before.cost >= MISMATCH - 1e-6:
            for event in step.events[-1:]:
                if event.kind != "stray":
                    yield event.source if event.kind == "finished" else event.target
