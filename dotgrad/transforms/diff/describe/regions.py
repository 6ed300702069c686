"""Turns each region of structural edits into the sentence that its author would use."""

from __future__ import annotations

from collections.abc import Iterable

from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.diff import Difference
from dotgrad.model.names import sorted_span_name
from dotgrad.transforms.diff.describe import rewiring
from dotgrad.transforms.diff.describe.notes import BY_HAND, FUSED
from dotgrad.transforms.diff.describe.parameters import without_gradient
from dotgrad.transforms.diff.describe.sentences import Lines, Sentence, excerpt, merged
from dotgrad.transforms.diff.describe.unmatched import Unmatched
from dotgrad.transforms.diff.match.edits import EditRegion, Edits
from dotgrad.transforms.diff.places import Location, Places
from dotgrad.transforms.diff.side import Side


def structural_changes(edits: Edits) -> list[Difference]:
    sentences: list[Sentence] = []
    weights: list[Unmatched] = []
    for region in _with_ties_joined(edits):
        lost, gained = Unmatched(edits, region, added=False), Unmatched(edits, region, added=True)
        own = gained if gained.nodes else lost
        is_one_sided = not (region.replaced or (lost.nodes and gained.nodes))
        if is_one_sided and (mask := _mask(edits, region, lost, gained)):
            found = [mask]
        elif is_one_sided and own.is_only_weights:
            weights.append(own)
            continue
        elif region.rewired and not (region.replaced or _has_new_ops(lost, gained)):
            found = [rewiring.describe(edits, region)]
        else:
            sentence = own.describe() if is_one_sided else _replacement(edits, region, lost, gained)
            if sentence.kind not in ("cut", "reconnected"):
                sentence = rewiring.appended(sentence, edits, region, lost.entries, gained.entries)
            found = own.for_each_module(sentence)
        before, after = edits.nodes_of(region)
        sentences += [found[0]._replace(before=before, after=after), *found[1:]]
    classes = edits.old.classes | edits.new.classes if sentences else {}
    return merged(sentences, classes, edits.first.unit) + without_gradient(edits, weights)


def _has_new_ops(lost: Unmatched, gained: Unmatched) -> bool:
    """False if the only unmatched nodes are weights, with the ops that prepare them."""
    has_no_weights = (lost.nodes or gained.nodes) and not (lost.leaves or gained.leaves)
    return bool(lost.steps or gained.steps or has_no_weights)


def _with_ties_joined(edits: Edits) -> list[EditRegion]:
    """The regions, with all that tie or untie weights as one, since that is one edit."""

    def are_leaves(ours: list[int], theirs: list[int]) -> bool:
        nodes = [*[edits.first.nodes[a] for a in ours], *[edits.second.nodes[b] for b in theirs]]
        return {node.kind for node in nodes} == {"leaf"}

    joined: dict[object, EditRegion] = {}
    for number, region in enumerate(edits.regions):
        removed, added, replaced, rewired = region
        is_tie = rewired and not (replaced or (removed and added)) and are_leaves(removed, added)
        exchanges = (edits.exchanged(*pair) for pair in rewired)
        is_tie = is_tie and all(len(x) == len(y) and are_leaves(x, y) for x, y in exchanges)
        key = ("tie", bool(added)) if is_tie else number
        whole = joined.setdefault(key, EditRegion([], [], [], []))
        whole.removed.extend(removed)
        whole.added.extend(added)
        whole.replaced.extend(replaced)
        whole.rewired.extend(rewired)
    return list(joined.values())


def _replacement(edits: Edits, region: EditRegion, lost: Unmatched, gained: Unmatched) -> Sentence:
    old, new = edits.old, edits.new
    # A linear layer without a bias is another op.
    swaps = {(edits.first.tokens[a], edits.second.tokens[b]) for a, b in region.replaced}
    for unmatched, swap in ((lost, ("Addmm", "Mm")), (gained, ("Mm", "Addmm"))):
        if swaps == {swap} and unmatched.leaves == region.removed + region.added != []:
            own, op = unmatched.own, region.replaced[0][unmatched.added]
            lines = excerpt(own.sign, unmatched.leaves, own.line)
            return Sentence(own.verb, f"bias {own.verb}", own.at(op), lines=lines)

    before = sorted([*(lost.steps or lost.nodes), *[a for a, _ in region.replaced]])
    after = sorted([*(gained.steps or gained.nodes), *[b for _, b in region.replaced]])
    names, lines = _distinct_names((old, before), (new, after))
    what, tail = " → ".join(names), ""
    sizes = [each.op_count + len(region.replaced) for each in (lost, gained)]
    if (lost.op_count or gained.op_count) and sizes != [1, 1]:
        tail = f", {sizes[0]:,} → {counted(sizes[1], new.side.unit)}"
    had, has = _masks_exchanged(edits, region)
    if bool(had) != bool(has):
        tail += f"; the attention {'loses its' if had else 'gains a'} mask"
    was, now = _attention_ops(old.side, before), _attention_ops(new.side, after)
    for words, by_hand, fused in ((BY_HAND, now, was), (FUSED, was, now)):
        if "Softmax" in by_hand and "Attention" in fused:
            what, tail = words, f", and may compute something else: {what}{tail}"
            break
    place = new.of(after)
    if place.preposition != "in" and not (edits.renamed or edits.renumbered):
        earlier = old.of(before)  # Its wiring may still imply the module.
        place = earlier if earlier.preposition == "in" else place
    return Sentence("replaced", what, place, tail, lines)


