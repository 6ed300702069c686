"""Puts a changed block's two forms side by side, with the layers that match on one row.

before        after
LayerNorm
Attention     Attention
Add           Add
              LayerNorm
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from dotgrad.model.hierarchy import Block, Change, Figure, Instance, blocks_in, ops_in
from dotgrad.view.parts import Arrow, Box, Frame, Panel


class Counterparts:
    """Finds what a block of a diff's figure was in the first graph."""

    def __init__(self, figure: Figure, before: Figure) -> None:
        self._partners, self._order = figure.partners, ops_in(before.items)
        self._matched = set(figure.partners.values())
        self._holders: dict[int, list[tuple[Block, int, int]]] = {}
        for block in blocks_in(before.items):
            for index, instance in enumerate(block.instances):
                # Ops that are only written differently have no partner, and so do not count.
                ops = [op for op in ops_in(instance.items) if op in self._matched]
                for op in ops:
                    self._holders.setdefault(op, []).append((block, index, len(ops)))

    def of(self, instance: Instance) -> tuple[Block, int]:
        """The instance with most in common with it; or just its ops, if none is like it."""
        ops = {self._partners[op] for op in ops_in(instance.items) if op in self._partners}
        shared = Counter(holder for op in ops for holder in self._holders.get(op, ()))

        def likeness(holder: tuple[Block, int, int]) -> float:
            return shared[holder] / (len(ops) + holder[2] - shared[holder])

        named = [each for each in shared if each[0].instances[each[1]].name == instance.name]
        best = max((instance.name and named) or shared, key=likeness, default=None)
        if best is not None and ((instance.name and named) or likeness(best) > 1 / 2):
            return best[:2]
        places = [at for at, op in enumerate(self._order) if op in ops] or [0]
        between = self._order[places[0] : places[-1] + 1]
        items = [op for op in between if op in ops or op not in self._matched]
        loose = Instance(instance.name, items, instance.modules)
        return Block("section", instance.name, [loose]), 0


def side_by_side(old: Panel, new: Panel, partners: Mapping[int, int]) -> Panel:
    """Returns just `new` if all that differs is inside its blocks. Neither may have frames."""
    twins = _twins(old, new, partners)
    _mark_arrows(new.arrows, old.arrows, twins, "added")
    _mark_arrows(old.arrows, new.arrows, {one: other for other, one in twins.items()}, "removed")
    boxes, arrows = [*old.boxes(), *new.boxes()], [*old.arrows, *new.arrows]
    own = (box for box in boxes if box.change and (box.role, box.change) != ("block", "changed"))
    if not (old.contents and new.contents) or not (any(own) or any(it.change for it in arrows)):
        return new
    rows = _rows(old, new, twins)
    rewired = {box for arrow in arrows if arrow.change for box in (arrow.source, arrow.target)}
    for box, twin in twins.items():
        if rows[box] != rows[twin] and box in rewired:  # It has moved.
            box.change, twin.change = box.change or "changed", twin.change or "changed"
    for arrow in arrows:
        arrow.span = max(rows[arrow.target] - rows[arrow.source], 0) or None
    for box in old.boxes():  # They stand for nothing in the figure's own graph.
        box.nodes, box.block = (), None
    sides = [Frame(name, "", each.contents) for name, each in (("before", old), ("after", new))]
    pair = replace(new, contents=[*sides], arrows=arrows, second_path=old.path)
    row = rows.__getitem__
    upper, lower = sorted([min(old.boxes(), key=row), min(new.boxes(), key=row)], key=row)
    if rows[upper] < rows[lower]:
        pair.ties = [Arrow(upper, lower, span=rows[lower] - rows[upper])]
    return pair


def _twins(old: Panel, new: Panel, partners: Mapping[int, int]) -> dict[Box, Box]:
    """For each box of `new`, the one of `old` with most of its partners, or else with its name."""
    home = {node: box for box in old.boxes() for node in box.nodes}
    twins: dict[Box, Box] = {}
    for box in new.boxes():
        votes = Counter(home[partners[node]] for node in box.nodes if partners.get(node) in home)
        twins.update((box, each) for each, _ in votes.most_common(1) if each not in twins.values())
    for are_outputs in (False, True):
        ours, theirs = _ports(old, are_outputs), _ports(new, are_outputs)
        by_name = {box.title: box for box in ours}
        if len(by_name) == len(ours) and by_name.keys() >= {box.title for box in theirs}:
            ours = [by_name[box.title] for box in theirs]
        twins.update(zip(theirs, ours, strict=False))
    return twins


def _ports(panel: Panel, are_outputs: bool) -> list[Box]:
    ends = {arrow.target if are_outputs else arrow.source for arrow in panel.arrows}
    return [box for box in panel.boxes() if box.role == "port" and box in ends]


def _mark_arrows(
    arrows: list[Arrow], others: list[Arrow], twins: Mapping[Box, Box], change: Change
) -> None:
    """Mark an arrow if the other side has both its ends but no edge, even through a new box."""
    present = {(arrow.source, arrow.target) for arrow in others}
    matched = set(twins.values())
    detours = {arrow.target for arrow in others if arrow.source not in matched}
    for arrow in arrows:
        source, target = twins.get(arrow.source), twins.get(arrow.target)
        is_new = source and target and (source, target) not in present and target not in detours
        if is_new or change in (arrow.source.change, arrow.target.change):
            arrow.change = change


def _rows(old: Panel, new: Panel, twins: Mapping[Box, Box]) -> dict[Box, int]:
    """Twins share a row, as far as both sides have them in the same order."""
    from difflib import SequenceMatcher  # Only a diff needs it.

    ours, theirs = list(old.boxes()), list(new.boxes())
    matcher = SequenceMatcher(None, ours, [twins.get(box, box) for box in theirs], autojunk=False)
    groups: list[tuple[Box, ...]] = []
    for kind, start, stop, first, last in matcher.get_opcodes():
        left, right = ours[start:stop], theirs[first:last]
        groups += zip(left, right, strict=True) if kind == "equal" else zip(left + right)
    sources: dict[Box, list[Box]] = {box: [] for box in (*ours, *theirs)}
    targets: dict[Box, list[Box]] = {box: [] for box in sources}
    for arrow in (*old.arrows, *new.arrows):
        sources[arrow.target].append(arrow.source)
        targets[arrow.source].append(arrow.target)
    rows: dict[Box, int] = {}
    for group in groups:
        above = (rows[each] for box in group for each in sources[box] if each in rows)
        rows.update(dict.fromkeys(group, max(above, default=-1) + 1))
    for group in reversed(groups):  # A side input stands just above its first user.
        below = min((rows[each] for box in group for each in targets[box]), default=0)
        rows.update(dict.fromkeys(group, max(rows[group[0]], below - 1)))
    return rows
