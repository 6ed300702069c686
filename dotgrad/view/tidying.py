"""Makes a drawn panel easier to read: fewer boxes, fewer long edges, and a U where there is one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from itertools import pairwise
from textwrap import wrap
from typing import NamedTuple

from dotgrad.view.parts import Arrow, Box, Frame, Panel

# A value that this many boxes take on the side is named instead of drawn.
_MANY_TAKERS = 3
_LEAST_SKIPS = 3
_LINE = 36


class Value(NamedTuple):
    """What an arrow carries: a `key` that is equal for the same tensors, and a name for them."""

    key: Hashable
    name: str


def leave_out(panel: Panel, boxes: Collection[Box]) -> None:
    """Remove some boxes, and join the edges through them."""
    for box in boxes:
        into = [arrow for arrow in panel.arrows if arrow.target is box]
        arrows: dict[tuple[Box, Box], Arrow] = {}
        for arrow in panel.arrows:
            joined = (replace(arrow, source=each.source) for each in into)
            for each in joined if arrow.source is box else [arrow] * (arrow.target is not box):
                arrows.setdefault((each.source, each.target), each)
        panel.arrows = list(arrows.values())
    gone = set(boxes)
    for frame in [panel, *panel.frames()][::-1] if boxes else ():
        kept = (part for part in frame.contents if part not in gone)
        frame.contents = [part for part in kept if not isinstance(part, Frame) or part.contents]


def name_shared_values(panel: Panel, values: Mapping[Arrow, Value]) -> None:
    """A time embedding or a mask keeps its first edge. The other boxes say that they take it."""
    order = {box: at for at, box in enumerate(panel.boxes())}
    fed = {arrow.target for arrow in panel.arrows if arrow.trunk}
    inputs = Counter(arrow.target for arrow in panel.arrows if not arrow.source.is_constant)
    by_value: dict[tuple[Box, Hashable], list[Arrow]] = {}
    for arrow in panel.arrows:
        is_aside = arrow.target in fed or inputs[arrow.target] > 1 or arrow.source.is_constant
        if (
            arrow in values
            and is_aside
            and not arrow.trunk
            and arrow.target.role in ("op", "block")
        ):
            by_value.setdefault((arrow.source, values[arrow].key), []).append(arrow)
    taken: dict[Box, list[str]] = {}
    given: dict[str, tuple[Box, Hashable]] = {}
    for (source, key), arrows in by_value.items():
        if len(arrows) < _MANY_TAKERS:
            continue
        arrows.sort(key=lambda arrow: order[arrow.target])
        names = [values[arrow].name for arrow in arrows]
        if source.role not in ("op", "block"):
            names = [source.title] * len(names)
        elif key is not None:
            name = Counter(names).most_common()[0][0]
            while given.setdefault(name, (source, key)) != (source, key):
                name += "'"
            names = [name] * len(names)
        if source.role in ("op", "block"):
            source.details += wrap(f"gives {', '.join(dict.fromkeys(names))}", _LINE)
        for arrow, name in zip(arrows, names, strict=True):
            taken.setdefault(arrow.target, []).append(name)
        is_anchored = any(each.source is source and each not in arrows for each in panel.arrows)
        panel.arrows = [each for each in panel.arrows if each not in arrows[not is_anchored :]]
    for box, names in taken.items():
        box.details += wrap(f"takes {', '.join(names)}", _LINE)


def bend_into_u(panel: Panel) -> None:
    """Where skip connections nest, the way down and the way up stand side by side.

    down.0 ------> up.1
      down.1 --> up.0
          middle
    """
    place = {box: at for at, box in enumerate(panel.path)}
    skips = sorted(
        (place[arrow.source], -place[arrow.target])
        for arrow in panel.arrows
        if place.get(arrow.source, len(place)) + 1 < place.get(arrow.target, 0)
    )
    nested: list[tuple[int, int]] = []
    for start, negated in skips:
        if not nested or (nested[-1][0] < start and -negated < nested[-1][1]):
            nested.append((start, -negated))
        elif start >= nested[-1][1] and len(nested) < _LEAST_SKIPS:
            nested = [(start, -negated)]
    if len(nested) < _LEAST_SKIPS or any(panel.frames()):
        return
    turn = sum(nested[-1]) // 2
    rungs = [*nested, (turn, turn + 1)]
    first, last = nested[0]
    ranks = {at: at - first for at in range(first + 1)}
    ranks |= {at: last - at for at in range(last, len(place))}
    for (down, up), (next_down, next_up) in pairwise(rungs):
        below = ranks[down] + max(next_down - down, up - next_up)
        ranks |= {at: ranks[down] + at - down for at in range(down, next_down)}
        ranks |= {at: ranks[up] + up - at for at in range(up, next_up, -1)}
        ranks[next_down] = ranks[next_up] = below
    panel.second_path = panel.path[turn + 1 :]
    panel.path = panel.path[: turn + 1]
    rank = {box: ranks[at] for box, at in place.items()}
    for arrow in panel.arrows:
        if arrow.source in rank and arrow.target in rank:
            arrow.span = rank[arrow.target] - rank[arrow.source]
        elif arrow.source in panel.second_path:
            arrow.span = -1


def renamed(text: str, names: Mapping[str, str]) -> str:
    """
    >>> renamed("LlamaMLP ×2 · mlp, 4 heads", {"LlamaMLP": "FFN", "heads": "x", "ml": "y"})
    'FFN ×2 · mlp, 4 heads'
    """
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = rf"(?<!\w)(?<!\d )(?:{words})(?!\w)"
    return re.sub(pattern, lambda found: names[found[0]], text) if names else text


def rename(panel: Panel, names: Mapping[str, str]) -> None:
    for frame in (panel, *panel.frames()):
        frame.title, frame.subtitle = renamed(frame.title, names), renamed(frame.subtitle, names)
    for box in panel.boxes():
        box.title, *box.details = (renamed(text, names) for text in (box.title, *box.details))
