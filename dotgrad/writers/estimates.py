"""Estimates, without running Graphviz, how large and how slow the layout of a panel would be."""

from __future__ import annotations

from collections import Counter

from dotgrad.base import limits
from dotgrad.base.groups import overlap_counts
from dotgrad.model.builder import walk_order
from dotgrad.model.graph import Graph
from dotgrad.model.paths import longest_paths
from dotgrad.view.parts import Box, Panel
from dotgrad.writers.geometry import BOX_GAP, FRAME_MARGIN, RANK_GAP, Size
from dotgrad.writers.labels import sizes_in

# A rank is crowded if more edges than this run through it.
_CROWDED = 8


def needs_plain_layout(panel: Panel, share: float = 1) -> bool:
    """Whether Graphviz would need more than a `share` of the work that a picture may take.

    Its time grows with the edges and the ranks that they run through, and more in crowded ranks.
    """
    work = sum(count * max(1, count / _CROWDED) for count in _passing_edges(panel, _ranks(panel)))
    return len(panel.arrows) + work > share * limits.LAYOUT_WORK.value


def expected_size(panel: Panel, rankdir: str) -> Size:
    """With its frame. Along the flow this is close; across it, it is a rough guess."""
    ranks, sizes, on_path = _ranks(panel), sizes_in([panel]), set(panel.path)
    along: Counter[int] = Counter()
    passing = _passing_edges(panel, ranks)
    beside, path_width = [0.0] * len(passing), 0.0
    for box, rank in ranks.items():
        width, height = sizes[box].turned(rankdir)
        along[rank] = max(along[rank], round(height) + RANK_GAP)
        if box in on_path:
            path_width = max(path_width, width)
        else:
            beside[rank] += width + BOX_GAP
    # The main path is straight, and a second branch is on its other side about half the time.
    widest = beside.index(max(beside))
    other = max((width for rank, width in enumerate(beside) if abs(rank - widest) > 1), default=0)
    across = path_width + max(beside[widest] + other / 2, BOX_GAP * max(passing))
    width, height = Size(across, along.total()).turned(rankdir)
    height += sum(sizes[frame].height + FRAME_MARGIN for frame in (panel, *panel.frames()))
    return Size(max(width, sizes[panel].width) + 2 * FRAME_MARGIN, height)


def _ranks(panel: Panel) -> dict[Box, int]:
    """Each box as late as its consumers allow, so that a weight stands just above its op."""
    index = {box: at for at, box in enumerate(panel.boxes())}
    sources: list[tuple[int, ...]] = [()] * len(index)
    for upper, lower in (arrow.downward for arrow in panel.arrows if arrow.span != 0):
        sources[index[lower]] += (index[upper],)
    order = walk_order(Graph(inputs=sources))
    ranks, latest = longest_paths(order, sources), dict[int, int]()
    for at in reversed(order):
        ranks[at] = max(ranks[at], latest.get(at, 0))
        latest |= {each: min(latest.get(each, ranks[at]), ranks[at] - 1) for each in sources[at]}
    return dict(zip(index, ranks, strict=True))


def _passing_edges(panel: Panel, ranks: dict[Box, int]) -> list[int]:
    """For each rank, how many edges run through it. Graphviz lays out a hidden node for each."""
    ends = (sorted([ranks[arrow.source], ranks[arrow.target]]) for arrow in panel.arrows)
    spans = ((first + 1, last) for first, last in ends if first < last)
    return overlap_counts(spans, max(ranks.values(), default=0) + 1)
