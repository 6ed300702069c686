"""What `collapse` and `group` add to a graph: nested boxes over its ops."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple, cast

from dotgrad.model.drawable import Drawable
from dotgrad.model.findings import Finding
from dotgrad.model.graph import Graph
from dotgrad.model.measures import MeasureName
from dotgrad.model.names import letters, span_name

BlockKind = Literal["run", "parallel", "module", "function", "routing", "scope", "section"]
Level = Literal["layer", "op"]
Params = Literal["inline", "module", "nodes"]
Change = Literal["added", "removed", "changed"]
# A rewired op is as it was, but has other neighbours. Only the blocks that hold it are marked.
Mark = Change | Literal["rewired"]


class Instance(NamedTuple):
    """One repeat of a block: its ops and inner blocks in order, and the modules that they fill.

    `invocation` is the number of the call that it is, among the graph's `invocations`.
    """

    name: str | None
    items: Sequence[Item]
    modules: tuple[str, ...] = ()
    invocation: int | None = None


def name_of(instances: Sequence[Instance]) -> str | None:
    """One name for several repeats, such as `layer3.1–5`."""
    return span_name(module for instance in instances for module in instance.modules) or None


@dataclass(eq=False, slots=True)
class Block:
    """Ops that can be drawn as one box.

    Attributes:
        kind: A `run` repeats a body in sequence, perhaps only once; `parallel` repeats it side
            by side. A `module` or a helper `function` is one of the model, `routing` is a router
            or its experts, and a `scope` is a nested block of the source. A `section` is a piece
            of a long level with no repeats.
        name: The place in the model, such as `layer3.1–5`.
        title: What the block is, such as a module's class.
        template: Blocks with one template have the same ops, wiring and inner blocks.
        note: How the block differs from the others in its run.
        is_closed: The user asked for one box, with no panel.
    """

    kind: BlockKind
    name: str | None
    instances: list[Instance]
    title: str | None = None
    template: int | None = None
    note: str | None = None
    is_closed: bool = False

    @property
    def letter(self) -> str | None:
        """What pictures call the template."""
        return None if self.template is None else letters(self.template)

    @property
    def body(self) -> Hashable:
        """The same for the blocks that one panel can stand for."""
        return self if self.template is None else self.template

    def ops(self) -> list[int]:
        return list(chain.from_iterable(ops_in(instance.items) for instance in self.instances))


Item = int | Block


def ops_in(items: Sequence[Item]) -> list[int]:
    """The nodes of `items` and of every block in them, in forward order."""
    if Block not in set(map(type, items)):
        return cast("list[int]", list(items))
    ops: list[int] = []
    stack = list(reversed(items))
    while stack:
        item = stack.pop()
        if isinstance(item, int):
            ops.append(item)
        else:
            for instance in reversed(item.instances):
                stack += reversed(instance.items)
    return ops


def blocks_in(items: Sequence[Item]) -> Iterator[Block]:
    """Every block, nested ones too, each before those inside it."""
    stack = [item for item in reversed(items) if isinstance(item, Block)]
    while stack:
        block = stack.pop()
        yield block
        for instance in reversed(block.instances):
            if Block in set(map(type, instance.items)):
                stack += [item for item in reversed(instance.items) if isinstance(item, Block)]


class Group(NamedTuple):
    """The parameters of one module and of the modules inside it."""

    module: str
    leaves: list[int]
    parameters: int


class Controls(NamedTuple):
    """The user's options for a figure.

    Attributes:
        focus: The module that is drawn instead of the whole model.
        hidden: The ops whose boxes are left out.
        names: The new word for each class, layer type or module.
        dimensions: The name of each size, in the shapes of results.
    """

    focus: str | None = None
    hidden: frozenset[int] = frozenset()
    names: Mapping[str, str] = {}
    dimensions: Mapping[int, str] = {}
    legend: bool = True


@dataclass(repr=False)
class Figure(Drawable):
    """A whole graph, with a hierarchy over it and the choice of what is open.

    Attributes:
        items: The top level. Every op in focus is in it once, perhaps inside blocks; no tensor is.
        depth: How many levels of blocks are drawn; None for all, or for all that fit on a page.
        open: Globs for the names of instances that are drawn in place.
        changes: From `diff`. A block that is partly changed is drawn beside what it was.
        remarks: A line of text for a node, such as a setting that changed.
        caption: Lines for the legend. The first takes the place of the graph's own summary.
        level: Whether a box is a layer or an op.
        before: In a diff, the figure of the first graph. `partners` has its node for each of ours.
        measure: What colours the boxes, unless another measure is asked for.
    """

    graph: Graph
    items: Sequence[Item]
    depth: int | None = None
    open: tuple[str, ...] = ()
    params: Params = "inline"
    groups: list[Group] | None = None
    changes: dict[int, Mark] = field(default_factory=dict)
    remarks: dict[int, str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    caption: list[str] = field(default_factory=list)
    level: Level = "op"
    measure: MeasureName | None = None
    controls: Controls = Controls()  # noqa: RUF009 (it is immutable)
    before: Figure | None = None
    partners: Mapping[int, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        blocks = sum(isinstance(item, Block) for item in self.items)
        return f"<Figure of {len(self.graph.nodes):,} nodes in {blocks:,} top-level blocks>"
