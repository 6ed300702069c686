"""A forecast of Graphviz's layout of a panel: how large it will be, and how slow."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import accumulate

from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.model.paths import longest_paths
from dotgrad.view.parts import Box, Frame, Panel
from dotgrad.writers.dot_emitter import is_turned
from dotgrad.writers.geometry import BOX_GAP, FRAME_MARGIN, RANK_GAP, Size, Sizes


def ranks_in(panel: Panel) -> dict[Box, int]:
    """Each box as late as its consumers allow, so that a weight stands just above its op."""
    index = {box: at for at, box in enumerate(panel.boxes())}
    sources: list[list[int]] = [[] for _ in index]
    consumers: list[list[int]] = [[] for _ in index]
    for arrow in panel.arrows:
        upper, lower = (index[arrow.source], index[arrow.target])[:: -1 if is_turned(arrow) else 1]
        if arrow.span != 0:
            sources[lower].append(upper)
            consumers[upper].append(lower)
    order = walk_order(Graph(inputs=[tuple(each) for each in sources]))
    ranks = longest_paths(order, sources)
    for at in reversed(order):
        ranks[at] = max(ranks[at], min((ranks[each] for each in consumers[at]), default=0) - 1)
    return dict(zip(index, ranks, strict=True))


def passing_edges(panel: Panel, ranks: dict[Box, int]) -> list[int]:
    """For each rank, how many edges run through it. Graphviz lays out a hidden node for each."""
    steps = [0] * (max(ranks.values(), default=0) + 2)
    for arrow in panel.arrows:
        first, last = sorted([ranks[arrow.source], ranks[arrow.target]])
        if first < last:
            steps[first + 1] += 1
            steps[last] -= 1
    return list(accumulate(steps))


def expected_size(panel: Panel, sizes: Sizes, rankdir: str) -> Size:
    """With its frame. Along the flow this is close; across it, it is a rough guess."""
    ranks = ranks_in(panel)
    room = {box: sizes[box].turned(rankdir) for box in ranks}
    along: Counter[int] = Counter()
    for box, rank in ranks.items():
        along[rank] = max(along[rank], round(room[box].height) + RANK_GAP)
    widths = {box: size.width for box, size in room.items()}
    across = _across(panel, ranks, widths, sizes)
    for rank, count in enumerate(passing_edges(panel, ranks)):
        across[rank] += BOX_GAP * count
    breadth = _breadth(panel, ranks, widths, across)
    width, height = Size(breadth, along.total()).turned(rankdir)
    # Frames that start in one rank are side by side or nested; either way this is near enough.
    height += sum(sizes[frame].height + FRAME_MARGIN for frame in panel.frames())
    title = sizes[panel]
    return Size(max(width, title.width) + 2 * FRAME_MARGIN, height + title.height + FRAME_MARGIN)


def _across(
    frame: Frame, ranks: dict[Box, int], widths: dict[Box, float], sizes: Sizes
) -> defaultdict[int, float]:
    """The width that a frame's contents take in each rank. An inner frame is a rectangle."""
    across: defaultdict[int, float] = defaultdict(float)
    for part in frame.contents:
        if isinstance(part, Box):
            across[ranks[part]] += widths[part] + BOX_GAP
        elif inner := _across(part, ranks, widths, sizes):
            width = max(*inner.values(), 2 * sizes[part].width) + 2 * FRAME_MARGIN
            for rank in range(min(inner), max(inner) + 1):
                across[rank] += width
    return across


def _breadth(
    panel: Panel, ranks: dict[Box, int], widths: dict[Box, float], across: dict[int, float]
) -> float:
    """The trunk is straight, and a second branch is on its other side about half the time."""
    trunk = {ranks[box]: widths[box] for box in panel.path}
    on_trunk = set(panel.path)
    used: defaultdict[int, float] = defaultdict(float)
    for box, rank in ranks.items():
        used[rank] += (widths[box] + BOX_GAP) * (box not in on_trunk)
    widest = max(used, key=used.__getitem__, default=0)
    other = max((width for rank, width in used.items() if abs(rank - widest) > 1), default=0)
    return max(*across.values(), max(trunk.values(), default=0) + used[widest] + other / 2)
