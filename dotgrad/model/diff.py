"""What `diff` says about two graphs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from dotgrad.model.drawable import Drawable
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure, Level

DifferenceKind = Literal[
    "added",
    "removed",
    "replaced",
    "moved",
    "rewired",
    "swapped",
    "fused",
    "split",
    "routed",
    "masked",
    "cut",
    "reconnected",
    "frozen",
    "unfrozen",
    "shape",
    "attribute",
    "renamed",
    "gradient",
    "values",
    "respelled",
    "unrelated",
]
Sign = Literal["+", "-", " "]
Pair = tuple[int, int]


class Difference(NamedTuple):
    """One thing that a person would call a change, however many nodes it touches.

    Attributes:
        where: The module or op, as a person would name it.
        text: The whole sentence, the place included.
        before: The nodes that it touches in the first graph.
        after: The same in the second.
        lines: An excerpt in the manner of a code diff.
    """

    kind: DifferenceKind
    where: str
    text: str
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    lines: tuple[tuple[Sign, str], ...] = ()


class Values(NamedTuple):
    """Whether two runs computed the same numbers.

    Attributes:
        where: If not, the first layer that differs, or the inputs or weights that differ.
        distances: By node of the second graph, the distance of its layer's result; 0 if it agrees.
    """

    equal: bool
    where: str | None
    text: str
    distances: dict[int, float]


@dataclass(repr=False, eq=False)
class Diff(Drawable):
    """The differences between two graphs. Pairs hold a node of `before`, then one of `after`.

    Attributes:
        partners: For each node of `before`, its match in `after`, or -1.
        changed: Matched nodes whose op, name, shape or attributes differ.
        rewired: Matched nodes whose inputs differ.
        summary: One line that counts changes, ops and parameters.
        notes: What was not counted as a change, and what is in doubt.
        minimal: False if the search was stopped early, so that fewer changes may be enough.
        values: If both graphs hold sketches. Values that differ are also one of the `changes`.
    """

    before: Graph
    after: Graph
    partners: list[int]
    added: list[int]
    removed: list[int]
    changed: list[Pair]
    rewired: list[Pair]
    changes: list[Difference]
    summary: str
    notes: list[str]
    minimal: bool
    _draw: Callable[[Diff, Level], Figure]
    values: Values | None = None

    def __repr__(self) -> str:
        return f"<Diff: {self.summary}>"

    @property
    def equal(self) -> bool:
        return not self.changes

    @cached_property
    def figure(self) -> Figure:
        """The figure of the second graph, with that of the first as its `before`."""
        return self.figure_at("layer")

    def figure_at(self, level: Level) -> Figure:
        return self._draw(self, level)
