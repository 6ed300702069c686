"""The parts of a view. They say what is shown; a writer decides how it looks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from dotgrad.model.findings import Severity
from dotgrad.model.hierarchy import Block, Change
from dotgrad.model.measures import MeasureName, Range
from dotgrad.model.ops import Category
from dotgrad.model.records import Record
from dotgrad.view.measures import Scale

BoxRole = Literal["op", "block", "leaf", "output", "saved", "value", "port", "idle"]
ColorBy = Literal["op", MeasureName]


def dotted(*facts: str | None) -> str:
    """
    >>> dotted("conv1", None, "64×3×7×7")
    'conv1 · 64×3×7×7'
    """
    return " · ".join(filter(None, facts))


@dataclass(eq=False, repr=False)
class Box:
    """A layer, a tensor or a closed block, with the text that it shows.

    Attributes:
        role: A `port` is an input or output of a body; `idle` lists parameters with no edges.
        nodes: All that the box stands for: the op that makes its result, then the rest.
        inferred: Only the wiring implies the layer's type, or in a grouping its module.
        record: In a view of a whole graph, the facts that make the node read back.
        frozen: It has parameters, and none of them is trained.
        is_constant: It is a mask, a table or a buffer, which stands beside the main path.
        like: An earlier box that looks the same and has the same record.
    """

    role: BoxRole
    title: str
    details: list[str] = field(default_factory=list)
    tooltip: str = ""
    nodes: Sequence[int] = ()
    category: Category | None = None
    record: Record | None = None
    like: Box | None = None
    block: Block | None = None
    change: Change | None = None
    severity: Severity | None = None
    measure: Range | None = None
    inferred: bool = False
    frozen: bool = False
    is_constant: bool = False
    repeats: int = 1


@dataclass(eq=False, repr=False)
class Arrow:
    """`count` edges between two boxes.

    Attributes:
        trunk: It lies on the panel's main path.
        span: How many rows it goes down, or up if negative. None leaves that to the layout.
    """

    source: Box
    target: Box
    kind: Literal["data", "saved", "view"] = "data"
    count: int = 1
    label: str | None = None
    inferred: bool = False
    has_gradient: bool = True
    record: Record | None = None
    change: Change | None = None
    trunk: bool = False
    span: int | None = None

    @property
    def text(self) -> str:
        return " ".join(filter(None, [self.label, f"×{self.count:,}" if self.count > 1 else None]))

    @property
    def downward(self) -> tuple[Box, Box]:
        """Its ends, the upper one first."""
        return (self.target, self.source) if (self.span or 0) < 0 else (self.source, self.target)


@dataclass(eq=False, repr=False)
class Frame:
    """A block that is drawn open: its boxes and inner frames, in forward order."""

    title: str = ""
    subtitle: str = ""
    contents: list[Box | Frame] = field(default_factory=list)

    def boxes(self) -> Iterator[Box]:
        for part in self.contents:
            if isinstance(part, Box):
                yield part
            else:
                yield from part.boxes()

    def frames(self) -> Iterator[Frame]:
        """The frames inside this one, each before those inside it."""
        for part in self.contents:
            if isinstance(part, Frame):
                yield part
                yield from part.frames()


@dataclass(eq=False, repr=False)
class Panel(Frame):
    """A drawing that no arrow leaves: the spine (the top level) or a body (the inside of a block).

    Attributes:
        path: The boxes along its main path.
        second_path: Those of a second straight line, such as the way up in a U.
        ties: Arrows that are not drawn, and only keep two rows apart.
        body: The `Block.body` that it shows, if any.
    """

    arrows: list[Arrow] = field(default_factory=list)
    path: list[Box] = field(default_factory=list)
    second_path: list[Box] = field(default_factory=list)
    ties: list[Arrow] = field(default_factory=list)
    body: Hashable = None

    def outlined(self) -> list[Frame]:
        """The frames that get an outline: the panel itself if it has a title, and those inside."""
        return [self, *self.frames()] if self.title else [*self.frames()]


@dataclass(eq=False, repr=False)
class View:
    """All that one picture or outline shows.

    Attributes:
        panels: The spine comes first.
        notes: What is left out.
        marks: What the marks in use mean, such as a dashed line.
        caption: Lines under the summary, such as the changes of a diff.
        caveats: What the graph itself guesses or lacks.
        scale: Where a measure colours the boxes, its scale.
        record: In a view of a whole graph, its graph-level facts; None in a mere picture.
        version: The version of the stored format that those need.
    """

    panels: list[Panel]
    title: str | None = None
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    marks: Sequence[str] = ()
    caption: list[str] = field(default_factory=list)
    caveats: Sequence[str] = ()
    has_legend: bool = True
    scale: Scale | None = None
    directed: bool = True
    record: Record | None = None
    version: int = 1

    def remarks(self, with_marks: bool = True) -> list[str]:
        """All of the legend but its summary, for an output that has room for it."""
        key = [f"Key: {'; '.join(self.marks)}."] if self.marks and with_marks else []
        return [*self.caption, *self.notes, *key, *self.caveats] if self.has_legend else []

    def boxes(self) -> list[Box]:
        return [box for panel in self.panels for box in panel.boxes()]

    def arrows(self) -> list[Arrow]:
        return [arrow for panel in self.panels for arrow in panel.arrows]

    def changes(self) -> set[Change]:
        """The kinds of change in view. If there is any, colour means change."""
        found = {box.change for box in self.boxes()} | {arrow.change for arrow in self.arrows()}
        return {change for change in found if change is not None}

    def families(self) -> list[Category]:
        """The op families whose colours are in view, if colour tells any apart."""
        found = {box.category for box in self.boxes() if not box.frozen}
        return [each for each in get_args(Category) if each in found and found - {None, "other"}]
