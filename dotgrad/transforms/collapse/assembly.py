"""The hierarchy of a graph that records no modules: nested blocks, found from its wiring."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cache

from dotgrad.base.wording import listed
from dotgrad.layers import Layers
from dotgrad.model import ops
from dotgrad.model.hierarchy import Block, BlockKind, Instance, Item, name_of
from dotgrad.model.names import common_modules, count_by_module, lineage, span_name
from dotgrad.transforms.collapse.lone_blocks import Blocks
from dotgrad.transforms.collapse.naming import LONGEST_TITLE, difference, labels_of
from dotgrad.transforms.collapse.runs import LEAST_INNER_SAVING, find_runs
from dotgrad.transforms.collapse.sequence import OpSequence, Pattern
from dotgrad.transforms.collapse.verification import FoundRun, boxes_saved


def sequence_hierarchy(layers: Layers, marks: Mapping[int, Hashable]) -> list[Item]:
    """Layers with different `marks` count as different layers."""
    sequence = OpSequence(layers, marks)
    blocks = Blocks(sequence, *find_runs(sequence))
    blocks.add_lone_blocks()
    return [*sorted(layers.wiring.literals), *_Assembler(blocks).items(None, 0, None)]


class _Assembler:
    """Copies the runs in each pattern's model instance into all its other instances."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.sequence, self.layers = blocks, blocks.sequence, blocks.sequence.layers
        self.runs = sorted(blocks.runs, key=lambda run: (run.start, -run.stop, run.repeats))
        self.starts = [run.start for run in self.runs]
        self.uses = Counter(run.pattern for run in self.runs)
        self.scopes = set(self.sequence.scopes)
        self.templates: dict[Pattern, int] = {}
        self.inner: dict[Pattern | None, list[FoundRun]] = {}
        self.paths = list(map(self.sequence.modules.get, self.sequence.ops))
        self.paths_inside = count_by_module(set(self.paths))
        # The thousands of steps of a loop all have the same modules.
        self.modules_of, self.name_of = cache(self._modules_of), cache(span_name)

    def items(self, pattern: Pattern | None, start: int, outer_name: str | None) -> list[Item]:
        """The contents of the instance of `pattern` at `start`; None is the whole sequence."""
        stop = start + (len(self.sequence) if pattern is None else len(pattern.tokens))
        items: list[Item] = []
        at = start
        for relative in self.runs_in(pattern):
            run = relative._replace(start=start + relative.start)
            items += *self.sequence.members(at, run.start), self.block(run, outer_name)
            at = run.stop
        return items + self.sequence.members(at, stop)

    def runs_in(self, pattern: Pattern | None) -> list[FoundRun]:
        """The outermost runs inside a pattern, with starts relative to it."""
        if pattern not in self.inner:
            start, stop = (0, len(self.sequence)) if pattern is None else self.model(pattern)
            self.inner[pattern] = found = []
            index = bisect_left(self.starts, start)
            while index < len(self.runs) and (run := self.runs[index]).start < stop:
                index += 1
                saving = boxes_saved(self.sequence.boxes(*run.body), run.repeats)
                is_slight = pattern is not None and run.repeats > 1 and saving < LEAST_INNER_SAVING
                if run.stop <= stop and run.pattern != pattern and not is_slight:
                    found.append(run._replace(start=run.start - start))
                    index = bisect_left(self.starts, run.stop)
        return self.inner[pattern]

    def model(self, pattern: Pattern) -> tuple[int, int]:
        return self.blocks.models[pattern], self.blocks.models[pattern] + len(pattern.tokens)

    def block(self, run: FoundRun, outer_name: str | None) -> Block:
        template = self.templates.setdefault(run.pattern, len(self.templates))
        starts, instances = range(run.start, run.stop, run.period), []
        for start in starts:
            modules, _ = self.covering(start, start + run.period)
            name = (
                self.name_of(modules) if modules and self.name_of(modules) != outer_name else None
            )
            items = self.items(run.pattern, start, name or outer_name)
            instances.append(Instance(name, items, modules if name else ()))
        kind: BlockKind = "parallel" if run.parallel else "run"
        name, title = name_of(instances), self.title(*run.body)
        if run.body in self.scopes:
            kind, title = "scope", self.scope_title([start + run.period - 1 for start in starts])
        # A run of loose layers is called by the module that it fills.
        if name and title and not self.covering(*run.body)[1]:
            modules, is_whole = self.covering(run.start, run.stop)
            name = modules[0] if is_whole and modules[0] != outer_name else name
        note = None
        if run.pattern in self.blocks.usual and self.uses[run.pattern] == 1:
            pair = self.model(run.pattern), self.model(self.blocks.usual[run.pattern])
            note = difference(self.layers, *[self.sequence.members(*each) for each in pair])
        return Block(kind, name, instances, title, template, note)

    def covering(self, start: int, stop: int) -> tuple[tuple[str, ...], bool]:
        """The fewest modules that make up a stretch, and whether it is all of just one."""
        return self.modules_of(*filter(None, dict.fromkeys(self.paths[start:stop])))

    def _modules_of(self, *paths: str) -> tuple[tuple[str, ...], bool]:
        common = common_modules(paths)
        if filled := [module for module in common if self.paths_inside[module] == len(paths)]:
            return (filled[0 if len(paths) > 1 else -1],), True
        children: dict[str, list[str]] = {}
        for path in paths:
            for child in lineage(path)[len(common) :][:1]:
                children.setdefault(child, []).append(path)
        found = (x if x == [child] else self.modules_of(*x)[0] for child, x in children.items())
        return tuple(module for modules in found for module in modules), False

    def title(self, start: int, stop: int) -> str | None:
        """Such as `Conv → ReLU`, for a stretch of a few layers."""
        layers, sequence = self.layers, self.sequence
        members = sequence.members(start, stop)
        labels = labels_of(
            layers, [op for op in members if op not in layers.wiring.moves] or members
        )
        if layers.graph.facts.verbatim_labels or len(labels) > LONGEST_TITLE:
            return None
        firsts = [at for at in range(start, stop) if max(sequence.sources(at), default=-1) < start]
        is_chain = sum(sequence.ops[at] not in layers.weights.carried for at in firsts) == 1
        return (" → " if is_chain else ", ").join(labels)

    def scope_title(self, owners: list[int]) -> str:
        """`If`, or `GradOf aten::pow` for an owner that names what it is about."""
        nodes = [self.sequence.graph.nodes[self.sequence.ops[at]] for at in owners]
        subjects = dict.fromkeys(dict(node.attrs).get("name", "") for node in nodes)
        return f"{ops.label(nodes[0].op or '')} {listed(list(subjects))}".strip()
