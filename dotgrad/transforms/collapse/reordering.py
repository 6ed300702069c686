"""Mends the order of ops where the wiring alone would interleave blocks, or pull them apart."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from dotgrad.model.graph import Graph
from dotgrad.model.names import lineage

_LEAST_STEPS = 3
_LISTS = ("ModuleList", "ModuleDict")


def by_step(
    line: list[int], inputs: Sequence[Sequence[int]], weights: Mapping[int, int]
) -> list[int]:
    """`line` with stacked recurrent cells in the order of time, not one cell after the other.

    `weights` has a shared parameter for each op that uses any. Its nth use is in step n.
    """
    uses: Counter[int] = Counter()
    steps: dict[int, int] = {}
    for op in filter(weights.__contains__, line):
        steps[op] = uses[weights[op]]
        uses[weights[op]] += 1
    if max(uses.values(), default=0) < _LEAST_STEPS or sorted(steps.values()) == list(
        steps.values()
    ):
        return line
    for op in line:
        if known := [steps[each] for each in (op, *inputs[op]) if each in steps]:
            steps[op] = max(known)
    # What no cell feeds, such as one step's slice of the input, goes with its first user.
    early = {op: len(line) for op in line if op not in steps}
    for op in reversed(line):
        step = steps.setdefault(op, early.get(op, 0))
        for source in inputs[op]:
            if source in early:
                early[source] = min(early[source], step)
    return sorted(line, key=steps.__getitem__)


def by_module(
    line: list[int], inputs: Sequence[Sequence[int]], modules: Mapping[int, str], graph: Graph
) -> list[int]:
    """`line` with the least change that keeps an export's modules together.

    The wiring interleaves two streams that each block updates side by side.
    """
    # A list is never called, and the calls of a module that runs again and again are far apart.
    once = {module for op, module in modules.items() if graph.nodes[op].call is None}
    called = {each for module in once for each in lineage(module)}
    called -= {module for module, kind in graph.classes.items() if kind in _LISTS}
    paths = {
        module: [each for each in lineage(module) if each in called]
        for module in set(modules.values())
    }
    ordered: list[int] = []
    pending = [(line, 0)]
    while pending:
        members, depth = pending.pop()
        if len(members) == 1:
            ordered += members
            continue
        owners = [paths[modules[op]][depth : depth + 1] if op in modules else [] for op in members]
        keys: list[int | str] = [
            own[0] if own else op for op, own in zip(members, owners, strict=True)
        ]
        pending += [(part, depth + 1) for part in reversed(_parts(members, keys, inputs))]
    return ordered


def _parts(
    members: list[int], keys: list[int | str], inputs: Sequence[Sequence[int]]
) -> list[list[int]]:
    """The ops of each key together. Where modules take turns, the stretches stay as they are."""
    key_of = dict(zip(members, keys, strict=True))
    stretches = [list(stretch) for _, stretch in groupby(members, key_of.__getitem__)]
    last = {key_of[stretch[0]]: at for at, stretch in enumerate(stretches)}
    if len(last) == len(stretches):
        return stretches
    parts: dict[int, list[int]] = {}
    users: dict[int, set[int]] = {part: set() for part in last.values()}
    waiting = dict.fromkeys(users, 0)
    for op in members:
        part = last[key_of[op]]
        parts.setdefault(part, []).append(op)
        for source in inputs[op]:
            before = last[key_of[source]] if source in key_of else part
            if before != part and part not in users[before]:
                users[before].add(part)
                waiting[part] += 1
    ready = sorted(part for part, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(part := heapq.heappop(ready))
        for user in users[part]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    return [parts[part] for part in order] if len(order) == len(parts) else stretches
