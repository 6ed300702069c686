"""Describes ops that both graphs have, but with other inputs: moves, swaps and tied weights."""

from __future__ import annotations

from functools import partial

from dotgrad.base.wording import counted, listed
from dotgrad.model.diff import Pair
from dotgrad.model.names import common_module, sorted_span_name
from dotgrad.transforms.diff.describe.sentences import Lines, Sentence, pair_lines
from dotgrad.transforms.diff.match.edits import EditRegion, Edits
from dotgrad.transforms.diff.places import Location, Places


def describe(edits: Edits, region: EditRegion) -> Sentence:
    """The sentence for a region in which no op was added, removed or replaced."""
    rewired, (a, b) = region.rewired, region.rewired[0]
    lost, gained = edits.exchanged(a, b)
    if (lost or gained) and not edits.first.is_computation:
        verb = "rewired" if lost and gained else "removed" if lost else "added"
        source = edits.new.counted(gained[0]) if gained else edits.old.counted(lost[0])
        found = Sentence(
            "rewired", f"edge {verb} from {source}", Location("to", edits.new.counted(b))
        )
    elif move := _flips(edits, rewired) or _move(edits, rewired):
        found = move
    elif not (lost or gained):
        return _same_inputs(edits, rewired)
    elif lost and gained and all(edits.first.nodes[x].is_parameter for x in lost):
        found = _other_weights(edits, region)
    else:
        found = _other_inputs(edits, rewired, lost, gained)
    return found._replace(lines=_lines(edits, rewired))


def appended(
    sentence: Sentence,
    edits: Edits,
    region: EditRegion,
    old_entries: list[int],
    new_entries: list[int],
) -> Sentence:
    """Adds to the sentence any rewiring that the added or removed nodes do not explain."""
    passed_on = {edits.backward[b] for b in new_entries}
    passed_back = {edits.forward[a] for a in old_entries}
    others = []
    for pair in region.rewired:
        lost, gained = edits.exchanged(*pair)
        if (
            any(edits.forward[x] >= 0 and x not in passed_on for x in lost)
            or any(edits.backward[x] >= 0 and x not in passed_back for x in gained)
            or not (lost or gained)
        ):
            others.append(pair)
    if not others:
        return sentence
    rest = f"{counted(len(others), edits.first.unit)} rewired"
    if len(others) > 2 and (moved := _moved(edits, region.rewired)):
        rest = f"{edits.new.listing(sorted(b for _, b in moved))} moved"
    lines = sentence.lines + _lines(edits, others)
    return sentence._replace(tail=f"{sentence.tail}, and {rest}", lines=lines)


def _other_inputs(
    edits: Edits, rewired: list[Pair], lost: list[int], gained: list[int]
) -> Sentence:
    """`lost` and `gained` are the inputs that the first of the ops exchanged."""
    place = edits.new.of([b for _, b in rewired])
    was = listed([*map(edits.old.title, lost[:9])])
    now = listed([*map(edits.new.title, gained[:9])])
    back = [edits.backward[b] for b in gained], [edits.forward[a] for a in lost]
    if len(rewired) == 2 and len(lost) == len(gained) == 1 and edits.exchanged(*rewired[1]) == back:
        was, now = (name.removeprefix(f"{place.name}.") for name in (was, now))
        return Sentence("swapped", f"{was} and {now} swapped places", place)
    what = f"input of {edits.new.label(rewired[0][1])}"
    what += f" and {counted(len(rewired) - 1, 'more op')}" if len(rewired) > 1 else ""
    if lost and gained:
        return Sentence("rewired", f"{what} rewired", place, f": from {now}, not from {was}")
    verb = "added" if gained else "removed" if edits.first.has_flow else "removed or detached"
    return Sentence("rewired", f"{what} {verb}", place, f": from {was or now}")


def _other_weights(edits: Edits, region: EditRegion) -> Sentence:
    exchanges = [edits.exchanged(*pair) for pair in region.rewired]
    lost, gained = (sorted({x for each in exchanges for x in each[at]}) for at in (0, 1))
    what = "another weight used"
    if bool(region.removed) != bool(region.added):
        what = "weights tied" if region.removed else "weights untied"
    was, now = _weight_names(edits.old, lost), _weight_names(edits.new, gained)
    places, own, name = (edits.new, gained, now) if region.added else (edits.old, lost, was)
    place = places.at(own[0]) if len(own) == 1 else Location("in", name)
    return Sentence("rewired", what, place, "" if now == was else f": {now} in place of {was}")


