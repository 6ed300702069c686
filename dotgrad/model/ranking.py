"""What `top` finds: where a measure's total comes from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from dotgrad.model.drawable import Drawable
from dotgrad.model.measures import Measure

RankBy = Literal["saved", "time", "params", "flops"]
RankPer = Literal["layer", "module", "line", "op"]


class Row(NamedTuple):
    """One line of the table.

    Attributes:
        where: The place, with `*` for the numbers that differ between its repeats.
        share: Of the total, from 0 to 1.
        repeats: How many layers, modules or ops the row adds up.
        types: What they are, commonest first, such as `Linear`.
        module: One of the modules that it stands for, or "".
    """

    where: str
    value: float
    share: float
    repeats: int
    types: tuple[str, ...]
    module: str

    @property
    def label(self) -> str:
        return f"{self.where} ×{self.repeats:,}" if self.repeats > 1 else self.where


@dataclass(repr=False)
class Ranking(Drawable):
    """Every row, largest first.

    Attributes:
        shown: How many rows to write; None leaves that to the format.
        notes: What the total leaves out.
    """

    measure: Measure
    per: RankPer
    total: float
    rows: list[Row]
    shown: int | None
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Ranking of {self.measure.number_text(self.total)} in {len(self.rows):,} rows>"

    @property
    def unit(self) -> str:
        return self.measure.unit
