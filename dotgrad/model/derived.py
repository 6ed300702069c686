"""Caches what is computed from a whole graph, since several steps of one command need it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from dotgrad.model.graph import Graph

Result = TypeVar("Result")

# By a graph's id: a copy of it, and what each function found. The copy lets the graph itself be
# freed, and shows whether it has been edited since.
_known: dict[int, tuple[Graph, dict[object, Any]]] = {}


def once_per_graph(find: Callable[[Graph], Result]) -> Callable[[Graph], Result]:
    """The result is kept for as long as the graph lives and stays the same."""

    @wraps(find)
    def found(graph: Graph) -> Result:
        copy, results = _known.get(id(graph), (None, {}))
        if copy is None:
            weakref.finalize(graph, _forget, id(graph))
        if copy is None or copy != graph:
            _forget(id(graph))
            copy, results = replace(graph, nodes=list(graph.nodes), inputs=list(graph.inputs)), {}
            # `find` may pass the copy on to another such function.
            _known[id(graph)] = _known[id(copy)] = copy, results
        if find not in results:
            results[find] = find(copy)
        return cast("Result", results[find])

    return found


def _forget(key: int) -> None:
    if entry := _known.pop(key, None):
        _known.pop(id(entry[0]), None)
