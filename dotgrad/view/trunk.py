"""The main path through a panel, which pictures keep straight."""

from __future__ import annotations

from collections.abc import Mapping

from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.view.parts import Arrow, Box, Panel


def longest_path(panel: Panel, sizes: Mapping[Box, int] = {}) -> list[Box]:
    """Mark the arrows of the longest path as `trunk`, and return its boxes.

    Where the `sizes` of boxes' results are known, it is the path that carries the most data, and
    not, say, a time embedding's. A constant is only on it if it is computed from that path.
    """
    order = {box: at for at, box in enumerate(panel.boxes())}
    incoming: list[dict[int, Arrow]] = [{} for _ in order]
    for arrow in panel.arrows:
        # A router's indices may be listed before the router. No other edge back is followed.
        is_onward = order[arrow.source] < order[arrow.target] or arrow.target.is_constant
        if is_onward and arrow.kind == "data":
            incoming[order[arrow.target]].setdefault(order[arrow.source], arrow)
    forward = walk_order(Graph(inputs=list(map(tuple, incoming))))
    side = {order[box] for box in order if box.is_constant}
    boxes, length = list(order), dict[int, int]()
    for at in forward:
        steps = {step: arrow for step, arrow in incoming[at].items() if step in length}
        if main := {step: arrow for step, arrow in steps.items() if step not in side}:
            side.discard(at)
        incoming[at] = main
        longest = max(map(length.__getitem__, main), default=0)
        length[at] = longest + 1 + (0 if at in side else sizes.get(boxes[at], 0))
    path = [max(order, key=lambda box: length[order[box]])] if order else []
    while path and (steps := incoming[order[path[-1]]]):
        most = max(map(length.__getitem__, steps))
        equal = [step for step in sorted(steps) if length[step] == most]
        arrow = steps[equal[len(equal) // 2]]  # Of equal branches, the middle one.
        arrow.trunk = True
        path.append(arrow.source)
    return path[::-1]
