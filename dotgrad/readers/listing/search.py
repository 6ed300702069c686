"""Finds the depth-first walk that painted a listing.

Each op in a listing is either the next step of the walk or was *pulled*: painted early, as another
consumer of the node just visited. Which it is shows only much later:

    Add  BN  Conv  Relu  Conv  Add  ...  conv1.weight  bn1.weight  bn1.bias  BN  down.weight
                         ^ pulled by the Relu; it is visited unseen after the second BN ^

To decide on sight would double the candidates at every op. So this is a shift-reduce parser that
pushes every op as if it were a step, and may call it pulled when the walk comes back to it and its
inputs fail to appear. Pulled ops wait in a pool until some op takes them as an input. Doubts then
last for one block or so, and a beam of the cheapest parses is enough to hold them.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple

from dotgrad.readers.listing.costs import Costs, Inputs, Value
from dotgrad.readers.listing.tokens import Token

_PULL = 1.2
_PULL_ALIKE = 0.05
_OLDER_GROUP = 0.25
_GROUPS_TRIED = 10
_LEFT_OVER = 7.0
_STRAY = 9.0
_PATIENCE = 12
_MARGIN = 7.0
"""A parse that costs this much more than the best one is dropped."""
_TIE = 0.04
"""Parses whose costs differ by less fit equally well."""


class Event(NamedTuple):
    """A decision. `slot` is for inputs; a `stray` box has no target."""

    kind: Literal["input", "puller", "leaf", "saved", "kept", "finished", "stray"]
    source: int
    target: int = -1
    slot: int = 0
    value: Value | None = None


class _Group(NamedTuple):
    """Tokens `start` to `stop` were pulled by `value`, and will be visited in that order."""

    value: Value
    start: int
    stop: int


class _Frame(NamedTuple):
    """A node that the walk has entered and not left.

    Attributes:
        stage: A `tentative` op may yet prove pulled. A `fresh` one is a step, still without
            inputs of its own, so it may yet prove to have pulled the ops above it.
        below: The frame under this one, as an index into the parser's table.
        paid: How much of the next input's cost has been charged in advance.
    """

    box: int
    token: int
    below: int
    stage: Literal["tentative", "fresh", "busy", "closed"]
    inputs: Inputs = Inputs()
    was_pulled: bool = False
    pulls: tuple[int, int] | None = None
    paid: float = 0.0


class _State(NamedTuple):
    """`carried` is a finished node on its way to the op that takes it."""

    top: _Frame
    pool: tuple[_Group, ...] = ()
    carried: Value | None = None


class _Move(NamedTuple):
    cost: float
    state: _State | None
    events: tuple[Event, ...] = ()
    consumes: bool = False


@dataclass(slots=True)
class Step:
    """The last move of a parse. `rival` is another parse that came to the same state as cheaply."""

    cost: float
    events: tuple[Event, ...]
    previous: Step | None
    fingerprint: int = 0
    rival: Step | None = None


class Parser:
    """One pass over the tokens, which keeps `width` parses and tries at most `budget` moves."""

    def __init__(self, tokens: list[Token], costs: Costs, width: int, budget: int) -> None:
        self.tokens, self.costs, self.width, self.budget = tokens, costs, width, budget
        self._frames: list[_Frame] = []
        self._frame_ids: dict[_Frame, int] = {}
        self._has_results = any(token.role == "result" for token in tokens)
        self._leaves = {token.box for token in tokens if token.role == "leaf"}
        self._has_names = any(box.name for box in costs.boxes)

    def parse(self) -> Step:
        """The cheapest parse found. If the budget runs out, it covers only the first tokens."""
        start = _State(_Frame(self.costs.outputs, -1, -1, "busy"))
        beam: list[tuple[Step, _State | None]] = [(Step(0.0, (), None), start)]
        for position in range(len(self.tokens) + 1):
            advanced = self._advance(beam, position)
            if not advanced:
                break
            beam = advanced
        return beam[0][0]

    def _advance(
        self, beam: list[tuple[Step, _State | None]], position: int
    ) -> list[tuple[Step, _State | None]]:
        """The cheapest parses that take one more token, by Dijkstra's algorithm."""
        ticket = count()
        queue = [(step.cost, next(ticket), False, state, step) for step, state in beam]
        seen: dict[tuple[bool, _State | None], Step] = {}
        advanced: list[tuple[Step, _State | None]] = []
        ceiling = beam[0][0].cost + _STRAY + _MARGIN if position < len(self.tokens) else 1e18
        patience = _PATIENCE * (self.width + 2)
        while queue and len(advanced) < self.width and self.budget > 0:
            cost, _, consumed, state, step = heapq.heappop(queue)
            if cost > ceiling:
                break
            first = seen.setdefault((consumed, state), step)
            if first is not step and (consumed or patience > 0):
                if cost - first.cost < _TIE and step.fingerprint != first.fingerprint:
                    first.rival = step
            elif consumed or state is None:
                advanced.append((step, state))
                ceiling = min(ceiling, cost + (_MARGIN if state else _TIE))
            elif patience > 0 or position == len(self.tokens):
                if patience <= 0:  # No stray can end a parse, so finish this one greedily.
                    queue.clear()
                # Free moves do not count, since unwinding a deep stack takes many.
                patience -= step.previous is None or cost > step.previous.cost
                for extra, after, events, consumes in self._moves(state, position):
                    self.budget -= 1
                    if cost + extra <= ceiling:
                        mark = step.fingerprint + sum(hash(event[1:3]) for event in events)
                        new = Step(cost + extra, events, step, mark)
                        heapq.heappush(queue, (new.cost, -next(ticket), consumes, after, new))
        return advanced

    def _moves(self, state: _State, position: int) -> Iterator[_Move]:
        token = self.tokens[position] if position < len(self.tokens) else None
        if state.carried is not None:
            arrives = token is not None and state.carried.box == token.box
            yield from self._deliver(state, state.carried, arrives)
            return
        if token is not None:
            yield _Move(_STRAY, state, (Event("stray", token.box),), True)
            yield from self._consume(state, token, position)
            if token.role == "pulled":
                return
        yield from self._visit_pulled(state)
        if state.top.below >= 0:
            yield from self._leave(state)
        elif token is None:
            yield _Move(_LEFT_OVER * sum(group.stop - group.start for group in state.pool), None)

    def _consume(self, state: _State, token: Token, position: int) -> Iterator[_Move]:
        top, pool, _ = state
        at_root = top.below < 0
        if token.role == "saved":
            if top.stage == "tentative" or (top.stage == "fresh" and top.was_pulled):
                yield self._take_saved(state, token)
            return
        if token.tensor == token.box and self.costs.labels[top.box]:
            yield from self._keep(state, token)
        if token.role == "leaf":
            if top.stage != "closed" and not (at_root and self._has_results):
                value = self.costs.leaf(token.box, token.tensor)
                yield _Move(
                    0, _State(top, pool, value), (Event("finished", token.box, value=value),)
                )
            return
        yield from self._pull_by_leaf(state, token, position)
        if token.role == "pulled":
            return
        yield from self._pull_on_sight(state, position)
        if token.role == "result":
            fits = at_root or top.stage != "busy"
        else:
            fits = not (at_root and self._has_results)
        if fits and (entry := self._enter(top, token.box)):
            frame = _Frame(
                token.box, position, entry[1], "fresh" if top.stage == "busy" else "tentative"
            )
            yield _Move(entry[0], _State(frame, pool), (), True)

    def _enter(self, top: _Frame, child: int) -> tuple[float, int] | None:
        """What to charge now for pushing `child`, and the index of the frame under it."""
        cost = self.costs.least_for(top.box, top.inputs, top.was_pulled, child)
        if cost is None or top.stage == "closed":
            return None
        if top.stage != "busy":  # The child may be pulled, or this frame itself.
            cost = 0.0
        below = top._replace(paid=cost)
        index = self._frame_ids.setdefault(below, len(self._frames))
        if index == len(self._frames):
            self._frames.append(below)
        return cost, index

    def _deliver(self, state: _State, value: Value, consumes: bool) -> Iterator[_Move]:
        """Give a finished node to the op on top, or find that this op was only pulled."""
        top, pool, _ = state
        is_result = self.costs.labels[top.box] == "" and top.below >= 0
        if not (is_result and top.stage == "tentative"):
            for cost, slot, inputs in self.costs.placements(
                top.box, top.inputs, value, top.was_pulled
            ):
                after = top._replace(stage="busy", inputs=inputs, paid=0.0)
                event = Event("input", value.box, top.box, slot)
                yield _Move(max(0.0, cost - top.paid), _State(after, pool), (event,), consumes)
        if top.stage == "tentative":
            stop = top.pulls[1] if top.pulls else top.token + 1
            below = self._frames[top.below]._replace(pulls=(top.token, stop))
            cost = self._pull_cost(top.token, top.token + 1 if top.pulls else None)
            yield _Move(cost, _State(below, pool, value))

    def _pull_by_leaf(self, state: _State, token: Token, position: int) -> Iterator[_Move]:
        """The ops that follow a leaf may be its other consumers."""
        if token.role == "result" or (token.role == "op" and self._has_results) or not position:
            return
        pool, before = state.pool, self.tokens[position - 1]
        if before.role == "leaf":
            group = _Group(self.costs.leaf(before.box, before.tensor), position, position + 1)
            cost = 2 * _PULL
        elif pool and pool[-1].stop == position and pool[-1].value.box in self._leaves:
            group, pool = pool[-1]._replace(stop=position + 1), pool[:-1]
            cost = self._pull_cost(position, position - 1)
        else:
            return
        yield _Move(
            0 if token.role == "pulled" else cost, _State(state.top, (*pool, group)), (), True
        )

    def _pull_on_sight(self, state: _State, position: int) -> Iterator[_Move]:
        """An op whose inputs are all visited is never come back to, so it cannot wait."""
        top = state.top
        pulling = top.stage == "closed" and top.pulls and top.pulls[1] == position
        if top.was_pulled and (top.stage == "fresh" or pulling):
            cost = self._pull_cost(position, position - 1 if top.pulls else None) + _PULL_ALIKE
            pulls = (top.pulls[0] if top.pulls else position, position + 1)
            yield _Move(
                cost, _State(top._replace(stage="closed", pulls=pulls), state.pool), (), True
            )

    def _pull_cost(self, position: int, neighbour: int | None) -> float:
        labels, token = self.costs.labels, self.tokens[position]
        if token.role == "result":
            return 0.0
        alike = neighbour is not None and labels[self.tokens[neighbour].box] == labels[token.box]
        return _PULL_ALIKE if alike else _PULL

    def _visit_pulled(self, state: _State) -> Iterator[_Move]:
        """Step to an op that is painted already. The latest to be pulled is the likeliest."""
        top, pool, _ = state
        if top.below < 0 and self._has_results:
            return
        for age, (value, start, stop) in enumerate(pool[: -_GROUPS_TRIED - 1 : -1]):
            box = self.tokens[start].box
            entry = self._enter(top, box)
            reserved = self.costs.reserve(box, Inputs(), value)
            if entry is None or reserved is None:
                continue
            at = len(pool) - 1 - age
            rest = self._group(value, start + 1, stop)
            frame = _Frame(box, start, entry[1], "fresh", reserved[2], was_pulled=True)
            yield _Move(
                entry[0] + reserved[0] + _OLDER_GROUP * min(age, 1 + age / 8),
                _State(frame, pool[:at] + rest + pool[at + 1 :]),
                (Event("puller", value.box, box, reserved[1]),),
            )

    def _group(self, value: Value, start: int, stop: int) -> tuple[_Group, ...]:
        while start < stop and self.tokens[start].role == "result":
            start += 1
        return (_Group(value, start, stop),) if start < stop else ()

    def _leave(self, state: _State) -> Iterator[_Move]:
        top, pool, _ = state
        token = self.tokens[top.token]
        start, stop = top.pulls or (0, 0)
        results = [pulled.box for pulled in self.tokens[start:stop] if pulled.role == "result"]
        events = [Event("puller", top.box, result) for result in results]
        self.budget -= (stop - start) // 16
        forks = stop - start > len(results)
        cost, value = self.costs.finish(top.box, top.inputs, top.was_pulled, forks)
        if token.role == "result" and top.stage == "tentative":
            cost += _STRAY
        events.append(Event("finished", top.box, value=value))
        pool += self._group(value, start, stop)
        yield _Move(cost, _State(self._frames[top.below], pool, value), tuple(events))

    def _take_saved(self, state: _State, token: Token) -> _Move:
        """Saved tensors are painted right behind their op, and the parameters among them."""
        top, cost = state.top, 0.0
        inputs = top.inputs
        events = [Event("saved", tensor, top.box) for tensor in token.saved]
        for accumulator, tensor in token.leaves:
            reserved = self.costs.reserve(top.box, inputs, self.costs.leaf(accumulator, tensor))
            extra, slot, inputs = reserved or (_STRAY, len(events), inputs)
            events.append(Event("leaf", accumulator, top.box, slot))
            cost += extra
        after = top._replace(stage="fresh", inputs=inputs)
        return _Move(cost, _State(after, state.pool), tuple(events), True)

    def _keep(self, state: _State, token: Token) -> Iterator[_Move]:
        """A Python function's saved tensors are painted, without names, as the walk leaves it."""
        top = state.top
        if self.costs.boxes[token.box].name is not None or top.stage == "tentative":
            return
        if self.costs.categories[top.box] == "other":
            cost = 1.0
        elif self._has_results:
            return
        else:
            cost = 1.0 if self._has_names else 2.5
        after = top._replace(stage="closed")
        yield _Move(cost, _State(after, state.pool), (Event("kept", token.box, top.box),), True)
