"""Post-dominators: for each value, the first op that every path from it must pass.

In `y = relu(f(x) + x)` that op is the addition for `x`, which is how a skip connection shows.
"""

from __future__ import annotations

from collections.abc import Sequence


def post_dominators(inputs: Sequence[Sequence[int]]) -> tuple[list[int], bytearray]:
    """Each node's immediate post-dominator, and whether several nodes consume it.

    Every input must have a lower number than its consumer. `len(inputs)` stands for a sink
    behind all sinks. Skew-binary jump pointers (Myers, 1983) keep this O(E log V) even when
    one value feeds every layer.
    """
    sink = len(inputs)
    parent = [sink] * (sink + 1)
    jump = [sink] * (sink + 1)
    depth = [0] * (sink + 1)
    last_consumer = [-1] * sink
    forks = bytearray(sink)
    for node in range(sink - 1, -1, -1):
        above = parent[node]
        far = jump[above]
        depth[node] = depth[above] + 1
        even = depth[above] - depth[far] == depth[far] - depth[jump[far]]
        jump[node] = jump[far] if even else above
        for source in inputs[node]:
            if last_consumer[source] < 0:
                parent[source] = node
            elif last_consumer[source] != node:
                forks[source] = 1
                # Ancestors have higher numbers, so the lower of the two is the one to climb.
                low, high = node, parent[source]
                while low != high:
                    if low > high:
                        low, high = high, low
                    low = jump[low] if jump[low] <= high else parent[low]
                parent[source] = low
            last_consumer[source] = node
    return parent[:sink], forks
