"""A beam search for the cheapest way through the moves of a `Walk`."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

from dotgrad.readers.listing.walk import STRAY, Event, Frame, State, Walk

_PATIENCE = 12
"""How many states are expanded at one token, for each place in the beam."""
_MARGIN = 7.0
"""A parse that costs this much more than the best one is dropped."""
_TIE = 0.45
"""Parses whose costs differ by less are too close to tell apart."""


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

    def __init__(self, walk: Walk, width: int, budget: int) -> None:
        self.walk, self.width, self.budget = walk, width, budget

    def parse(self) -> Step:
        """The cheapest parse found. If the budget runs out, it covers only the first tokens."""
        beam: list[tuple[Step, State | None]] = [(Step(0.0, (), None), self.walk.start)]
        for position in range(len(self.walk.tokens) + 1):
            advanced = self._advance(beam, position)
            if not advanced:
                break
            beam = advanced
        return beam[0][0]

    def _advance(
        self, beam: list[tuple[Step, State | None]], position: int
    ) -> list[tuple[Step, State | None]]:
        """The cheapest parses that take one more token, by Dijkstra's algorithm."""
        ticket = count()
        queue = [(step.cost, next(ticket), False, state, step) for step, state in beam]
        seen: dict[tuple[bool, State | None], Step] = {}
        advanced: list[tuple[Step, State | None]] = []
        alike: Counter[Frame | None] = Counter()
        ceiling = (
            beam[0][0].cost + STRAY + _MARGIN if position < len(self.walk.tokens) else math.inf
        )
        patience = _PATIENCE * (self.width + 2)
        while queue and len(advanced) < self.width and self.budget > 0:
            cost, _, consumed, state, step = heapq.heappop(queue)
            if cost > ceiling:
                break
            first = seen.setdefault((consumed, state), step)
            if first is not step and (consumed or patience > 0):
                if cost - first.cost < _TIE and step.fingerprint != first.fingerprint:
                    first.rival = first.rival or step
            elif consumed or state is None:
                # Parses that differ only in the pool can live long, and must leave room for others.
                alike[state and state.top] += 1
                if alike[state and state.top] <= 2 + self.width // 3:
                    advanced.append((step, state))
                ceiling = min(ceiling, cost + (_MARGIN if state else _TIE))
            elif patience > 0 or position == len(self.walk.tokens):
                if patience <= 0:  # No stray can end a parse, so finish this one greedily.
                    queue.clear()
                # Free moves do not count, since unwinding a deep stack takes many.
                patience -= step.previous is None or cost > step.previous.cost
                effort = _effort(state)
                for extra, after, events, consumes in self.walk.moves(state, position):
                    self.budget -= effort
                    if cost + extra <= ceiling:
                        mark = step.fingerprint + sum(hash(event[1:3]) for event in events)
                        new = Step(cost + extra, events, step, mark)
                        heapq.heappush(queue, (new.cost, -next(ticket), consumes, after, new))
        return advanced


def _effort(state: State) -> int:
    """What a move takes from the budget. Many pulled ops make it slower."""
    start, stop = state.top.pulls or (0, 0)
    return 1 + len(state.pool) // 16 + (stop - start) // 256
