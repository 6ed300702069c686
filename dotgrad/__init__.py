"""Fold, diff and debug PyTorch autograd graphs.

    graph = dotgrad.read("resnet.dot")
    dotgrad.write(dotgrad.collapse(graph), "resnet.svg")

`__all__` is the public API. Each name is imported on first use, which keeps start-up short.
"""

from __future__ import annotations

from importlib import import_module

from dotgrad.model.drawable import Drawable

TYPE_CHECKING = False  # Importing `typing` here would take 15 ms in which Ctrl-C is not handled.
if TYPE_CHECKING:
    from dotgrad.api.files import read as read
    from dotgrad.api.files import read_all as read_all
    from dotgrad.api.files import render as render
    from dotgrad.api.files import write as write
    from dotgrad.api.reporting import report as report
    from dotgrad.api.watching import watch as watch
    from dotgrad.base.errors import DotgradError as DotgradError
    from dotgrad.model.checkup import Checkup as Checkup
    from dotgrad.model.diff import Diff as Diff
    from dotgrad.model.diff import Difference as Difference
    from dotgrad.model.findings import Finding as Finding
    from dotgrad.model.graph import Edge as Edge
    from dotgrad.model.graph import Graph as Graph
    from dotgrad.model.hierarchy import Figure as Figure
    from dotgrad.model.inventory import Inventory as Inventory
    from dotgrad.model.node import Node as Node
    from dotgrad.model.ranking import Ranking as Ranking
    from dotgrad.model.report import Report as Report
    from dotgrad.producer.api import capture as capture
    from dotgrad.producer.api import from_tensor as from_tensor
    from dotgrad.transforms.check import check as check
    from dotgrad.transforms.collapse import collapse as collapse
    from dotgrad.transforms.diff import diff as diff
    from dotgrad.transforms.group import group as group
    from dotgrad.transforms.info import info as info
    from dotgrad.transforms.top import top as top
    from dotgrad.writers.exchange import to_networkx as to_networkx
    from dotgrad.writers.exchange import to_pydot as to_pydot

__version__ = "0.2.0"

_NAMES_BY_MODULE = {
    "api.files": ["read", "read_all", "render", "write"],
    "api.reporting": ["report"],
    "api.watching": ["watch"],
    "base.errors": ["DotgradError"],
    "model.checkup": ["Checkup"],
    "model.diff": ["Diff", "Difference"],
    "model.findings": ["Finding"],
    "model.graph": ["Edge", "Graph"],
    "model.hierarchy": ["Figure"],
    "model.inventory": ["Inventory"],
    "model.node": ["Node"],
    "model.ranking": ["Ranking"],
    "model.report": ["Report"],
    "producer.api": ["capture", "from_tensor"],
    "transforms.check": ["check"],
    "transforms.collapse": ["collapse"],
    "transforms.diff": ["diff"],
    "transforms.group": ["group"],
    "transforms.info": ["info"],
    "transforms.top": ["top"],
    "writers.exchange": ["to_networkx", "to_pydot"],
}
__all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)


if not TYPE_CHECKING:  # With this function, a type checker would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _repr_mimebundle_(self: Drawable, include: object = None, exclude: object = None) -> object:
    from dotgrad.api.files import notebook_bundle

    return notebook_bundle(self)


# Set here, since the model may not import the code that draws it.
Drawable._repr_mimebundle_ = _repr_mimebundle_  # type: ignore[attr-defined]
