"""The main path through a panel, which pictures keep straight."""

from __future__ import annotations

from dotgrad.model.paths import longest_paths
from dotgrad.view.parts import Arrow, Box, Panel


def longest_path(panel: Panel) -> list[Box]:
    """Mark the arrows of the longest path as `trunk`, and return its boxes."""
    order = {box: at for at, box in enumerate(panel.boxes())}
    incoming: list[dict[int, Arrow]] = [{} for _ in order]
    for arrow in panel.arrows:
        is_main = arrow.kind == "data" and not arrow.source.is_constant
        if is_main and order[arrow.source] < order[arrow.target]:
            incoming[order[arrow.target]].setdefault(order[arrow.source], arrow)
    length = longest_paths(order.values(), incoming)
    path = [max(order, key=lambda box: length[order[box]])] if order else []
    while path and (steps := incoming[order[path[-1]]]):
        longest = [step for step in sorted(steps) if length[step] == length[order[path[-1]]] - 1]
        arrow = steps[longest[len(longest) // 2]]  # Of equal branches, the middle one.
        arrow.trunk = True
        path.append(arrow.source)
    return path[::-1]
