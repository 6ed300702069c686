"""Keeps what is worked out from a whole graph, since several steps of one command ask for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import TypeVar

from dotgrad.model.graph import Graph

Result = TypeVar("Result")


def once_per_graph(find: Callable[[Graph], Result]) -> Callable[[Graph], Result]:
    """The result is kept for as long as the graph lives and stays the same."""
    known: dict[int, tuple[Graph, Result]] = {}

    @wraps(find)
    def found(graph: Graph) -> Result:
        if id(graph) not in known:
            weakref.finalize(graph, known.pop, id(graph), None)
        elif known[id(graph)][0] == graph:
            return known[id(graph)][1]
        # A copy lets the graph itself be freed, and shows whether it has been edited.
        copy = replace(graph, nodes=list(graph.nodes), inputs=list(graph.inputs))
        known[id(graph)] = copy, find(copy)
        return known[id(graph)][1]

    return found
