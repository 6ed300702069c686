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
    from dotgrad.api.files import read, read_all, render, write
    from dotgrad.api.reporting import report
    from dotgrad.api.watching import watch
    from dotgrad.base.errors import DotgradError
    from dotgrad.model.checkup import Checkup
    from dotgrad.model.diff import Diff, Difference
    from dotgrad.model.findings import Finding
    from dotgrad.model.graph import Edge, Graph
    from dotgrad.model.hierarchy import Figure
    from dotgrad.model.inventory import Inventory
    from dotgrad.model.node import Node
    from dotgrad.model.ranking import Ranking
    from dotgrad.model.report import Report
    from dotgrad.producer.api import capture, from_tensor
    from dotgrad.transforms.check import check
    from dotgrad.transforms.collapse import collapse
    from dotgrad.transforms.diff import diff
    from dotgrad.transforms.group import group
    from dotgrad.transforms.info import info
    from dotgrad.transforms.top import top
    from dotgrad.writers.exchange import to_networkx, to_pydot

__version__ = "0.1.0"

__all__ = [
    "Checkup",
    "Diff",
    "Difference",
    "DotgradError",
    "Edge",
    "Figure",
    "Finding",
    "Graph",
    "Inventory",
    "Node",
    "Ranking",
    "Report",
    "capture",
    "check",
    "collapse",
    "diff",
    "from_tensor",
    "group",
    "info",
    "read",
    "read_all",
    "render",
    "report",
    "to_networkx",
    "to_pydot",
    "top",
    "watch",
    "write",
]

_HOMES = {
    "Checkup": "model.checkup",
    "Diff": "model.diff",
    "Difference": "model.diff",
    "DotgradError": "base.errors",
    "Edge": "model.graph",
    "Figure": "model.hierarchy",
    "Finding": "model.findings",
    "Graph": "model.graph",
    "Inventory": "model.inventory",
    "Node": "model.node",
    "Ranking": "model.ranking",
    "Report": "model.report",
    "capture": "producer.api",
    "check": "transforms.check",
    "collapse": "transforms.collapse",
    "diff": "transforms.diff",
    "from_tensor": "producer.api",
    "group": "transforms.group",
    "info": "transforms.info",
    "read": "api.files",
    "read_all": "api.files",
    "render": "api.files",
    "report": "api.reporting",
    "to_networkx": "writers.exchange",
    "to_pydot": "writers.exchange",
    "top": "transforms.top",
    "watch": "api.watching",
    "write": "api.files",
}


if not TYPE_CHECKING:  # A type checker would take it to allow any name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _repr_mimebundle_(self: Drawable, include: object = None, exclude: object = None) -> object:
    from dotgrad.api.files import notebook_bundle

    return notebook_bundle(self)


# Set here, since the model may not import the code that draws it.
Drawable._repr_mimebundle_ = _repr_mimebundle_  # type: ignore[attr-defined]
