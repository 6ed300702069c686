"""Turns the runs found in a sequence into nested blocks of the graph's own ops."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from itertools import count

from dotgrad.base.wording import listed
from dotgrad.layers import Layers, SideOps
from dotgrad.model import ops
from dotgrad.model.hierarchy import Block, BlockKind, Instance, Item, Level, name_of
from dotgrad.transforms.collapse.folding import Folding
from dotgrad.transforms.collapse.naming import Namer, difference
from dotgrad.transforms.collapse.runs import LEAST_INNER_SAVING, find_runs
from dotgrad.transforms.collapse.sequence import OpSequence, Pattern
from dotgrad.transforms.collapse.sharing import add_lone_blocks
from dotgrad.transforms.collapse.spans import ModuleSpans
from dotgrad.transforms.collapse.verification import Run, boxes_saved


def sequence_hierarchy(layers: Layers, level: Level, marks: Mapping[int, Hashable]) -> list[Item]:
    """The blocks of a graph that records no modules, found from its wiring."""
    sequence = OpSequence(layers, level, marks)
    modules = ModuleSpans(sequence)
    folding = Folding(sequence, modules, *find_runs(sequence, modules))
    add_lone_blocks(folding)
    return [*sorted(layers.wiring.literals), *_Assembler(folding).top_level()]


class _Assembler:
    """Copies what was found in each pattern's model instance into all its other instances."""

    def __init__(self, folding: Folding) -> None:
        self.folding = folding
        self.sequence = folding.sequence
        self.namer = Namer(self.sequence)
        self.runs = sorted(folding.runs, key=lambda run: (run.start, -run.stop, run.repeats))
        self.starts = [run.start for run in self.runs]
        self.uses = Counter(run.pattern for run in self.runs)
        self.scopes = set(self.sequence.scopes)
        self.templates: dict[Pattern, int] = {}
        self.inner: dict[Pattern | None, list[Run]] = {}

    def top_level(self) -> list[Item]:
        layers, by_layer = self.sequence.layers, self.sequence.level == "layer"
        wiring = layers.wiring
        if not (wiring.constants or wiring.is_compared_by_type):
            return self.items(None, 0, None, [])
        position = dict(zip(self.sequence.ops, count()))
        side_ops = layers.side_ops(position, by_layer)
        # Where layers are compared by type, the moves between them are not on the sequence.
        for move, host in layers.hosts.items() if by_layer and wiring.is_compared_by_type else ():
            if move not in wiring.constants:
                ends = [host, wiring.last_user.get(move, host)]
                ends += [] if move in layers.weights.carried else [layers.origins[move]]
                places = [layers.place(each, position) for each in ends]
                if wiring.names[ends[-1]] is None:  # A move of an input is in no instance.
                    places.append(len(position))
                side_ops.append(SideOps(min(places), move, max(places), [move]))
        return self.items(None, 0, None, sorted(side_ops))

    def items(
        self,
        pattern: Pattern | None,
        start: int,
        outer_name: str | None,
        side_ops: Sequence[SideOps],
    ) -> list[Item]:
        """The contents of the instance of `pattern` at `start`; None is the whole sequence.

        Each of `side_ops` goes into the innermost instance that has all its users.
        """
        stop = start + (len(self.sequence) if pattern is None else len(pattern.tokens))
        waiting = deque(side_ops)
        items: list[Item] = []
        at = start
        for relative in self.runs_in(pattern):
            run = relative._replace(start=start + relative.start)
            items += self.ops_between(at, run.start, waiting)
            inside: dict[int, list[SideOps]] = {}
            while waiting and waiting[0].first < run.stop:
                each = waiting.popleft()
                index = (each.first - run.start) // run.period
                if index == (each.last - run.start) // run.period:
                    inside.setdefault(index, []).append(each)
                else:
                    items += each.ops
            items.append(self.block(run, outer_name, inside))
            at = run.stop
        items += self.ops_between(at, stop, waiting)
        return items + [op for each in waiting for op in each.ops]

    def ops_between(self, start: int, stop: int, waiting: deque[SideOps]) -> list[int]:
        found: list[int] = []
        while waiting and waiting[0].first < stop:
            each = waiting.popleft()
            found += self.sequence.members(start, each.first) + each.ops
            start = each.first
        return found + self.sequence.members(start, stop)

    def runs_in(self, pattern: Pattern | None) -> list[Run]:
        """The outermost runs inside a pattern, with starts relative to it."""
        if pattern not in self.inner:
            start = 0 if pattern is None else self.folding.models[pattern]
            stop = len(self.sequence) if pattern is None else start + len(pattern.tokens)
            self.inner[pattern] = found = []
            index = bisect_left(self.starts, start)
            while index < len(self.runs) and (run := self.runs[index]).start < stop:
                index += 1
                boxes = self.sequence.boxes(run.start, run.start + run.period)
                is_slight = (
                    pattern is not None
                    and run.repeats > 1
                    and boxes_saved(boxes, run.repeats) < LEAST_INNER_SAVING
                )
                if run.stop <= stop and run.pattern != pattern and not is_slight:
                    found.append(run._replace(start=run.start - start))
                    index = bisect_left(self.starts, run.stop)
        return self.inner[pattern]

    def block(self, run: Run, outer_name: str | None, side_ops: dict[int, list[SideOps]]) -> Block:
        template = self.templates.setdefault(run.pattern, len(self.templates))
        starts, body = range(run.start, run.stop, run.period), (run.start, run.start + run.period)
        coverages = [self.namer.coverage(start, start + run.period) for start in starts]
        names = {each: None if each.name == outer_name else each.name for each in set(coverages)}
        instances = [
            Instance(
                name := names[coverage],
                self.items(run.pattern, start, name or outer_name, side_ops.get(index, ())),
                coverage.modules if name else (),
            )
            for index, (start, coverage) in enumerate(zip(starts, coverages, strict=True))
        ]
        kind: BlockKind = "parallel" if run.parallel else "run"
        title = self.namer.title(*body)
        if body in self.scopes:
            owners = [self.sequence.ops[start + run.period - 1] for start in starts]
            kind, title = "scope", self.scope_title(owners)
        name = name_of(instances)
        if name and title and not coverages[0].whole:
            together = self.namer.coverage(run.start, run.stop)
            name = together.name if together.whole and together.name != outer_name else name
        return Block(kind, name, instances, title, template, self.note(run.pattern))

    def scope_title(self, owners: list[int]) -> str:
        """`If`, or `GradOf aten::pow` for an owner that names what it is about."""
        nodes = [self.sequence.graph.nodes[owner] for owner in owners]
        subjects = dict.fromkeys(dict(node.attrs).get("name", "") for node in nodes)
        return f"{ops.label(nodes[0].op or '')} {listed(list(subjects))}".strip()

    def note(self, pattern: Pattern) -> str | None:
        usual = self.folding.odd.get(pattern)
        if usual is None or self.uses[pattern] > 1:
            return None
        starts = [(self.folding.models[each], len(each.tokens)) for each in (pattern, usual)]
        bodies = [self.sequence.members(start, start + length) for start, length in starts]
        return difference(self.sequence.layers, *bodies)
