"""Gathers a graph's parameters, and the ops around them, by module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dotgrad import ops
from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph, require_graph
from dotgrad.model.hierarchy import Block, Figure, Group, Instance, Item
from dotgrad.model.names import common_modules, lineage
from dotgrad.progress import working_on
from dotgrad.structure.membership import is_preparation, modules_by_parameter, modules_by_structure
from dotgrad.structure.order import Line, linearise
from dotgrad.transforms.collapse import fold

_BOXES_ON_A_PAGE = 40


def group(graph: Graph, *, depth: int | None = None, collapse: bool = False) -> Figure:
    """Group parameters by module, with their counts. A tied weight counts once.

    Args:
        depth: How many levels of modules to keep. By default `groups` has them all, and a
            picture has as many as fit on a page.
        collapse: Also fold repeated blocks, and draw the modules as frames around them.
    """
    require_graph(graph, "group")
    if depth is not None and depth < 1:
        raise DotgradError(f"the depth of a grouping is 1 or more, not {depth}")
    working_on("grouping by module")
    line = linearise(graph)
    known = modules_by_parameter(graph, line)
    inferred = modules_by_structure(graph, line, known) if any(known.values()) else {}
    owners = {
        index: node.owner if node.name or node.module is not None else None
        for index, node in enumerate(graph.nodes)
        if node.kind == "leaf" or node.is_parameter
    }
    users = _name_by_user(graph, line, owners)
    modules = known | inferred
    figure = Figure(graph, [], groups=_groups(graph, owners, depth), inferred=set(inferred))
    figure.modules = {op: path for op, path in modules.items() if graph.nodes[op].module is None}
    if collapse:
        figure.items = _framed(graph, fold(graph), modules, depth)
    else:
        figure.items = _nested(
            graph, [(op, users.get(op) or modules.get(op, "")) for op in line.ops]
        )
        figure.depth = (depth or _fitting_depth(figure.items)) - 1
    return figure


def _name_by_user(graph: Graph, line: Line, owners: dict[int, str | None]) -> dict[int, str]:
    """Give nameless leaves the name of their op, such as `Conv 3`. Returns those ops' groups."""
    waiting: dict[int, list[int]] = {}
    numbers: Counter[str] = Counter()
    groups: dict[int, str] = {}
    for op in line.ops:
        found = [each for source in graph.inputs[op] for each in waiting.get(source, [source])]
        leaves = [each for each in found if each in owners and owners[each] is None]
        if leaves and is_preparation(graph, op):
            waiting[op] = leaves
        elif leaves:
            label = ops.label(graph.nodes[op].op or "").replace(".", " ")
            numbers[label] += 1
            name = f"{label} {numbers[label]}"
            owners.update(dict.fromkeys(leaves, name))
            groups.update(dict.fromkeys([op, *(s for s in graph.inputs[op] if s in waiting)], name))
    return groups


def _groups(graph: Graph, owners: dict[int, str | None], depth: int | None) -> list[Group]:
    """The group "" holds only what no module does, so the outermost groups add up to the total."""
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
                instances = [Instance(module, contents[module])]
                contents[outer].append(
                    Block("module", module, instances, graph.classes.get(module))
                )
            outer = module
        contents[path].append(item)
    return contents[""]


def _framed(
    graph: Graph, items: list[Item], modules: dict[int, str], depth: int | None
) -> list[Item]:
    """Folded items inside the modules that hold more than one layer or block."""
    paths = []
    for item in items:
        inside = item.ops() if isinstance(item, Block) else [item]
        paths.append(common_modules({modules.get(op, "") for op in inside})[:depth])
    containers = {module for path in set(modules.values()) for module in lineage(path)[:-1]}
    sizes = Counter(module for path in paths for module in path if module in containers)
    kept = ["".join([module for module in path if sizes[module] > 1][-1:]) for path in paths]
    return _nested(graph, list(zip(items, kept, strict=True)))


def _fitting_depth(items: Sequence[Item]) -> int:
    depth, boxes = 1, len(items)
    while blocks := [item for item in items if isinstance(item, Block)]:
        items = [item for block in blocks for item in block.instances[0].items]
        boxes += len(items) - len(blocks)
        if boxes > _BOXES_ON_A_PAGE:
            break
        depth += 1
    return depth
