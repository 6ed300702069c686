"""Decides which new names are a change. A wrapper's prefix and most new numbers are not."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from dotgrad.model.diff import Pair
from dotgrad.model.graph import Graph
from dotgrad.model.names import (
    WRAPPER_ATTRIBUTES,
    common_module,
    lineage,
    numbers_in,
    without_digits,
    without_indices,
)
from dotgrad.model.node import Node
from dotgrad.transforms.diff.side import Side

# The names that inputs get where a wrapper takes `*args`.
_POSITIONAL = re.compile("input[0-9]*")


def without_wrappers(old: Graph, new: Graph) -> tuple[Graph, Graph, str]:
    """Both graphs without the names of wrappers, and the prefix that one of them had, if any."""
    old, new = _without_torch_wrappers(old), _without_torch_wrappers(new)
    ours, theirs = parameter_names(old), parameter_names(new)
    prefixes = _prefix(ours, theirs), _prefix(theirs, ours)
    return _without_prefix(old, prefixes[0]), _without_prefix(new, prefixes[1]), max(prefixes)


def _without_torch_wrappers(graph: Graph) -> Graph:
    """Exports leave out names such as `_orig_mod`, but a torchviz file has them."""

    def unwrapped(path: str) -> str:
        return ".".join(part for part in path.split(".") if part not in WRAPPER_ATTRIBUTES)

    paths = ".".join(graph.classes or parameter_names(graph))
    return graph if unwrapped(paths) == paths else with_paths(graph, unwrapped)


def _prefix(names: set[str], others: set[str]) -> str:
    """The module that holds all of `names`, and has the `others` directly inside it."""
    if not names or not others or not names.isdisjoint(others):
        return ""

    def shared(prefix: str) -> int:
        return len(others.intersection(name[len(prefix) + 1 :] for name in names))

    holder = common_module(name.rpartition(".")[0] for name in names)
    return max(filter(shared, lineage(holder)), key=shared, default="")


def _without_prefix(graph: Graph, prefix: str) -> Graph:
    if not (holders := lineage(prefix)):
        return graph
    return with_paths(graph, lambda x: "" if x in holders else x.removeprefix(f"{prefix}."))


def parameter_names(graph: Graph) -> set[str]:
    return {node.name for node in graph.nodes if node.name and node.is_parameter}


def with_paths(graph: Graph, rename: Callable[[str], str]) -> Graph:
    """The graph with other names for its modules and tensors."""

    def renamed(node: Node) -> Node:
        name, *aliases = dict.fromkeys(one and rename(one) for one in (node.name, *node.aliases))
        module = node.module and rename(node.module)
        return node._replace(name=name, module=module, aliases=tuple(filter(None, aliases)))

    # A wrapper comes before the module in it, so that module's class is the one that stays.
    classes = {rename(path): name for path, name in graph.classes.items()}
    return replace(graph, nodes=[*map(renamed, graph.nodes)], classes=classes)


def renamed_among(first: Side, second: Side, tensors: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The matched tensors that have another name, and those that only have another number.

    A new number is not a change while the order holds: `layers.3` and `layers.4` may become 4 and
    5, but not 4 and 3. `fc2` may become `fc3` only if an `fc` was added or removed. And where both
    graphs list the same names, another number means that another layer ran.
    """
    pairs = [(first.nodes[a].name, second.nodes[b].name, (a, b)) for a, b in tensors]
    named = [(old, new, pair) for old, new, pair in pairs if old and new]
    if all(old == new for old, new, _ in named):
        return [], []
    old_counts, new_counts = (
        Counter(without_digits(side.nodes[x].name or "") for x in side.tensors if side.present[x])
        for side in (first, second)
    )

    def pattern(name: str) -> str:
        bare = without_digits(name)
        return without_indices(name) if old_counts[bare] == new_counts[bare] else bare

    renamed, renumbered = list[Pair](), list[Pair]()
    series: dict[str, list[tuple[tuple[int, ...], tuple[int, ...], Pair]]] = {}
    has_same_names = first.names == second.names
    for old, new, pair in named:
        node = first.nodes[pair[0]]
        if node.role == "input" and len({not _POSITIONAL.fullmatch(x) for x in (old, new)}) > 1:
            continue
        if pattern(old) != pattern(new) or (node.kind == "leaf" and has_same_names and old != new):
            renamed.append(pair)
        elif node.kind == "leaf":
            series.setdefault(pattern(old), []).append((numbers_in(old), numbers_in(new), pair))
    for members in series.values():
        in_order = sorted(numbers for _, numbers, _ in members)
        for (old_numbers, numbers, pair), expected in zip(sorted(members), in_order, strict=True):
            if numbers != old_numbers:
                (renumbered if numbers == expected else renamed).append(pair)
    return sorted(renamed), sorted(renumbered)


def changed_part(old: str, new: str) -> tuple[str, str]:
    """
    >>> changed_part("net.attn.q.weight", "net.attention.q.weight")
    ('attn', 'attention')
    """
    was, now = old.split("."), new.split(".")
    for end in (0, -1):
        while was and now and was[end] == now[end]:
            del was[end], now[end]
    return ".".join(was), ".".join(now)
