"""What names say about where blocks begin and end on a sequence."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from dotgrad.model.names import lineage
from dotgrad.structure.nesting import Interval
from dotgrad.transforms.collapse.sequence import OpSequence


class ModuleSpans:
    """
    Attributes:
        private: The module of each op that has a named parameter to itself.
        shared: The same for ops whose parameters are used elsewhere too.
        extents: For each module, the stretch from its first op with parameters to its last. In a
            graph without such ops, as a printed model is, every op with a module counts.
    """

    def __init__(self, sequence: OpSequence) -> None:
        self._sequence = sequence
        graph = sequence.graph
        owners = {
            index: owner
            for index, node in enumerate(graph.nodes)
            if node.kind == "leaf" and node.is_parameter and (owner := node.owner) is not None
        }
        self.private: dict[int, str] = {}
        self.shared: dict[int, str] = {}
        for op in sequence.ops if owners else ():
            for source in graph.inputs[op]:
                if source not in owners:
                    continue
                if source in sequence.forks:
                    self.shared[op] = owners[source]
                elif not _serves_many(sequence, sequence.position[op]):
                    self.private[op] = owners[source]
        named = self.private or {
            op: module for op in sequence.ops if (module := graph.nodes[op].module) is not None
        }
        self._places = [sequence.position[op] for op in named]
        spans = _unbroken_modules(list(named.values()))
        self.extents = [(self._places[first], self._places[last] + 1) for first, last in spans]
        steps = [0] * (len(self._places) + 1)
        for first, last in spans:
            steps[first + 1] += 1
            steps[last + 1] -= 1
        # For the gap before each op with parameters, and after the last.
        self._depths = list(accumulate(steps))

    def recorded_depth(self, cut: int) -> int:
        """How many of the module calls that an exporter recorded a cut would split."""
        before, after = (
            self._sequence.graph.nodes[op] for op in self._sequence.ops[cut - 1 : cut + 1]
        )
        if not before.module or not after.module:
            return 0
        if before.module == after.module and before.call != after.call:
            return 0
        return len(set(lineage(before.module)).intersection(lineage(after.module)))

    def is_whole(self, start: int, stop: int) -> bool:
        """Whether a stretch may be a block: it cuts no unit and straddles no module."""
        return self._sequence.uncut.admits(start, stop) and not self._straddles(start, stop)

    def _straddles(self, start: int, stop: int) -> bool:
        """Whether a stretch holds part of a module together with something outside it."""
        first, last = bisect_left(self._places, start), bisect_left(self._places, stop)
        if last - first < 2:
            return False
        return max(self._depths[first], self._depths[last]) > min(self._depths[first + 1 : last])

    def calls(self, positions: list[int]) -> Iterator[tuple[str, Interval]]:
        """The unbroken stretches of `positions` that one recorded module fills."""
        nodes, ops = self._sequence.graph.nodes, self._sequence.ops
        opened: dict[str, int] = {}
        previous = -1
        for at in [*positions, -1]:
            paths = lineage(nodes[ops[at]].module or "") if at >= 0 else []
            for path in [path for path in opened if at != previous + 1 or path not in paths]:
                start = opened.pop(path)
                if not self._holds(path, start - 1) and not self._holds(path, previous + 1):
                    yield path, (start, previous + 1)
            for path in paths:
                opened.setdefault(path, at)
            previous = at

    def _holds(self, path: str, at: int) -> bool:
        sequence = self._sequence
        return 0 <= at < len(sequence) and path in lineage(
            sequence.graph.nodes[sequence.ops[at]].module or ""
        )


def _serves_many(sequence: OpSequence, at: int) -> bool:
    """Whether an op starts a value that is only reshaped and then used in many places.

    Such a value, like a position bias, may be named after the first block but is no part of it.
    """
    if sequence.sources(at):
        return False
    while sequence.follows(at + 1) and sequence.category(at + 1) == "shape":
        at += 1
    return sequence.ops[at] in sequence.forks


def _unbroken_modules(paths: list[str]) -> list[tuple[int, int]]:
    """For each module with several of `paths` inside it, the indexes of the first and last.

    Modules whose members alternate, as with one list of convolutions and one of norms, do not
    mark blocks, so only those that stand together count.
    """
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    members: Counter[str] = Counter()
    for at, path in enumerate(paths):
        for module in lineage(path):
            first.setdefault(module, at)
            last[module] = at
            members[module] += 1
    spans = ((module, start, last[module]) for module, start in first.items())
    return [(start, end) for module, start, end in spans if 1 < end - start + 1 == members[module]]
