"""What `report` gathers for one HTML page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dotgrad.base.wording import counted
from dotgrad.model.checkup import Checkup
from dotgrad.model.diff import Diff
from dotgrad.model.drawable import Drawable
from dotgrad.model.hierarchy import Figure


class Page(NamedTuple):
    """One graph of a report. The reader sees one page at a time.

    Attributes:
        depth: The ops on the longest path; None if the graph has a cycle or no direction.
        places: In a diff, the nodes of this page that each change touches or borders on.
        checkup: Where the figure's findings come from; None if `check` was not run.
    """

    name: str
    figure: Figure
    depth: int | None = None
    places: Sequence[tuple[int, ...]] = ()
    checkup: Checkup | None = None


@dataclass(repr=False)
class Report(Drawable):
    """The graphs of a file. A diff has three pages: both graphs in one, before, and after."""

    pages: list[Page]
    title: str | None = None
    diff: Diff | None = None
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        subject = counted(len(self.pages), "graph") if self.diff is None else "a diff"
        return f"<Report of {subject}>"

    @property
    def figure(self) -> Figure:
        """The figure for formats that are not interactive."""
        return self.pages[0].figure
