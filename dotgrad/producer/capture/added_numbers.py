"""Finds Python numbers that are taken out of the graph and added to it again.

    loss = loss + 0.01 * sum(p.norm().item() for p in model.parameters())

A float cannot be followed through Python code. It is recognised by being a round multiple of what
`.item()` gave on one line, which does not happen by chance.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress

from dotgrad.model import ops
from dotgrad.model.graph import Graph

_ROUND_DIGITS = 2
_PRECISION = 1e-7


def note_added_numbers(graph: Graph, taken: Mapping[str, list[float]]) -> None:
    """`taken` has the numbers that each line has taken from tensors of this step."""
    for index, node in enumerate(graph.nodes if taken else ()):
        if node.kind == "op" and ops.label(node.op or "") in ("Add", "Sub", "Rsub"):
            with suppress(KeyError, ValueError):
                added = float(dict(node.attrs)["other"])
                for line, numbers in taken.items():
                    if _is_round_multiple(added, (numbers[-1], math.fsum(numbers))):
                        graph.facts.adds_number, graph.facts.number_from = index, line
                        return


def _is_round_multiple(value: float, numbers: Iterable[float]) -> bool:
    return any(
        number and value and not _is_round(number, 4) and _is_round(value / number)
        for number in numbers
    )


def _is_round(value: float, digits: int = _ROUND_DIGITS) -> bool:
    return math.isclose(value, float(f"{value:.{digits}g}"), rel_tol=_PRECISION)
