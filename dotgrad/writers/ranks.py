"""A forecast of Graphviz's layout of a panel: how large it will be, and how slow."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.model.paths import longest_paths
from dotgrad.view.parts import Box, Panel
from dotgrad.writers.geometry import BOX_GAP, FRAME_MARGIN, RANK_GAP, Size, Sizes


def ranks_in(panel: Panel) -> dict[Box, int]:
    """Each box as late as its consumers allow, so that a weight stands just above its op."""
    index = {box: at for at, box in enumerate(panel.boxes())}
    sources: list[list[int]] = [[] for _ in index]
    consumers: list[list[int]] = [[] for _ in index]
    for arrow in panel.arrows:
        sources[index[arrow.target]].append(index[arrow.source])
        consumers[index[arrow.source]].append(index[arrow.target])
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
    across = [BOX_GAP * float(count) for count in passing_edges(panel, ranks)]
    along: Counter[int] = Counter()
    for box, rank in ranks.items():
        size = sizes[box].turned(rankdir)
        across[rank] += size.width + BOX_GAP
        along[rank] = max(along[rank], round(size.height) + RANK_GAP)
    width, height = Size(_breadth(panel, ranks, across, sizes, rankdir), along.total()).turned(
        rankdir
    )
    # Frames that start in one rank are side by side or nested; either way this is near enough.
    for frame in panel.frames():
        height += sizes[frame].height + FRAME_MARGIN
        width = max(width, 2 * sizes[frame].width)
    title = sizes[panel]
    return Size(max(width, title.width) + 3 * FRAME_MARGIN, height + title.height + FRAME_MARGIN)


def _breadth(
    panel: Panel, ranks: dict[Box, int], across: list[float], sizes: Sizes, rankdir: str
) -> float:
    """The trunk is straight, and the two widest branches may end up on either side of it."""
    trunk = {ranks[box]: sizes[box].turned(rankdir).width for box in panel.path}
    beside = [width - trunk.get(rank, 0) for rank, width in enumerate(across)]
    widest = beside.index(max(beside))
    other = max((each for rank, each in enumerate(beside) if abs(rank - widest) > 1), default=0)
    return max(trunk.values(), default=0) + beside[widest] + other
