"""Bounds on what dotgrad accepts. An environment variable raises or lowers each one."""

from __future__ import annotations

import os
from typing import NamedTuple

from dotgrad.base.errors import DotgradError


class Limit(NamedTuple):
    variable: str
    default: int
    what: str

    @property
    def value(self) -> int:
        setting = os.environ.get(self.variable)
        if setting is None:
            return self.default
        try:
            return int(setting)
        except ValueError:
            raise DotgradError(f"{self.variable} must be a whole number, not {setting!r}") from None

    def refusal(self, line: int | None = None) -> DotgradError:
        return DotgradError(
            f"over the limit of {self.value:,} {self.what}; set {self.variable} to raise it",
            line=line,
        )

    def enforce(self, amount: int, line: int | None = None) -> None:
        """Refuse `amount` if it is too much. In a hot loop, compare with `value` instead."""
        if amount > self.value:
            raise self.refusal(line)


FILE_BYTES = Limit("DOTGRAD_MAX_BYTES", 512 * 2**20, "bytes in a file, after gunzip")
NODES = Limit("DOTGRAD_MAX_NODES", 5_000_000, "nodes")
EDGES = Limit("DOTGRAD_MAX_EDGES", 10_000_000, "edges")
NESTING = Limit("DOTGRAD_MAX_NESTING", 100, "levels of nesting")
LABEL_LENGTH = Limit("DOTGRAD_MAX_LABEL", 1_000_000, "characters in a label")
DRAWN_NODES = Limit("DOTGRAD_MAX_DRAWN", 4_000, "boxes in a picture")
LAYOUT_SECONDS = Limit("DOTGRAD_MAX_LAYOUT_SECONDS", 60, "seconds of layout")
LAYOUT_WORK = Limit("DOTGRAD_MAX_LAYOUT_WORK", 5_000, "units of work for Graphviz")
