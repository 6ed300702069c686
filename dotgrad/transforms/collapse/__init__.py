"""Folds a graph's repeated blocks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, get_args

from dotgrad.base.collector import collector_paused
from dotgrad.base.errors import require_choice
from dotgrad.base.progress import working_on
from dotgrad.layers import Layers, layers_of
from dotgrad.layers.wiring import users_of
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.hierarchy import Figure, Item, Level, Params
from dotgrad.transforms.collapse.controls import ControlOptions, controlled

if TYPE_CHECKING:
    from typing_extensions import Unpack


@collector_paused()
def collapse(
    graph: Graph,
    *,
    level: Level = "layer",
    depth: int | None = None,
    open: str | Iterable[str] = (),
    params: Params = "inline",
    **controls: Unpack[ControlOptions],
) -> Figure:
    """Find the repeated blocks of a graph. Every instance is checked against its template.

    Args:
        level: Whether a box is a `layer` or an `op`.
        depth: How many levels of block bodies to draw. 0 is the spine alone. By default they are
            all drawn, or at the level of layers as many as fit on a page.
        open: Globs for instances to draw in place, such as `layer3.*`.
        params: Draw parameters `inline` in their op, as one box for each `module`, or as `nodes`.
        controls: `focus` is a glob for the one module to draw. `close` has globs for modules to
            draw as one box, and `hide` for layer types or modules to leave out. `rename` maps old
            names to new ones, and `dim` names sizes, as in `{"B": 2}`. `legend=False` drops that.
    """
    require_graph(graph, "collapse")
    require_choice("level", level, get_args(Level))
    require_choice("params", params, get_args(Params))
    globs = (open,) if isinstance(open, str) else tuple(open)
    items, chosen = controlled(layers_of(graph), partial(fold, graph), **controls)
    return Figure(graph, items, depth, globs, params, level=level, controls=chosen)


def fold(graph: Graph, marks: Mapping[int, Hashable] | None = None) -> list[Item]:
    """The graph's ops in blocks. Ops with different `marks` count as different ops."""
    working_on("finding repeated blocks")
    layers = layers_of(graph)
    marks = _marks_by_layer(layers, marks or {})
    # A command needs only one of the two searches, so only that is imported.
    if layers.has_modules:
        from dotgrad.transforms.collapse.modules import module_hierarchy

        return module_hierarchy(layers, marks)
    from dotgrad.transforms.collapse.assembly import sequence_hierarchy

    return sequence_hierarchy(layers, marks)


def _marks_by_layer(layers: Layers, marks: Mapping[int, Hashable]) -> dict[int, Hashable]:
    """By a layer's id, the marks of its ops and of the tensors that they take."""
    graph = layers.graph
    tensors = {node for node in marks if graph.nodes[node].kind != "op"}
    combined: dict[int, set[Hashable]] = {}
    for op in (marks.keys() - tensors).union(users_of(tensors, graph.inputs)):
        marked = [op] * (op in marks) + [each for each in graph.inputs[op] if each in tensors]
        combined.setdefault(layers.layer(op).ops[-1], set()).update(map(marks.__getitem__, marked))
    return {op: frozenset(held) for op, held in combined.items()}