def _distinct_names(*sides: tuple[Places, list[int]]) -> tuple[list[str], Lines]:
    """The shortest names that tell the old nodes from the new ones, and an excerpt of both."""
    for whole in (True, False):
        names = [places.listing(nodes, whole=whole) for places, nodes in sides]
        if names[0] != names[1]:
            break
    old, new = (
        [*dict.fromkeys(filter(None, [x.nodes[op].op for op in nodes]))] for x, nodes in sides
    )
    if names[0] != names[1] or not (old and new) or old == new:
        was, now = (excerpt(places.sign, nodes, places.line) for places, nodes in sides)
        return names, was + now
    stems, raw = [listed([*map(ops.stem, each)]) for each in (old, new)], [listed(old), listed(new)]
    return stems if stems[0] != stems[1] else raw, (("-", raw[0]), ("+", raw[1]))


def _attention_ops(side: Side, nodes: list[int]) -> set[str]:
    inside = (op for op in filter(side.is_op, nodes) if side.layers.layer(op).type == "Attention")
    return set(map(side.family, inside))


def _mask(edits: Edits, region: EditRegion, lost: Unmatched, gained: Unmatched) -> Sentence | None:
    """The sentence for a mask that was added or removed, with the ops that make it."""
    old, new = _masks_exchanged(edits, region)
    unmatched, appliers = (lost, old) if old else (gained, new)
    own, side, others = unmatched.own, unmatched.side, set(unmatched.nodes).difference(appliers)
    if bool(old) == bool(new) or any(map(side.needs_gradient, others)):
        return None
    sources = [x for op in appliers for x in side.inputs[op] if not side.needs_gradient(x)]
    # A mask is called causal if it is cut from a triangle, or has that word in its name.
    nodes = [side.nodes[node] for node in (*others, *sources, *appliers)]
    words = [ops.label(node.op or node.name or "") for node in nodes]
    words += [each.mask or "" for node in nodes for _, each in node.constants]
    is_causal = any(word in ("Tril", "Triu") or "causal" in word for word in words)
    modules = sorted_span_name(own.of([op]).name for op in appliers)
    what = f"{'causal mask' if is_causal else 'mask'} {own.verb}"
    lines = excerpt(own.sign, unmatched.nodes or sources[-1:], own.line)
    return Sentence("masked", what, Location("in", modules, None, "the Attention of "), lines=lines)


def _masks_exchanged(edits: Edits, region: EditRegion) -> tuple[list[int], list[int]]:
    """The ops that apply a mask in only the first graph, and those in only the second."""
    old, new = _masking(edits.first, region.removed), _masking(edits.second, region.added)
    for a, b in (*region.replaced, *region.rewired):
        had, has = _masking(edits.first, [a]), _masking(edits.second, [b])
        if not (had and has):
            old, new = old + had, new + has
    return old, new


def _masking(side: Side, nodes: Iterable[int]) -> list[int]:
    """The ops among these that bring a mask into an attention layer."""

    def takes_mask(op: int) -> bool:
        node, family = side.nodes[op], side.family(op)
        if family == "Attention":
            is_causal = ("is_causal", "True") in node.attrs
            return len(side.inputs[op]) > 3 or bool(node.constants) or is_causal
        if family not in ("MaskedFill", "Where", "Add"):
            return False
        layer = side.layers.layer(op)
        outside = (each for each in side.inputs[op] if each not in layer.ops)
        has_mask = bool(node.constants) or not all(map(side.needs_gradient, outside))
        return layer.type == "Attention" and has_mask

    return list(filter(takes_mask, nodes)) if side.has_flow else []
