"""A beam search for the cheapest way through the moves of a `Grammar`."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

from dotgrad.readers.listing.grammar import STRAY, Event, Grammar, ParseState, StackFrame

_EXPANSIONS = 12
"""How many states are expanded at one token, for each place in the beam."""
_MARGIN = 7.0
"""A parse that costs this much more than the best one is dropped."""
_TIE = 0.45
"""Parses whose costs differ by less are too close to tell apart."""


@dataclass(slots=True)
class ParseStep:
    """The last move of a parse. An `alternative` parse came to the same state as cheaply."""

    cost: float
    events: tuple[Event, ...]
    previous: ParseStep | None
    fingerprint: int = 0
    alternative: ParseStep | None = None


class BeamSearch:
    """One pass over the tokens, which keeps `width` parses and tries at most `budget` moves."""

    def __init__(self, grammar: Grammar, width: int, budget: int) -> None:
        self.grammar, self.width, self.budget = grammar, width, budget

    def parse(self) -> ParseStep:
        """The cheapest parse found. If the budget runs out, it covers only the first tokens."""
        beam: list[tuple[ParseStep, ParseState | None]] = [
            (ParseStep(0.0, (), None), self.grammar.start)
        ]
        for position in range(len(self.grammar.tokens) + 1):
            advanced = self._advance(beam, position)
            if not advanced:
                break
            beam = advanced
        return beam[0][0]

    def _advance(
        self, beam: list[tuple[ParseStep, ParseState | None]], position: int
    ) -> list[tuple[ParseStep, ParseState | None]]:
        """The cheapest parses that take one more token, by Dijkstra's algorithm."""
        tie_breaker = count()
        queue = [(step.cost, next(tie_breaker), False, state, step) for step, state in beam]
        seen: dict[tuple[bool, ParseState | None], ParseStep] = {}
        advanced: list[tuple[ParseStep, ParseState | None]] = []
        alike: Counter[StackFrame | None] = Counter()
        ceiling = (
            beam[0][0].cost + STRAY + _MARGIN if position < len(self.grammar.tokens) else math.inf
        )
        expansions_left = _EXPANSIONS * (self.width + 2)
        while queue and len(advanced) < self.width and self.budget > 0:
            cost, _, consumed, state, step = heapq.heappop(queue)
            if cost > ceiling:
                break
            first = seen.setdefault((consumed, state), step)
            if first is not step and (consumed or expansions_left > 0):
                if cost - first.cost < _TIE and step.fingerprint != first.fingerprint:
                    first.alternative = first.alternative or step
            elif consumed or state is None:
                # Parses that differ only in the pool can live long, and must leave room for others.
                alike[state and state.top] += 1
                if alike[state and state.top] <= 2 + self.width // 3:
                    advanced.append((step, state))
                ceiling = min(ceiling, cost + (_MARGIN if state else _TIE))
            elif expansions_left > 0 or position == len(self.grammar.tokens):
                if expansions_left <= 0:  # No token is left to skip, so finish this parse greedily.
                    queue.clear()
                # Free moves do not count, since unwinding a deep stack takes many.
                expansions_left -= step.previous is None or cost > step.previous.cost
                effort = _effort(state)
                for extra, after, events, consumes in self.grammar.moves(state, position):
                    self.budget -= effort
                    if cost + extra <= ceiling:
                        mark = step.fingerprint + sum(hash(event[1:3]) for event in events)
                        new = ParseStep(cost + extra, events, step, mark)
                        heapq.heappush(queue, (new.cost, -next(tie_breaker), consumes, after, new))
        return advanced


def _effort(state: ParseState) -> int:
    """How much of the budget one move uses. Many pulled ops make a move slower."""
    start, stop = state.top.pulls or (0, 0)
    return 1 + len(state.pool) // 16 + (stop - start) // 256
