"""Notebook display for results."""

from __future__ import annotations

from importlib import import_module


class Drawable:
    """A result that draws itself in a notebook."""

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        # By name and on demand, since the writers import the model.
        bundle: dict[str, str] = import_module("dotgrad.api.files").notebook_bundle(self)
        return bundle
