"""What a Sphinx directive and a MkDocs block have in common: graph files, and a few options."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import dotgrad
from dotgrad.api.files import split_number
from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.writers.style import CHOICES

# Each of these takes a list, with commas between its items.
_LISTS = ("close", "hide", "rename", "dim")
_FOR_REPORT = ("title", "level", "focus", *_LISTS)
OPTIONS = (*_FOR_REPORT, "legend", "color-by", "height", "from", "templates")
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
        require_choice("color-by", options.get("color-by", "op"), CHOICES["color_by"])
        require_choice("legend", options.get("legend", "true"), ("true", "false"))
        if not _LENGTH.fullmatch(options.get("height", "0")):
            raise DotgradError("height must be a length, such as 480 or 70vh")
        if "templates" in options:
            options = {**options, "templates": str(resolve(options["templates"]))}
        return cls([str(resolve(name)) for name in names], options)

    @property
    def key(self) -> str:
        """A text that is the same for equal embeddings, and can be part of a file's name."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]

    def files(self) -> list[Path]:
        """The graph files and templates that the report is made from."""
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
        options: dict[str, Any] = {**self.options}
        for name in options.keys() & _LISTS:
            options[name] = [item.strip() for item in options[name].split(",")]
        report = dotgrad.report(
            *self.sources,
            format=options.get("from"),
            legend=options.get("legend") != "false",
            **{name: options[name] for name in options.keys() & _FOR_REPORT},
        )
        return dotgrad.render(report, format, color_by=options.get("color-by", "op"), **style)
