"""Lays the first graph over the second, for one picture of both."""

from __future__ import annotations

from dataclasses import replace

from dotgrad.base.wording import clipped, counted, shape_text
from dotgrad.model.builder import renumbered, walk_order
from dotgrad.model.diff import Diff, Merged
from dotgrad.model.flow import forward_graph, stored_graph
from dotgrad.model.graph import PLAIN_EDGE, EdgeDetail
from dotgrad.model.hierarchy import Change, Figure, Mark
from dotgrad.transforms.diff.describe.places import Places
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.facts import attribute_changes
from dotgrad.transforms.diff.side import Side

_CAPTIONED_CHANGES = 8
_CHANGED: Mark = "changed"


def merge(edits: Edits, result: Diff) -> Merged:
    from dotgrad.transforms.collapse import fold  # Text and JSON do without it.

    overlay = _Overlay(edits, result)
    graph = overlay.graph
    distances = result.values.distances if result.values and not result.values.equal else {}
    for node, distance in distances.items():
        graph.nodes[node] = graph.nodes[node]._replace(distance=distance)
    order = list(range(len(graph.nodes))) if graph.scopes else walk_order(graph)
    new = {old: index for index, old in enumerate(order)}
    unbranched = replace(
        graph,
        inputs=[overlay.spliced.get(*row) for row in enumerate(graph.inputs)],
        details={edge: at for edge, at in graph.details.items() if edge[0] not in overlay.spliced},
    )
    graph, unbranched = (
        renumbered(stored_graph(each, overlay.forward), order) for each in (graph, unbranched)
    )
    changes = {new[node]: change for node, change in overlay.changes.items()}
    departing = {new[node]: "departs" for node, distance in distances.items() if distance}
    figure = Figure(
        graph,
        fold(unbranched, departing | changes, "layer"),
        changes=changes,
        edge_changes={(new[node], at): kind for (node, at), kind in overlay.edge_changes.items()},
        remarks={new[node]: remark for node, remark in overlay.remarks.items()},
        caption=_caption(result),
        level="layer",
        measure="distance" if distances else None,
    )
    places = []
    for change in result.changes:
        nodes = {*change.after, *[overlay.position[a] for a in change.before]} - {-1}
        places.append(tuple(sorted(new[node] for node in nodes)))
    return Merged(figure, places)


def _caption(result: Diff) -> list[str]:
    lines = [result.summary, *[change.text for change in result.changes[:_CAPTIONED_CHANGES]]]
    if len(result.changes) > _CAPTIONED_CHANGES:
        lines.append(f"and {counted(len(result.changes) - _CAPTIONED_CHANGES, 'more change')}")
    return lines + [note for note in result.notes if not note.startswith("after: ")]


