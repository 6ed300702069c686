"""What `collapse` and `group` add to a graph: nested boxes over its ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

from dotgrad.model.drawable import Drawable
from dotgrad.model.findings import Finding
from dotgrad.model.graph import Graph
from dotgrad.model.names import letters

BlockKind = Literal["run", "parallel", "module", "scope", "section"]
Params = Literal["inline", "module", "nodes"]
Change = Literal["added", "removed", "changed"]


class Instance(NamedTuple):
    """One repeat of a block: its ops and inner blocks, in forward order."""

    name: str | None
    items: Sequence[Item]


@dataclass(eq=False, slots=True)
class Block:
    """Ops that can be drawn as one box.

    Attributes:
        kind: A `run` repeats a body in sequence, perhaps only once; `parallel` repeats it side
            by side. A `module` comes from `group`, a `scope` is a nested block of the source,
            and a `section` is a piece of a long stretch with no repeats.
        name: The place in the model, such as `layer3.1–5`.
        title: What the block is, such as a module's class.
        template: Blocks with one template have the same ops, wiring and inner blocks.
        note: How an odd block differs from its neighbours.
    """

    kind: BlockKind
    name: str | None
    instances: list[Instance]
    title: str | None = None
    template: int | None = None
    note: str | None = None

    @property
    def letter(self) -> str | None:
        """What pictures call the template."""
        return None if self.template is None else letters(self.template)

    def ops(self) -> list[int]:
        return ops_in([item for instance in self.instances for item in instance.items])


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
            stack += [item for item in reversed(instance.items) if isinstance(item, Block)]


class Group(NamedTuple):
    """The parameters of one module and of the modules inside it."""

    module: str
    leaves: list[int]
    parameters: int


@dataclass(repr=False)
class Figure(Drawable):
    """A whole graph, with a hierarchy over it and the choice of what is open.

    Attributes:
        items: The top level. Every op is in it once, perhaps inside blocks; tensors are not.
        depth: How many levels of blocks are drawn; None for all.
        open: Globs for the names of instances that are drawn in place.
        modules: The module that `group` gave each op that had none recorded.
        inferred: The ops among those that have no parameter to name it.
        changes: From `diff`. Blocks that are only partly changed are drawn open.
        edge_changes: The same for edges, by (target, position in its inputs).
        remarks: A line of text for a node, such as what a changed op used to be.
        caption: Lines for the legend. The first takes the place of the graph's own summary.
    """

    graph: Graph
    items: Sequence[Item]
    depth: int | None = None
    open: tuple[str, ...] = ()
    params: Params = "inline"
    groups: list[Group] | None = None
    modules: dict[int, str] = field(default_factory=dict)
    inferred: set[int] = field(default_factory=set)
    changes: dict[int, Change] = field(default_factory=dict)
    edge_changes: dict[tuple[int, int], Change] = field(default_factory=dict)
    remarks: dict[int, str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    caption: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        blocks = sum(isinstance(item, Block) for item in self.items)
        return f"<Figure of {len(self.graph.nodes):,} nodes in {blocks:,} top-level blocks>"
