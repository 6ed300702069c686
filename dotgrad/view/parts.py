"""The parts of a view. They say what is shown; a writer decides how it looks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dotgrad.model.findings import Severity
from dotgrad.model.hierarchy import Block, Change
from dotgrad.model.measures import MeasureName, Range
from dotgrad.model.ops import Category
from dotgrad.model.records import Record
from dotgrad.view.measures import Scale

Role = Literal["op", "block", "leaf", "output", "saved", "value", "port", "idle"]
ColorBy = Literal["op", MeasureName]


@dataclass(eq=False, slots=True)
class Box:
    """
    Attributes:
        role: A `port` is where a body meets the outside; `idle` lists parameters with no edges.
        nodes: All that the box stands for: the op that makes its result, then the rest.
        inferred: Only the wiring implies the layer's type, or in a grouping its module.
        record: In a view of a whole graph, the facts that make the node read back.
        frozen: It has parameters, and none of them is trained.
        is_constant: It is a mask, a table or a buffer, which stands beside the main path.
        like: An earlier box that looks the same and has the same record.
    """

    id: str
    role: Role
    title: str
    details: list[str] = field(default_factory=list)
    tooltip: str = ""
    nodes: Sequence[int] = ()
    category: Category | None = None
    block: Block | None = None
    change: Change | None = None
    severity: Severity | None = None
    measure: Range | None = None
    inferred: bool = False
    record: Record | None = None
    frozen: bool = False
    is_constant: bool = False
    repeats: int = 1
    like: Box | None = None


@dataclass(eq=False, slots=True)
class Arrow:
    """`count` edges between two boxes.

    Attributes:
        trunk: It lies on the panel's longest path.
        span: How many rows it goes down, or up if negative. None leaves that to the layout.
    """

    source: Box
    target: Box
    kind: Literal["data", "saved", "view"] = "data"
    count: int = 1
    label: str | None = None
    inferred: bool = False
    change: Change | None = None
    trunk: bool = False
    record: Record | None = None
    has_gradient: bool = True
    span: int | None = None

    @property
    def text(self) -> str:
        return " ".join(filter(None, [self.label, f"×{self.count:,}" if self.count > 1 else None]))


@dataclass(eq=False)
class Frame:
    """Boxes and inner frames, in forward order: a block that is drawn open."""

    title: str = ""
    subtitle: str = ""
    contents: list[Box | Frame] = field(default_factory=list)

    def boxes(self) -> Iterator[Box]:
        stack: list[Box | Frame] = [self]
        while stack:
            part = stack.pop()
            if isinstance(part, Box):
                yield part
            else:
                stack += reversed(part.contents)

    def frames(self) -> Iterator[Frame]:
        """The frames inside this one, each before those inside it."""
        for part in self.contents:
            if isinstance(part, Frame):
                yield part
                yield from part.frames()


@dataclass(eq=False)
class Panel(Frame):
    """A drawing of its own: the spine, or one body. No arrow leaves it.

    Attributes:
        path: The boxes along its longest path.
        second_path: Those of a second straight line, such as the way up in a U.
        ties: Arrows that are not drawn, and only keep two rows apart.
        body: The `Block.body` that it shows, if any.
    """

    arrows: list[Arrow] = field(default_factory=list)
    path: list[Box] = field(default_factory=list)
    second_path: list[Box] = field(default_factory=list)
    ties: list[Arrow] = field(default_factory=list)
    body: Hashable = None


@dataclass
class View:
    """
    Attributes:
        panels: The spine comes first.
        notes: For the legend: what is left out, and what its marks mean.
        caption: Lines under the summary, such as the changes of a diff.
        caveats: What the graph itself guesses or lacks.
        is_fitted: It was planned to fit a page, and could show less.
        scale: Where a measure colours the boxes, its scale.
        record: In a view of a whole graph, its graph-level facts; None in a mere picture.
        version: The version of the stored format that those need.
    """

    panels: list[Panel]
    title: str | None = None
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    caption: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    has_legend: bool = True
    is_fitted: bool = False
    scale: Scale | None = None
    directed: bool = True
    record: Record | None = None
    version: int = 1

    @property
    def remarks(self) -> list[str]:
        """All of the legend but its summary, for an output that has room for it."""
        return [*self.caption, *self.notes, *self.caveats] if self.has_legend else []

    def boxes(self) -> list[Box]:
        return [box for panel in self.panels for box in panel.boxes()]

    def changes(self) -> set[Change]:
        """The kinds of change in view. If there is any, colour means change."""
        found = {box.change for box in self.boxes()} | {arrow.change for arrow in self.arrows()}
        return {change for change in found if change is not None}

    def arrows(self) -> list[Arrow]:
        return [arrow for panel in self.panels for arrow in panel.arrows]