class _Overlay:
    """The second graph, followed by the nodes that only the first has.

    Attributes:
        position: For each node of the first graph, where it is in `graph`, or -1.
        spliced: The old inputs of ops behind removed ones. With both the old and the new, the
            block that holds such an op would no longer fold like its fellows.
    """

    def __init__(self, edits: Edits, result: Diff) -> None:
        first, second = edits.first, edits.second
        self.edits, self.before = edits, forward_graph(first.file)
        self.after = after = forward_graph(second.file)
        self.graph = replace(
            after,
            nodes=list(after.nodes),
            inputs=list(after.inputs),
            details=dict(after.details),
            outputs=list(after.outputs),
            classes=self.before.classes | after.classes,
            scopes={} if result.removed else after.scopes,
        )
        self.changes: dict[int, Mark] = dict.fromkeys(result.added, "added")
        self.edge_changes: dict[tuple[int, int], Change] = {
            (b, at): "added" for b in result.added for at in range(len(after.inputs[b]))
        }
        self.remarks: dict[int, str] = {}
        self.spliced: dict[int, tuple[int, ...]] = {}
        self.position = list(result.partners)
        for host, parts in edits.first.absorbed.items():
            for part in parts:
                if self.position[part] < 0 and part not in first.explained:
                    self.position[part] = self.position[host]
        self._feeding_new_ops = {source for b in result.added for source in after.inputs[b]}
        self._put_back(result.removed)
        for a, b in edits.rewired:
            self._rewire(a, b)
        self.forward = {b for b, node in enumerate(second.file.nodes) if node.kind == "forward"}
        self.forward |= {
            self.position[a] for a in result.removed if first.file.nodes[a].kind == "forward"
        }
        old = Places(edits.first)
        # The sentence about adapters says that the rest is frozen, so that needs no marks.
        untold = {b for _, b in edits.restated}.difference(*[each.after for each in result.changes])
        for a, b in (pair for pair in result.changed if pair[1] not in untold):
            self.changes[b] = "changed"
            if after.nodes[b].status and not (second.present[b] or self.before.nodes[a].status):
                # It keeps its old edges here, so it is drawn in its op, whose remark tells all.
                self.graph.nodes[b] = self.before.nodes[a]
                continue
            self.remarks[b] = clipped(f"was {_old_facts(old, a, edits.second, b)}", 60)
        for change in result.changes:
            if change.kind in ("gradient", "respelled", "routed", "values"):
                self.changes = dict.fromkeys(change.after, _CHANGED) | self.changes
        for (_, b), _, is_new, _ in edits.stops:
            self.changes.setdefault(b, _CHANGED)
            self.remarks[b] = f"an input {'lost' if is_new else 'regained'} its gradient"

    def _put_back(self, removed: list[int]) -> None:
        graph = self.graph
        for a in removed:
            self.position[a] = len(graph.nodes)
            self.changes[len(graph.nodes)] = "removed"
            graph.nodes.append(self.before.nodes[a])
            graph.inputs.append(())
        for a in removed:
            for at, source in enumerate(self.before.inputs[a]):
                detail = self.before.details.get((a, at), PLAIN_EDGE)
                self._add_removed_edge(source, self.position[a], detail)
        gone = set(removed)
        graph.outputs += [self.position[a] for a in self.before.outputs if a in gone]

    def _add_removed_edge(self, source: int, target: int, old: EdgeDetail) -> None:
        graph = self.graph
        if self.position[source] < 0:
            return
        at = len(graph.inputs[target])
        last_slot = graph.details.get((target, at - 1), PLAIN_EDGE).slot
        detail = EdgeDetail(last_slot and last_slot + 1, old.inferred, forward=old.forward)
        if detail != PLAIN_EDGE:
            graph.details[target, at] = detail
        self.edge_changes[target, at] = "removed"
        graph.inputs[target] += (self.position[source],)

    def _rewire(self, a: int, b: int) -> None:
        lost, gained = self.edits.exchanged(a, b)
        second = self.edits.second
        for target in second.with_parts([b]):
            for at, source in enumerate(self.after.inputs[target]):
                if source in gained or not (lost or gained):
                    self.edge_changes[target, at] = "added" if gained else "changed"
        first, gone = self.edits.first, [x for x in lost if self.edits.forward[x] < 0]
        if gone and gone == lost and len(gained) <= len(lost) and b not in second.absorbed:
            self.spliced[b] = tuple(self.position[source] for source in first.inputs[a])
        if gone and not gained and all(x in first.layers.weights.carried for x in lost):
            self.remarks[b] = "no gradient for its weight" + "s" * (len(lost) > 1)
        # Where new ops were spliced into an edge, they say it better than that edge would.
        is_insertion = any(self.edits.backward[x] < 0 for x in gained)
        for source in lost:
            if not (is_insertion and self.position[source] in self._feeding_new_ops):
                detail = first.details.get((a, first.inputs[a].index(source)), PLAIN_EDGE)
                self._add_removed_edge(source, b, detail)
        if not (gone or is_insertion):  # Otherwise the added or removed op is marked.
            self.changes[b] = "rewired"


def _old_facts(old: Places, a: int, new: Side, b: int) -> str:
    ours, theirs = old.side.graph.nodes[a], new.graph.nodes[b]
    facts = []
    if ours.op != theirs.op or (ours.name != theirs.name and ours.name and theirs.name):
        facts.append(old.label(a))
    if ours.shape != theirs.shape and ours.shape is not None and theirs.shape is not None:
        facts.append(shape_text(ours.shape))
    if ours.status != theirs.status:
        facts.append(ours.status or "trained")
    for change in attribute_changes(old.side, a, new, b):
        text, arrow, _ = change.text.partition(" → ")
        facts.append(text if arrow else f"{change.name} {change.old}")
    return ", ".join(facts) or old.label(a)
