"""Makes a drawn panel easier to read: fewer boxes, fewer long edges, and a U where there is one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise, permutations
from typing import NamedTuple

from dotgrad.model.paths import reached
from dotgrad.view.parts import Arrow, Box, Frame, Panel

# A value that this many boxes take off the main path is named instead of drawn.
_MANY_TAKERS = 3
_LEAST_SKIPS = 3
_LINE = 40
# A page is as high as this many lines of details, and a box's title and gap as three.
_PAGE_LINES, _LINES_AROUND = 100, 3


class Value(NamedTuple):
    """What an arrow carries: a `key` that is equal for the same tensors, and a name for them."""

    key: Hashable
    name: str


def in_lines(words: Iterable[str | None], verb: str = "") -> list[str]:
    """
    >>> in_lines(["temb", None, "encoder_hidden_states", "attention_mask"], "takes ")
    ['takes temb, encoder_hidden_states', 'attention_mask']
    """
    lines: list[str] = []
    for word in dict.fromkeys(filter(None, words)):
        if lines and len(lines[-1]) + len(word) < _LINE:
            lines[-1] += f", {word}"
        else:
            lines.append(word if lines else verb + word)
    return lines


def leave_out(panel: Panel, boxes: Collection[Box]) -> None:
    """Remove some boxes, and join the edges through them."""
    if not boxes:
        return
    gone: dict[Box, list[Box]] = {box: [] for box in boxes}
    for arrow in panel.arrows:
        gone.get(arrow.target, []).append(arrow.source)
    arrows: dict[tuple[Box, Box], Arrow] = {}
    for arrow in [arrow for arrow in panel.arrows if arrow.target not in gone]:
        for source in reached([arrow.source], lambda box: gone.get(box, ())):
            if source not in gone:
                joined = arrow if source is arrow.source else replace(arrow, source=source)
                arrows.setdefault((source, arrow.target), joined)
    panel.arrows = list(arrows.values())
    for frame in [panel, *panel.frames()][::-1]:
        kept = (part for part in frame.contents if part not in gone)
        frame.contents = [part for part in kept if not isinstance(part, Frame) or part.contents]


def cut_off_constants(panel: Panel, boxes: Collection[Box]) -> list[Box]:
    """Remove the edges of masks and tables into some boxes. Returns those that fed nothing else."""
    cut = [arrow for arrow in panel.arrows if arrow.source.is_constant and arrow.target in boxes]
    panel.arrows = [arrow for arrow in panel.arrows if arrow not in cut]
    feeding = {arrow.source for arrow in panel.arrows}
    return [arrow.source for arrow in cut if arrow.source not in feeding]


def name_shared_values(panel: Panel, values: Mapping[Arrow, Value]) -> None:
    """A time embedding or a mask keeps its first edge. The other boxes say that they take it.

    `values` has the arrows that are off the main path.
    """
    order = {box: at for at, box in enumerate(panel.boxes())}
    fed = {arrow.target for arrow in panel.arrows if arrow.trunk}
    inputs = Counter(arrow.target for arrow in panel.arrows if not arrow.source.is_constant)
    by_value: dict[tuple[Box, Hashable], list[Arrow]] = {}
    for arrow in panel.arrows:
        is_aside = arrow.target in fed or inputs[arrow.target] > 1 or arrow.source.is_constant
        if arrow in values and is_aside and arrow.target.role in ("op", "block"):
            by_value.setdefault((arrow.source, values[arrow].key), []).append(arrow)
    taken: dict[Box, list[str]] = {}
    given: dict[str, tuple[Box, Hashable]] = {}
    # Beside several other ports, those of masks and tables only make the panel wide.
    ports = {source for source, _ in by_value if source.role == "port"}
    unneeded = set()
    for (source, key), arrows in by_value.items():
        is_all = len(arrows) == sum(each.source is source for each in panel.arrows)
        if source in ports and source.title == "in":
            continue
        if source in ports and source.is_constant and len(ports) >= _MANY_TAKERS and is_all:
            unneeded.add(source)
        elif len(arrows) < _MANY_TAKERS:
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
            source.details += in_lines(names, "gives ")
        for arrow, name in zip(arrows, names, strict=True):
            taken.setdefault(arrow.target, []).append(name)
        panel.arrows = [each for each in panel.arrows if each not in arrows[is_all:]]
    leave_out(panel, unneeded)
    for box, names in taken.items():
        box.details += in_lines(names, "takes ")


def bend_into_u(panel: Panel) -> None:
    """Where skip connections nest, the way down and the way up stand side by side.

    down.0 ------> up.1
      down.1 --> up.0
          middle
    """
    place = {box: at for at, box in enumerate(panel.path)}
    ends = ((place.get(it.source, len(place)), place.get(it.target, 0)) for it in panel.arrows)
    # Of several skips into one box, the shortest is drawn level.
    sources = {stop: start for start, stop in sorted(ends) if start + 1 < stop}
    nested: list[tuple[int, int]] = []
    for stop, start in sorted(sources.items(), key=lambda skip: (skip[1], -skip[0])):
        if not nested or (nested[-1][0] < start and stop < nested[-1][1]):
            nested.append((start, stop))
        elif start >= nested[-1][1] and len(nested) < _LEAST_SKIPS:
            nested = [(start, stop)]
    if len(nested) < _LEAST_SKIPS or any(panel.frames()):
        return
    turn, has_two = divmod(sum(nested[-1]), 2)
    rungs = [*nested, (turn, turn + has_two)]  # The bottom is one box, or two side by side.
    first, last = nested[0]
    ranks = {at: at - first for at in range(first + 1)}
    ranks |= {at: last - at for at in range(last, len(place))}
    for (down, up), (next_down, next_up) in pairwise(rungs):
        below = ranks[down] + max(next_down - down, up - next_up)
        ranks |= {at: ranks[down] + at - down for at in range(down, next_down)}
        ranks |= {at: ranks[up] + up - at for at in range(up, next_up, -1)}
        ranks[next_down] = ranks[next_up] = below
    panel.contents.sort(key=place.__contains__)  # Graphviz starts with these on the left.
    panel.second_path = panel.path[turn + 1 :]
    panel.path = panel.path[: turn + 1]
    rank = {box: ranks[at] for box, at in place.items()}
    for arrow in panel.arrows:
        if arrow.source in rank and arrow.target in rank:
            arrow.span = rank[arrow.target] - rank[arrow.source]
        elif arrow.source in panel.second_path:
            arrow.span = -1


def wrap_into_columns(panel: Panel) -> None:
    """A path that is longer than a page goes on in a second column, from a place with no skip."""
    heights = list(accumulate(len(box.details) + _LINES_AROUND for box in panel.path))
    if not heights or heights[-1] <= _PAGE_LINES or panel.second_path or any(panel.frames()):
        return
    # A box beside the path belongs to the part of it that the box is connected with.
    column = {box: at for at, box in enumerate(panel.path)}
    for arrow in [*panel.arrows, *reversed(panel.arrows)]:
        for one, other in permutations((arrow.source, arrow.target)):
            if one in column:
                column.setdefault(other, column[one])
    spans = (sorted(column.get(box, 0) for box in (it.source, it.target)) for it in panel.arrows)
    crossing = Counter(at for start, stop in spans for at in range(start, stop))
    # A norm or an activation stays with the layer before it.
    attached = {at for at, box in enumerate(panel.path) if box.category in ("norm", "activation")}
    if cuts := [at for at in crossing if crossing[at] == 1 and at + 1 not in attached]:
        cut = min(cuts, key=lambda at: (abs(2 * heights[at] - heights[-1]), at))
        panel.path, panel.second_path = panel.path[: cut + 1], panel.path[cut + 1 :]
        for arrow in panel.arrows:
            if arrow.trunk and arrow.source is panel.path[-1]:
                arrow.span, arrow.trunk = -cut, False


def renamed(text: str, names: Mapping[str, str]) -> str:
    """
    >>> renamed("LlamaMLP ×2 · mlp, 4 heads", {"LlamaMLP": "FFN", "heads": "x", "ml": "y"})
    'FFN ×2 · mlp, 4 heads'
    """
    if not names:
        return text
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?<!\d )(?:{words})(?!\w)", lambda found: names[found[0]], text)


def rename(panel: Panel, names: Mapping[str, str]) -> None:
    for frame in (panel, *panel.frames()):
        frame.title, frame.subtitle = renamed(frame.title, names), renamed(frame.subtitle, names)
    for box in panel.boxes():
        box.title, *box.details = (renamed(text, names) for text in (box.title, *box.details))
