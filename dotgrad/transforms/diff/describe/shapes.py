"""Describes new shapes, together with the change that caused them where there is one."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.groups import grouped
from dotgrad.base.wording import counted, listed, shape_text
from dotgrad.model import ops
from dotgrad.model.diff import Difference
from dotgrad.model.names import sorted_span_name
from dotgrad.model.node import Shape
from dotgrad.structure.disjoint_sets import DisjointSets
from dotgrad.transforms.diff.describe.sentences import of_pairs, pair_lines
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.search import MOST_KINDS
from dotgrad.transforms.diff.places import Places

# How many ops before a new shape are searched for its cause.
_CAUSE_DISTANCE = 4


def with_shape_changes(edits: Edits, others: list[Difference]) -> list[Difference]:
    """Adds the changes of shape to `others`, each in the sentence of its cause if it has one.

    Any change can give results a new shape. Only a changed concatenation explains that of weights.
    """
    old, new, changes = edits.first.nodes, edits.second.nodes, list(others)
    causes = {op: index for index, change in enumerate(others) for op in change.after}

    def changes_concat(change: Difference) -> bool:
        nodes = [*[old[a] for a in change.before], *[new[b] for b in change.after]]
        return change.kind in ("added", "removed") and any(ops.is_concat(n.op or "") for n in nodes)

    for shape in _shape_changes(edits):
        is_of_results = all(new[b].kind in ("op", "output") for b in shape.after)
        op = min(map(edits.new.user_of, shape.after))
        for _ in range(_CAUSE_DISTANCE):
            if op in causes and (is_of_results or changes_concat(others[causes[op]])):
                cause = changes[causes[op]]
                changes[causes[op]] = cause._replace(
                    text=f"{cause.text}; so {shape.text}",
                    before=cause.before + shape.before,
                    after=cause.after + shape.after,
                )
                break
            op = next(iter(edits.second.data_inputs(op)), op)
        else:
            changes.append(shape)
    return changes


def _shape_changes(edits: Edits) -> Iterator[Difference]:
    """One sentence for all the nodes that share a change of size, such as 1000 → 100."""
    old, new, groups = edits.old, edits.new, DisjointSets()
    sizes = {
        b: _resized(old.nodes[a].shape or (), new.nodes[b].shape or ()) for a, b in edits.reshaped
    }
    for b, changes in sizes.items():
        # The result of an op changes with its weights, and with its inputs.
        sources = [sizes[source][0] for source in edits.second.inputs[b] if source in sizes]
        groups.join(changes[0], changes[1:] + sources)
    found = grouped(edits.reshaped, lambda pair: groups.find(sizes[pair[1]][0]))
    for group in found.values() if len(found) <= MOST_KINDS else [edits.reshaped]:
        pairs = sorted(group, key=lambda pair: edits.second.is_op(pair[1]))
        changes = list(dict.fromkeys(change for _, b in pairs for change in sizes[b]))
        where, subject = _subject(new, [b for _, b in pairs])
        text = f"{subject} changed shape: {listed(changes)}"
        yield of_pairs("shape", where, text, pairs, pair_lines(pairs, old.line, new.line))


def _resized(old: Shape, new: Shape) -> list[str]:
    if len(old) != len(new):
        return [f"{shape_text(old)} → {shape_text(new)}"]
    pairs = zip(old, new, strict=True)
    return [f"{was} → {now}" for was, now in pairs if was != now and None not in (was, now)]


def _subject(new: Places, nodes: list[int]) -> tuple[str, str]:
    """The place of nodes that changed shape, and all of them as the subject of a sentence."""
    tensors = [node for node in nodes if new.nodes[node].kind not in ("op", "output")]
    steps = list(filter(new.side.is_op, nodes))
    where, parts = "the output", []
    if tensors:
        owners = {new.nodes[node].owner or "" for node in tensors}
        inside = [(owner, leaf) for owner in owners for leaf in new.parameters.get(owner, ())]
        names = new.covering([*tensors, *[x for at, x in inside if new.nodes[x].owner == at]])[0]
        where = sorted_span_name(names)
        parts = [where if len(names) < 4 else f"{counted(len(tensors), 'tensor')} ({where})"]
    elif steps:
        place = new.of(steps[:1])
        where = place.name
        parts = [
            f"{len(steps):,} results, the first {place}," if steps[1:] else f"a result {place}"
        ]
    if outputs := len(nodes) - len(tensors) - len(steps):
        parts.append("the output" if outputs == 1 else f"{outputs} outputs")
    return where, " and ".join(parts)
