"""The main path through a panel, which pictures keep straight."""

from __future__ import annotations

from dotgrad.view.parts import Arrow, Box, Panel


def longest_path(panel: Panel) -> list[Box]:
    """Mark the arrows of the longest path as `trunk`, and return its boxes."""
    order = {box: at for at, box in enumerate(panel.boxes())}
    length = dict.fromkeys(order, 0)
    last_step: dict[Box, Arrow] = {}
    for arrow in sorted(panel.arrows, key=lambda arrow: order[arrow.target]):
        forward = order[arrow.source] < order[arrow.target] and arrow.kind == "data"
        if forward and length[arrow.source] >= length[arrow.target]:
            length[arrow.target] = length[arrow.source] + 1
            last_step[arrow.target] = arrow
    path = [max(length, key=length.__getitem__)] if length else []
    while path and path[-1] in last_step:
        last_step[path[-1]].trunk = True
        path.append(last_step[path[-1]].source)
    return path[::-1]
