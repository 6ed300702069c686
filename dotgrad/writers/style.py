"""The choices that change how a result looks, but not what it says."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dotgrad.errors import DotgradError
from dotgrad.model.measures import MEASURES

if TYPE_CHECKING:
    from dotgrad.view.parts import ColorBy

CHOICES = {
    "theme": ("light", "dark"),
    "rankdir": ("TB", "BT", "LR", "RL"),
    "color_by": ("op", *MEASURES),
}


class Style(NamedTuple):
    """
    Attributes:
        color: Text may use terminal colours.
        fragment: HTML is a piece for another page, not a page.
        templates: A folder whose files override the report's templates.
    """

    theme: Literal["light", "dark"] = "light"
    rankdir: Literal["TB", "BT", "LR", "RL"] = "TB"
    color_by: ColorBy = "op"
    color: bool = False
    fragment: bool = False
    templates: str | os.PathLike[str] | None = None


def checked_style(options: dict[str, Any]) -> Style:
    """A style from a caller's keyword arguments."""
    for key, value in options.items():
        if key not in Style._fields:
            raise DotgradError(
                f"there is no option {key!r}; choose from {', '.join(Style._fields)}"
            )
        if key in CHOICES and value not in CHOICES[key]:
            raise DotgradError(f"{key} cannot be {value!r}; choose from {', '.join(CHOICES[key])}")
    return Style(**options)
