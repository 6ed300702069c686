"""Folds a graph's repeated blocks."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import get_args

from dotgrad import ops
from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.hierarchy import Block, BlockKind, Figure, Instance, Item, Params
from dotgrad.model.names import span_name
from dotgrad.progress import working_on
from dotgrad.transforms.collapse.folding import Folding
from dotgrad.transforms.collapse.naming import Namer, difference
from dotgrad.transforms.collapse.runs import LEAST_INNER_SAVING, find_runs
from dotgrad.transforms.collapse.sequence import ABSENT, OpSequence, Pattern
from dotgrad.transforms.collapse.sharing import add_lone_blocks
from dotgrad.transforms.collapse.spans import ModuleSpans
from dotgrad.transforms.collapse.verification import Run
from dotgrad.wording import listed


def collapse(
    graph: Graph,
    *,
    depth: int | None = None,
    open: str | Iterable[str] = (),
    params: Params = "inline",
) -> Figure:
    """Find the repeated blocks of a graph. Every instance is checked against its template.

    Args:
        depth: How many levels of block bodies to draw. 0 is the spine alone; None is all.
        open: Globs for instances to draw in place, such as `layer3.*`.
        params: Draw parameters `inline` in their op, as one box for each `module`, or as `nodes`.
    """
    require_graph(graph, "collapse")
    if params not in get_args(Params):
        raise DotgradError(
            f"params cannot be {params!r}; choose from {', '.join(get_args(Params))}"
        )
    globs = (open,) if isinstance(open, str) else tuple(open)
    return Figure(graph, fold(graph), depth, globs, params)


def fold(graph: Graph, marks: Mapping[int, Hashable] | None = None) -> list[Item]:
    """The graph's ops in blocks. Ops with different `marks` count as different ops."""
    working_on("finding repeated blocks")
    sequence = OpSequence(graph, _marks_on_ops(graph, marks) if marks else {})
    modules = ModuleSpans(sequence)
    folding = Folding(sequence, modules, *find_runs(sequence, modules))
    add_lone_blocks(folding)
    items = _Assembler(folding).items(None, 0, None)
    if len(sequence) == sum(node.kind == "op" for node in graph.nodes):
        return items
    positions = zip(graph.nodes, sequence.position, strict=True)
    literals = [i for i, (node, at) in enumerate(positions) if node.kind == "op" and at == ABSENT]
    return [*literals, *items]


def _marks_on_ops(graph: Graph, marks: Mapping[int, Hashable]) -> dict[int, Hashable]:
    """Tensors are no part of a block, so their marks go to the ops that use them."""
    combined = dict(marks)
    tensors = {node for node in marks if graph.nodes[node].kind != "op"}
    for node, sources in enumerate(graph.inputs if tensors else ()):
        if not tensors.isdisjoint(sources):
            combined[node] = (
                marks.get(node),
                *(marks[each] for each in sources if each in tensors),
            )
    return combined


class _Assembler:
    """Copies what was found in each pattern's model instance into all its other instances."""

    def __init__(self, folding: Folding) -> None:
        self.folding = folding
        self.sequence = folding.sequence
        self.namer = Namer(self.sequence.graph, folding.modules)
        self.runs = sorted(folding.runs, key=lambda run: (run.start, -run.stop, run.repeats))
        self.starts = [run.start for run in self.runs]
        self.uses = Counter(run.pattern for run in self.runs)
        self.scopes = set(self.sequence.scopes)
        self.templates: dict[Pattern, int] = {}
        self.inner: dict[Pattern | None, list[Run]] = {}

    def items(self, pattern: Pattern | None, start: int, outer_name: str | None) -> list[Item]:
        """The contents of the instance of `pattern` at `start`; None is the whole sequence."""
        line = self.sequence.ops
        stop = start + (len(line) if pattern is None else len(pattern.tokens))
        items: list[Item] = []
        at = start
        for run in self.runs_in(pattern):
            items += line[at : start + run.start]
            items.append(self.block(run._replace(start=start + run.start), outer_name))
            at = start + run.stop
        items += line[at:stop]
        return items

    def runs_in(self, pattern: Pattern | None) -> list[Run]:
        """The outermost runs inside a pattern, with starts relative to it."""
        if pattern not in self.inner:
            start = 0 if pattern is None else self.folding.models[pattern]
            stop = len(self.sequence) if pattern is None else start + len(pattern.tokens)
            self.inner[pattern] = found = []
            index = bisect_left(self.starts, start)
            while index < len(self.runs) and (run := self.runs[index]).start < stop:
                index += 1
                is_slight = (
                    pattern is not None and run.repeats > 1 and run.saving < LEAST_INNER_SAVING
                )
                if run.stop <= stop and run.pattern != pattern and not is_slight:
                    found.append(run._replace(start=run.start - start))
                    index = bisect_left(self.starts, run.stop)
        return self.inner[pattern]

    def block(self, run: Run, outer_name: str | None) -> Block:
        line = self.sequence.ops
        template = self.templates.setdefault(run.pattern, len(self.templates))
        starts = range(run.start, run.stop, run.period)
        places = [self.namer.place(line[start : start + run.period]) for start in starts]
        places = [
            place._replace(name=None) if place.name == outer_name else place for place in places
        ]
        is_flat = not self.runs_in(run.pattern)
        instances = [
            Instance(
                place.name,
                line[start : start + run.period]
                if is_flat
                else self.items(run.pattern, start, place.name or outer_name),
            )
            for start, place in zip(starts, places, strict=True)
        ]
        names = [place.name for place in places if place.name]
        kind: BlockKind = "parallel" if run.parallel else "run"
        body = line[run.start : run.start + run.period]
        title = self.namer.title(body, places)
        if (run.start, run.start + run.period) in self.scopes:
            kind, title = "scope", self.scope_title([line[at + run.period - 1] for at in starts])
        name = span_name(names) if names else None
        if name and not places[0].whole:
            together = self.namer.place(line[run.start : run.stop])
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
        models, line = self.folding.models, self.sequence.ops
        bodies = (line[models[each] : models[each] + len(each.tokens)] for each in (pattern, usual))
        return difference(self.sequence.graph, *bodies)