def _weight_names(places: Places, leaves: list[int]) -> str:
    if len(leaves) == 1:
        return places.title(leaves[0])
    names, are_modules = places.covering(leaves)
    if are_modules and len(names) == 1:
        # A list whose blocks are all tied has only the first, and that is the one to name.
        return common_module(places.module(leaf) or "" for leaf in leaves)
    return sorted_span_name(names)


def _same_inputs(edits: Edits, rewired: list[Pair]) -> Sentence:
    a, b = rewired[0]
    label, place = edits.new.label(b), edits.new.of([b for _, b in rewired])
    if edits.left_scope(a, b):
        return Sentence("moved", f"{label} moved to another nested block", place)
    in_order = [edits.forward[x] for x in edits.first.inputs[a]] == [*edits.second.inputs[b]]
    change = edits.edge_change(a, b) if in_order or edits.first.is_unordered(a) else None
    if change is None or change[0] == "slot":
        lines = _lines(edits, rewired)
        return Sentence("swapped", f"operands of {label} swapped", place, lines=lines)
    what, was, now = change
    tail = f": {what} {was} → {now}"
    if what == "result" and edits.second.nodes[b].kind == "output":
        source = Location("of", edits.new.title(edits.second.inputs[b][0]))
        return Sentence("rewired", "the graph returns another result", source, tail)
    if what == "result":
        tail = f": it takes result {now} of the op before it, and no longer result {was}"
    return Sentence("rewired", f"input of {label} changed", place, tail)


def _flips(edits: Edits, rewired: list[Pair]) -> Sentence | None:
    """The sentence for neighbours that changed their order, if the region is only that."""
    flips = [
        (x, b)
        for a, b in rewired
        for x in edits.exchanged(a, b)[1]
        if edits.backward[x] >= 0 and a in edits.first.inputs[edits.backward[x]]
    ]
    explained = {node for flip in flips for node in (*flip, *edits.second.consumers[flip[1]])}
    kinds = {" now comes before ".join(map(edits.new.label, flip)) for flip in flips}
    if len(kinds) != 1 or not explained.issuperset(b for _, b in rewired):
        return None
    tail = f" ({counted(len(flips), 'place')})" if len(flips) > 1 else ""
    return Sentence("moved", kinds.pop(), edits.new.of([x for flip in flips for x in flip]), tail)


def _moved(edits: Edits, rewired: list[Pair]) -> list[Pair]:
    """The rewired ops that have none of their old neighbours, except their weights."""
    first, second, moved = edits.first, edits.second, []
    for a, b in rewired:
        sources = {edits.forward[x] for x in first.data_inputs(a)}
        users = {edits.forward[x] for x in first.consumers[a]}
        has_left = users.isdisjoint(second.consumers[b]) and sources.isdisjoint(second.inputs[b])
        if has_left and users and len(sources) == 1 and second.inputs[b]:
            moved.append((a, b))
    return moved


def _move(edits: Edits, rewired: list[Pair]) -> Sentence | None:
    if not (moved := _moved(edits, rewired)):
        return None
    (was, was_bypassed), (now, is_bypassed) = map(_position, (edits.old, edits.new), moved[-1])
    tail = f": now after {now}, was after {was}"
    if was_bypassed != is_bypassed:
        tail = f": {'into' if is_bypassed else 'out of'} the residual branch"
    nodes = sorted(b for _, b in moved)
    return Sentence("moved", f"{edits.new.listing(nodes)} moved", edits.new.of(nodes), tail)


def _position(places: Places, op: int) -> tuple[str, bool]:
    """What the op follows, and whether its input also goes straight to a sum."""
    side, sources = places.side, places.side.data_inputs(op)
    users = {user for source in sources for user in side.consumers[source]} - {op}
    label = places.label(sources[0]) if sources else "the input"
    return label, any(side.tokens[user] == "Add" for user in users)


def _lines(edits: Edits, pairs: list[Pair]) -> Lines:
    return pair_lines(pairs, partial(_as_call, edits.old), partial(_as_call, edits.new))


def _as_call(places: Places, node: int) -> str:
    sources = places.side.inputs[node]
    arguments = [*map(places.title, sources[:5]), *["…"] * (len(sources) > 5)]
    return f"{places.label(node)}({'; '.join(arguments)})"
