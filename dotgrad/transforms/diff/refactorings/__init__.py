"""Changes of many ops that are one thing to a person: adapters, fusion, routing, a new class.

Each is found before the graphs are matched, and its ops are taken out of both. What else changed is
then found as if nothing had happened there.
"""

from __future__ import annotations

from typing import NamedTuple

from dotgrad.model.diff import Difference


class Refactoring(NamedTuple):
    """A sentence, and the nodes that only the first or only the second graph has for its sake."""

    change: Difference
    removed: list[int]
    added: list[int]
