"""The choices that change how a result looks, but not what it says."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, get_args

from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.model.measures import MEASURES

if TYPE_CHECKING:
    from dotgrad.view.parts import ColorBy

ThemeName = Literal["light", "dark"]
Rankdir = Literal["TB", "BT", "LR", "RL"]

CHOICES = {
    "theme": get_args(ThemeName),
    "rankdir": get_args(Rankdir),
    "color_by": ("op", *MEASURES),
}


class Style(NamedTuple):
    """The options that every writer takes.

    Attributes:
        color: Text may use terminal colours.
        fragment: HTML is a piece for another page, not a page.
        templates: A folder whose files override the report's templates.
    """

    theme: ThemeName = "light"
    rankdir: Rankdir = "TB"
    color_by: ColorBy = "op"
    color: bool = False
    fragment: bool = False
    templates: str | os.PathLike[str] | None = None

    def paint(
        self, text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False
    ) -> str:
        """The text with terminal colours, if those are wanted."""
        if not self.color:
            return text
        from click import style

        return style(text, colour, bold=bold or None, dim=dim or None)


class StyleOptions(TypedDict, total=False):
    """The fields of `Style` as keyword arguments, for type checkers."""

    theme: ThemeName
    rankdir: Rankdir
    color_by: ColorBy
    color: bool
    fragment: bool
    templates: str | os.PathLike[str] | None


def checked_style(options: Mapping[str, Any]) -> Style:
    """A style from a caller's keyword arguments."""
    for key, value in options.items():
        if key not in Style._fields:
            known = ", ".join(Style._fields)
            raise DotgradError(f"there is no option {key!r}; choose from {known}")
        if key in CHOICES:
            require_choice(key, value, CHOICES[key])
    return Style(**options)
