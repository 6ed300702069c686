"""Finds values that work, by trying some and changing those that a failure points to."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

State = TypeVar("State", bound=Hashable)
T = TypeVar("T")

_SECONDS = 4.5


class Clock:
    """The time that is left for guessing. It is CPU time, so a busy machine guesses alike."""

    def __init__(self) -> None:
        self._end = time.thread_time() + _SECONDS

    def left(self) -> float:
        return self._end - time.thread_time()

    @contextmanager
    def paused(self) -> Iterator[None]:
        left = self.left()
        try:
            yield
        finally:
            self._end = time.thread_time() + left


@dataclass(eq=False)
class FailedAttempt(Generic[State]):
    """How far an attempt got, where greater is further, and what to try instead, best first."""

    progress: tuple[float, ...]
    changes: Iterator[State] = field(default_factory=lambda: iter(()))


def search(
    starts: Iterable[State],
    attempt: Callable[[State], FailedAttempt[State] | None],
    has_time: Callable[[], bool],
) -> State:
    """The first state that works, or else the one that got furthest.

    After the starts, it goes on from the furthest failure. As that may be a dead end, every third
    attempt goes on from the oldest failure instead.
    """
    failed: dict[State, FailedAttempt[State]] = {}
    unfinished = [FailedAttempt((math.inf,), iter(starts))]
    while unfinished and (not failed or has_time()):
        furthest = max(unfinished, key=lambda one: one.progress)
        source = furthest if len(failed) % 3 else unfinished[0]
        state = next((one for one in source.changes if one not in failed), None)
        if state is None:
            unfinished.remove(source)
        elif failure := attempt(state):
            failed[state] = failure
            unfinished.append(failure)
        else:
            return state
    return max(failed, key=lambda state: failed[state].progress)


def with_value(guess: tuple[tuple[str, T], ...], key: str, value: T) -> tuple[tuple[str, T], ...]:
    """The same guess but for one key, which keeps its place."""
    return tuple((dict(guess) | {key: value}).items())
