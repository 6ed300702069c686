"""Gathers a graph's parameters, and the ops around them, by module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from dotgrad.base.errors import DotgradError, require_choice
from dotgrad.base.progress import working_on
from dotgrad.layers import Layers, layers_of
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.hierarchy import Block, Figure, Group, Instance, Item, Level
from dotgrad.model.names import common_modules, lineage
from dotgrad.transforms.collapse import fold

_BOXES_ON_A_PAGE = 40


def group(
    graph: Graph, *, level: Level = "layer", depth: int | None = None, collapse: bool = False
) -> Figure:
    """Group parameters by module, with their counts. A tied weight counts once.

    Args:
        level: Whether a box is a `layer` or an `op`.
        depth: How many levels of modules to keep. By default `groups` has them all, and a
            picture has as many as fit on a page.
        collapse: Also fold repeated blocks, and draw the modules as frames around them.
    """
    require_graph(graph, "group")
    require_choice("level", level, get_args(Level))
    if depth is not None and depth < 1:
        raise DotgradError(f"the depth must be 1 or more, not {depth}")
    working_on("grouping by module")
    layers = layers_of(graph)
    owners = {
        index: node.owner if node.name or node.module is not None else None
        for index, node in enumerate(graph.nodes)
        if node.kind == "leaf" or node.is_parameter
    }
    modules: dict[int, str] = {}
    numbers: Counter[str] = Counter()
    for layer in layers:
        module = layers.name(layer)
        # Nameless leaves are called after the layer that uses them, such as `Conv 3`.
        if nameless := [leaf for leaf in layers.parameters(layer) if owners[leaf] is None]:
            numbers[layer.type] += 1
            module = f"{layer.type.replace('.', ' ')} {numbers[layer.type]}"
            owners.update(dict.fromkeys(nameless, module))
        modules.update(dict.fromkeys(layer.ops, module))
        if level == "op" and not nameless:
            modules.update({op: layers.module(op) for op in layer.ops})
    figure = Figure(graph, [], groups=_groups(graph, owners, depth), level=level)
    if collapse:
        figure.items = _framed(layers, fold(graph), modules, depth, level)
    else:
        figure.items = _nested(graph, list(modules.items()))
        figure.depth = (depth or _fitting_depth(figure.items, layers, level)) - 1
    return figure


def _groups(graph: Graph, owners: dict[int, str | None], depth: int | None) -> list[Group]:
    """The group "" has the parameters that are in no module, so the outermost add up to all."""
    members: dict[str, list[int]] = {}
    for leaf, owner in owners.items():
        for module in lineage(owner or "")[:depth] or [""]:
            members.setdefault(module, []).append(leaf)
    return [Group(name, leaves, graph.parameter_count(leaves)) for name, leaves in members.items()]


def _nested(graph: Graph, placed: Sequence[tuple[Item, str]]) -> list[Item]:
    contents: dict[str, list[Item]] = {"": []}
    for item, path in placed:
        outer = ""
        for module in lineage(path) if path not in contents else ():
            if module not in contents:
                contents[module] = []
                instance, title = Instance(module, contents[module]), graph.classes.get(module)
                contents[outer].append(Block("module", module, [instance], title))
            outer = module
        contents[path].append(item)
    return contents[""]


def _framed(
    layers: Layers, items: list[Item], modules: dict[int, str], depth: int | None, level: Level
) -> list[Item]:
    """Folded items inside the modules that hold more than one layer or block."""
    paths = []
    for item in items:
        inside = item.ops() if isinstance(item, Block) else [item]
        own = [op for op in inside if op not in layers.hosts] or inside
        paths.append(common_modules({modules[op] for op in own})[:depth])
    containers = {module for path in set(modules.values()) for module in lineage(path)[:-1]}
    drawn = (path for item, path in zip(items, paths, strict=True) if _has_box(item, layers, level))
    sizes = Counter(module for path in drawn for module in path if module in containers)
    kept = ["".join([module for module in path if sizes[module] > 1][-1:]) for path in paths]
    return _nested(layers.graph, list(zip(items, kept, strict=True)))


def _has_box(item: Item, layers: Layers, level: Level) -> bool:
    return level == "op" or isinstance(item, Block) or layers.layer(item).ops[-1] == item


def _fitting_depth(items: Sequence[Item], layers: Layers, level: Level) -> int:
    """The number of levels of modules that fit on a page."""
    depth, boxes = 1, sum(_has_box(item, layers, level) for item in items)
    while blocks := [item for item in items if isinstance(item, Block)]:
        items = [item for block in blocks for item in block.instances[0].items]
        boxes += sum(_has_box(item, layers, level) for item in items) - len(blocks)
        if boxes > _BOXES_ON_A_PAGE:
            break
        depth += 1
    return depth
