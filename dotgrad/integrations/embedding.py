"""What a Sphinx directive and a MkDocs block have in common: graph files, and a few options."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

import dotgrad
from dotgrad.api.files import split_number
from dotgrad.base.errors import DotgradError
from dotgrad.model.hierarchy import Level
from dotgrad.view.parts import ColorBy

# Each of these takes a list, with commas between its items.
_LISTS = ("close", "hide", "rename", "dim")
OPTIONS = ("title", "level", "color-by", "height", "from", "templates", "focus", *_LISTS, "legend")

_LENGTH = re.compile(r"[0-9]+(\.[0-9]+)?(px|em|rem|vh)?")


class Embedding(NamedTuple):
    """One report in a page. `sources` are a graph file, or the two of a diff."""

    sources: list[str]
    options: Mapping[str, str]

    @classmethod
    def of(
        cls, names: list[str], options: Mapping[str, str], resolve: Callable[[str], Path]
    ) -> Embedding:
        """`resolve` gives the path of a name that is written in the page."""
        for name in options:
            if name not in OPTIONS:
                raise DotgradError(f"there is no option {name!r}; use {', '.join(OPTIONS)}")
        if options.get("color-by", "op") not in get_args(ColorBy):
            raise DotgradError(f"color-by must be one of {', '.join(get_args(ColorBy))}")
        if options.get("legend", "true") not in ("true", "false"):
            raise DotgradError("legend must be true or false")
        if not _LENGTH.fullmatch(options.get("height", "0")):
            raise DotgradError("height must be a length, such as 480 or 70vh")
        if "templates" in options:
            options = {**options, "templates": str(resolve(options["templates"]))}
        return cls([str(resolve(name)) for name in names], options)

    @property
    def key(self) -> str:
        """The same for equal embeddings, and fit for a file's name."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]

    def files(self) -> list[Path]:
        """All that the report is made from."""
        files = [Path(split_number(source)[0]) for source in self.sources]
        if "templates" in self.options:
            files += sorted(filter(Path.is_file, Path(self.options["templates"]).rglob("*")))
        return files

    def html(self) -> str:
        templates = self.options.get("templates")
        fragment = self.render("html", fragment=True, templates=templates).decode()
        height = self.options.get("height")
        if height is None:
            return fragment
        unit = "px" if height[-1].isdigit() else ""
        return f'<div style="--dotgrad-height: {height}{unit}">\n{fragment}</div>\n'

    def render(self, format: str, **style: Any) -> bytes:
        options = self.options
        lists: dict[str, Any] = {
            name: [item.strip() for item in options[name].split(",")]
            for name in _LISTS
            if name in options
        }
        report = dotgrad.report(
            *self.sources,
            format=options.get("from"),
            title=options.get("title"),
            level=cast("Level", options.get("level", "layer")),
            focus=options.get("focus"),
            legend=options.get("legend", "true") == "true",
            **lists,
        )
        color_by = cast("ColorBy", options.get("color-by", "op"))
        return dotgrad.render(report, format, color_by=color_by, **style)
