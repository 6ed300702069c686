"""Gives the result of comparing two graphs of calls the node numbers of the files."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from dotgrad.model.calls import CallGraph
from dotgrad.model.diff import Diff, Pair
from dotgrad.model.graph import Graph
from dotgrad.structure.alignment import UNPAIRED


def in_files(result: Diff, before: Graph, old: CallGraph, after: Graph, new: CallGraph) -> Diff:
    def pairs(found: Iterable[Pair]) -> list[Pair]:
        return sorted({(old.places[a], new.places[b]) for a, b in found})

    partners = [UNPAIRED] * len(before.nodes)
    for a, b in enumerate(result.partners):
        if b == UNPAIRED:
            continue
        ours, theirs = old.held[a], new.held[b]
        if [before.nodes[x].op for x in ours] != [after.nodes[x].op for x in theirs]:
            ours, theirs = [old.places[a]], [new.places[b]]
        for node, twin in zip(ours, theirs, strict=True):
            partners[node] = twin
    # Several calls may have made one node of autograd's, which stays as long as one of them does.
    matched = set(partners)
    values = result.values
    return replace(
        result,
        before=before,
        after=after,
        partners=partners,
        added=sorted(b for b in _held(new, result.added) if b not in matched),
        removed=sorted(a for a in _held(old, result.removed) if partners[a] == UNPAIRED),
        changed=pairs(result.changed),
        rewired=pairs(result.rewired),
        changes=[
            change._replace(before=_held(old, change.before), after=_held(new, change.after))
            for change in result.changes
        ],
        values=values
        and values._replace(distances={new.places[b]: x for b, x in values.distances.items()}),
    )


def _held(calls: CallGraph, nodes: Iterable[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(part for node in nodes for part in calls.held[node]))
