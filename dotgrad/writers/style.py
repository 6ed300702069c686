"""The choices that change how a result looks, but not what it says."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from dotgrad.view.parts import ColorBy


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
