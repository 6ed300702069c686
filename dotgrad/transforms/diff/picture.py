"""Builds the figure of a diff, and decides which nodes are marked in it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from dotgrad.base.wording import counted
from dotgrad.model.diff import Diff, Pair
from dotgrad.model.flow import forward_graph
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure, Item, Level, Mark
from dotgrad.model.measures import MeasureName
from dotgrad.model.names import CONTAINERS, common_depth, lineage

_CAPTIONED_CHANGES = 8
# These show through the nodes that are added, removed or rewired.
_SEEN_OTHERWISE = ("added", "removed", "rewired", "moved", "unrelated")


def values_figure(result: Diff, level: Level) -> Figure:
    """The second graph, coloured by distance alone, and opened where the values first differ."""
    graph, kinds = _with_distances(result)
    remarks = {b: "first difference" for change in result.changes for b in change.after[-1:]}
    return Figure(
        graph,
        _fold(graph, kinds | remarks),
        remarks=remarks,
        caption=[result.summary, *result.notes],
        level=level,
        measure="distance" if kinds else None,
        before=Figure(result.before, _fold(result.before, {}), level=level),
    )


def _with_distances(result: Diff) -> tuple[Graph, dict[int, Hashable]]:
    """If the values differ: the second graph with its distances, and a mark on those above 0."""
    if result.values is None or result.values.equal:
        return result.after, {}
    distances = result.values.distances
    nodes = [
        node._replace(distance=distances.get(at)) for at, node in enumerate(result.after.nodes)
    ]
    return replace(result.after, nodes=nodes), {b: "differs" for b in distances if distances[b]}


def _fold(graph: Graph, kinds: Mapping[int, Hashable]) -> Sequence[Item]:
    from dotgrad.transforms.collapse import fold  # Text and JSON do without it.

    return fold(graph, kinds)


def changes_figure(remarks: dict[int, str], result: Diff, level: Level) -> Figure:
    """The second graph with the first as its `before`. `remarks` has the settings that changed."""
    before, (after, kinds) = result.before, _with_distances(result)
    measure: MeasureName | None = "distance" if kinds else None
    forward = {a: b for a, b in enumerate(result.partners) if b >= 0}
    backward = {b: a for a, b in forward.items()}
    rewired = list(_rewired(result))
    old = _marks(result, 0, rewired, _neighbours(result.after, result.added, backward))
    new = _marks(result, 1, rewired, _neighbours(before, result.removed, forward))
    # Blocks only fold together if they changed in the same way. A moved layer shows in the wiring.
    moved = [change for change in result.changes if change.kind == "moved"]
    for b in new.keys() - {b for change in moved for b in change.after}:
        if new[b] != "changed":
            kinds[b] = new[b]
        elif b in backward:  # One op stands for a call, however many it takes.
            kinds[b] = remarks.get(b), before.nodes[backward[b]].op
    old_kinds = {a: old[a] for a in old.keys() - {a for change in moved for a in change.before}}
    return Figure(
        after,
        _fold(after, kinds),
        changes=new,
        remarks=remarks,
        caption=_caption(result),
        level=level,
        measure=measure,
        before=Figure(before, _fold(before, old_kinds), changes=old, level=level),
        partners=backward,
    )


def _marks(result: Diff, side: int, rewired: list[Pair], beside_gaps: set[int]) -> dict[int, Mark]:
    marks: dict[int, Mark] = dict.fromkeys(beside_gaps, "rewired")
    marks.update((pair[side], "rewired") for pair in rewired)
    for change in result.changes:
        if change.kind not in _SEEN_OTHERWISE:
            marks.update(dict.fromkeys((change.before, change.after)[side], "changed"))
    for a, b in result.changed:  # Freezing is a change of its own, unless adapters came with it.
        if result.before.nodes[a].status == result.after.nodes[b].status:
            marks[(a, b)[side]] = "changed"
    whole: Mark = "added" if side else "removed"
    return marks | dict.fromkeys(result.added if side else result.removed, whole)


def _rewired(result: Diff) -> Iterator[Pair]:
    """The rewired ops. Where an op only takes another result of one module, that module changed."""
    if not result.rewired:
        return
    before, after = forward_graph(result.before), forward_graph(result.after)
    removed, added = set(result.removed), set(result.added)
    for a, b in result.rewired:
        sources = zip(before.inputs[a], after.inputs[b], strict=False)
        swapped = [(old, new) for old, new in sources if result.partners[old] != new]
        is_elsewhere = swapped and all(
            common_depth(before.nodes[old].module, after.nodes[new].module)
            > common_depth(after.nodes[b].module, after.nodes[new].module)
            for old, new in swapped
        )
        unmarked = [(old, new) for old, new in swapped if old not in removed and new not in added]
        yield from unmarked if is_elsewhere else [(a, b)]


def _neighbours(stored: Graph, missing: Iterable[int], partners: dict[int, int]) -> set[int]:
    """Where the other graph lacks this one's `missing` ops: the partners of their neighbours.

    Only those in the innermost module that both graphs have count, so that the right block is
    marked. For a block that is missing from a list, a layer of the list's owner has the mark.
    """
    if not (gaps := set(missing)):
        return set()
    graph = forward_graph(stored)
    consumers = graph.consumers()
    ops = {graph.nodes[op].module or "": op for op in partners if graph.nodes[op].op}
    shared = {each for module in ops for each in lineage(module)}
    holders = {each for module in (*ops, *graph.classes) for each in lineage(module)[:-1]}
    own = {each.rpartition(".")[0]: op for each, op in ops.items() if each not in holders} | ops
    found: set[int] = set()
    for gap in gaps:
        path = lineage(graph.nodes[gap].module or "")
        around = [each for each in path if each in shared]
        owners = [each for each in around if graph.classes.get(each) not in CONTAINERS]
        is_block = not holders.isdisjoint(path[len(around) :])
        if is_block and around[-1:] != owners[-1:] and own.keys() >= {*owners[-1:]}:
            found.update(partners[own[owner]] for owner in owners[-1:])
            continue
        for other in (*consumers[gap], *(graph.inputs[gap] if around else ())):
            depth = common_depth(graph.nodes[gap].module, graph.nodes[other].module)
            if other in partners and graph.nodes[other].op and depth >= len(around):
                found.add(partners[other])
    return found


def _caption(result: Diff) -> list[str]:
    lines = [result.summary, *[change.text for change in result.changes[:_CAPTIONED_CHANGES]]]
    if len(result.changes) > _CAPTIONED_CHANGES:
        lines.append(f"and {counted(len(result.changes) - _CAPTIONED_CHANGES, 'more change')}")
    return lines + [note for note in result.notes if not note.startswith("after: ")]
