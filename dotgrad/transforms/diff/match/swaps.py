"""Matches an op that changed places with its neighbour.

    Linear → BatchNorm → ReLU           Linear → ReLU → BatchNorm

An alignment keeps order, so it drops one ReLU and adds another. No edge suggests that they are
one op, since they have no neighbour on the same side.
"""

from __future__ import annotations

from dotgrad.transforms.diff.side import Side

_NEIGHBOURS = 8


def match_swapped_neighbours(
    first: Side, second: Side, forward: list[int], backward: list[int]
) -> None:
    """Pair unmatched ops of one kind that lie on opposite sides of a matched node."""
    for a in first.ops:
        if forward[a] >= 0 or len(first.inputs[a]) != 1:
            continue
        source, users = forward[first.inputs[a][0]], [forward[x] for x in first.consumers[a]]
        # The second graph must have closed the gap that the op left.
        if source < 0 or not users or users[0] < 0 or source not in second.inputs[users[0]]:
            continue
        for b in (*second.inputs[source][:_NEIGHBOURS], *second.consumers[users[0]][:_NEIGHBOURS]):
            is_alike = second.tokens[b] == first.tokens[a] and len(second.inputs[b]) == 1
            if backward[b] < 0 and is_alike:
                forward[a], backward[b] = b, a
                break
