"""Notebook display for results, without the model knowing any writer."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar


class Drawable:
    """A result that draws itself in a notebook. The package supplies `renderer` on import."""

    renderer: ClassVar[Callable[[Drawable], dict[str, str]]]

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return Drawable.renderer(self)
