"""A beam search for the cheapest way through the moves of a `Grammar`."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, pairwise

from dotgrad.readers.listing.costs import Costs
from dotgrad.readers.listing.grammar import STRAY, Event, Grammar, ParseState, StackFrame
from dotgrad.readers.listing.tokens import Token

_WIDTHS = (12, 96)
_HIGHEST_USUAL_COST = 1.55
"""The costliest step that a correct parse commonly takes: a pull, or a grouped convolution."""
_STEPS_COMPARED = 400
_EXPANSIONS = 12
"""How many states are expanded at one token, for each place in the beam."""
_MARGIN = 7.0
"""A parse that costs this much more than the best one is dropped."""
_TIE = 0.45
"""Parses whose costs differ by less are too close to tell apart."""


@dataclass(slots=True, eq=False)
class ParseStep:
    """The last move of a parse. An `alternative` parse came to the same state as cheaply."""

    cost: float
    events: tuple[Event, ...]
    previous: ParseStep | None
    fingerprint: int = 0
    alternative: ParseStep | None = None

    def history(self) -> Iterator[ParseStep]:
        """This step and those before it, latest first."""
        step: ParseStep | None = self
        while step is not None:
            yield step
            step = step.previous

    def ambiguous_ops(self) -> list[int]:
        """An op whose inputs differ in the alternative, if the two parses diverged recently."""
        parses = (self, self.alternative or self)
        ours, theirs = (set(islice(parse.history(), _STEPS_COMPARED)) for parse in parses)
        first, second = (
            {event[1:3] for step in steps for event in step.events}
            for steps in (ours - theirs, theirs - ours)
        )
        return sorted(target for _, target in first ^ second if target >= 0)[-1:]


_Beam = list[tuple[ParseStep, ParseState | None]]


def cheapest_parse(tokens: list[Token], costs: Costs, budget: int) -> tuple[ParseStep, bool]:
    """The cheapest parse, and whether it is complete. The beam widens while a step is unusual."""
    search = _BeamSearch(Grammar(tokens, costs), 1, budget)
    best = search.parse()
    if search.budget <= 0:
        return best, False
    for wanted in _WIDTHS:
        # Work is proportional to width, so the last pass shows what width the budget allows.
        spent, budget = budget - search.budget, search.budget
        width = min(wanted, int(0.7 * search.width * budget / spent))
        if width < 2 * search.width:
            break
        search = _BeamSearch(Grammar(tokens, costs), width, budget)
        found = search.parse()
        if search.budget > 0 and found.cost < best.cost + 1e-6:
            best = found
        steps = pairwise(best.history())
        if all(step.cost - before.cost <= _HIGHEST_USUAL_COST for step, before in steps):
            break
    return best, True


@dataclass
class _BeamSearch:
    """One pass over the tokens, which keeps `width` parses and tries at most `budget` moves."""

    grammar: Grammar
    width: int
    budget: int

    def parse(self) -> ParseStep:
        """The cheapest parse found. If the budget runs out, it covers only the first tokens."""
        beam: _Beam = [(ParseStep(0.0, (), None), self.grammar.start)]
        for position in range(len(self.grammar.tokens) + 1):
            if not (advanced := self._advance(beam, position)):
                break
            beam = advanced
        return beam[0][0]

    def _advance(self, beam: _Beam, position: int) -> _Beam:
        """The cheapest parses that take one more token, by Dijkstra's algorithm."""
        tie_breaker = count()
        queue = [(step.cost, next(tie_breaker), False, state, step) for step, state in beam]
        seen: dict[tuple[bool, ParseState | None], ParseStep] = {}
        advanced: _Beam = []
        alike: Counter[StackFrame | None] = Counter()
        is_at_end = position == len(self.grammar.tokens)
        ceiling = math.inf if is_at_end else beam[0][0].cost + STRAY + _MARGIN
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
            elif expansions_left > 0 or is_at_end:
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
