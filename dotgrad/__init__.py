"""Fold, diff and debug PyTorch autograd graphs.

    graph = dotgrad.read("resnet.dot")
    dotgrad.write(dotgrad.collapse(graph), "resnet.svg")

`__all__` is the public API. Each name is imported on first use, which keeps start-up short.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dotgrad.model.drawable import Drawable

if TYPE_CHECKING:
    from dotgrad.api import read, read_all, render, write
    from dotgrad.errors import DotgradError
    from dotgrad.model.graph import Graph

__version__ = "0.1.0"

__all__ = [
    "DotgradError",
    "Graph",
    "read",
    "read_all",
    "render",
    "write",
]

_HOMES = {
    "DotgradError": "errors",
    "Graph": "model.graph",
    "read": "api",
    "read_all": "api",
    "render": "api",
    "write": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


Drawable.renderer = lambda result: import_module("dotgrad.api").notebook_bundle(result)
