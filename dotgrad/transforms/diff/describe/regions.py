"""Turns each region of structural edits into the sentence that its author would use."""

from __future__ import annotations

from dotgrad.base.wording import counted, listed
from dotgrad.model import ops
from dotgrad.model.diff import Difference, Kind, Pair
from dotgrad.model.names import common_module, sorted_span_name
from dotgrad.transforms.diff.describe.masks import mask_name, masks_exchanged
from dotgrad.transforms.diff.describe.notes import FUSED, SPELLED_OUT
from dotgrad.transforms.diff.describe.parameters import without_gradient
from dotgrad.transforms.diff.describe.places import Location, Places
from dotgrad.transforms.diff.describe.sentences import Lines, Sentence, excerpt, merged
from dotgrad.transforms.diff.describe.unmatched import UnmatchedNodes
from dotgrad.transforms.diff.match.edits import EditRegion, Edits


def structural_changes(edits: Edits, old: Places, new: Places) -> list[Difference]:
    sentences: list[Sentence] = []
    weights: list[UnmatchedNodes] = []
    for region in _with_ties_joined(edits):
        describer = _RegionDescriber(edits, region, old, new)
        found = describer.describe()
        if isinstance(found, UnmatchedNodes):
            weights.append(found)
        else:
            sentences += describer.separately(found)
    return merged(sentences, old.classes | new.classes) + without_gradient(weights)


def _with_ties_joined(edits: Edits) -> list[EditRegion]:
    """Sharing a module touches an op for each of its tensors, and is still one edit."""
    regions: dict[object, EditRegion] = {}
    for number, region in enumerate(edits.regions):
        kinds = {edits.first.nodes[a].kind for a in region.removed}
        kinds |= {edits.second.nodes[b].kind for b in region.added}
        exchanges = [edits.exchanged(*pair) for pair in region.rewired]
        is_tie = (
            kinds == {"leaf"}
            and not (region.replaced or (region.removed and region.added))
            and bool(exchanges)
            and all(_is_of_leaves(edits, lost, gained) for lost, gained in exchanges)
        )
        joined = regions.setdefault(("tie", bool(region.added)) if is_tie else number, EditRegion())
        joined.removed += region.removed
        joined.added += region.added
        joined.replaced += region.replaced
        joined.rewired += region.rewired
    return list(regions.values())


def _is_of_leaves(edits: Edits, lost: list[int], gained: list[int]) -> bool:
    nodes = [*[edits.first.nodes[a] for a in lost], *[edits.second.nodes[b] for b in gained]]
    return len(lost) == len(gained) > 0 and all(node.kind == "leaf" for node in nodes)


class _RegionDescriber:
    def __init__(self, edits: Edits, region: EditRegion, old: Places, new: Places) -> None:
        self.edits, self.region, self.old, self.new = edits, region, old, new
        self.lost = UnmatchedNodes(old, new, region, edits.forward, added=False)
        self.gained = UnmatchedNodes(new, old, region.mirrored(), edits.backward, added=True)

    def describe(self) -> Sentence | UnmatchedNodes:
        """A sentence, or else the unmatched nodes if all are weights, to be reported together."""
        region, lost, gained = self.region, self.lost, self.gained
        if mask := self._mask():
            return mask
        if region.replaced or (lost.steps and gained.steps):
            return self._with_other_rewiring(self._bias() or self._replacement())
        for unmatched, opposite in ((lost, gained), (gained, lost)):
            if unmatched.is_only_weights and not opposite.nodes:
                return unmatched
        only_wraps_weights = (lost.nodes or gained.nodes) and not (lost.leaves or gained.leaves)
        if lost.steps or gained.steps or only_wraps_weights or not region.rewired:
            unmatched = lost if lost.steps or not gained.nodes else gained
            sentence = unmatched.describe()
            if region.removed and region.added:
                sentence = self._replacement()
            return (
                sentence
                if sentence.kind in ("cut", "reconnected")
                else self._with_other_rewiring(sentence)
            )
        return self._rewiring()

    def separately(self, sentence: Sentence) -> list[Sentence]:
        """Like modules that only meet in the op behind them are one edit in several places."""
        own = self.lost if self.lost.nodes else self.gained
        modules = own.own.whole_modules(own.steps) if sentence.kind == own.verb else {}
        names = {own.own.listing(members) for members in modules.values()}
        if (
            sentence.tail
            or len(names) != 1
            or sentence.what != f"{min(names)} ×{len(modules)} {own.verb}"
        ):
            return [sentence]
        alike = sentence._replace(what=f"{min(names)} {own.verb}")
        return [
            alike._replace(place=Location("at", module), size=len(own.side.with_parts(members)))
            for module, members in modules.items()
        ]

    def _sentence(
        self, kind: Kind, what: str, place: Location, lines: Lines, tail: str = ""
    ) -> Sentence:
        region, edits = self.region, self.edits
        pairs = [*region.replaced, *region.rewired]
        before = [*edits.first.with_parts(region.removed), *[a for a, _ in pairs]]
        after = [*edits.second.with_parts(region.added), *[b for _, b in pairs]]
        return Sentence(kind, what, place, before, after, lines, tail)

    def _with_other_rewiring(self, sentence: Sentence) -> Sentence:
        """Mention the rewiring that the added and removed nodes do not account for."""
        edits = self.edits
        passed_on = {edits.backward[b] for b in self.gained.entries}
        passed_back = {edits.forward[a] for a in self.lost.entries}
        unexplained = []
        for a, b in self.region.rewired:
            lost, gained = edits.exchanged(a, b)
            if (
                any(edits.forward[x] >= 0 and x not in passed_on for x in lost)
                or any(edits.backward[x] >= 0 and x not in passed_back for x in gained)
                or not (lost or gained)
            ):
                unexplained.append((a, b))
        if not unexplained:
            return sentence
        moved = (
            self.new.listing(sorted(b for _, b in self._moved())) if len(unexplained) > 2 else ""
        )
        rest = (
            f"{moved} moved" if moved else f"{counted(len(unexplained), edits.first.unit)} rewired"
        )
        tail = f"{sentence.tail}, and {rest}"
        return sentence._replace(tail=tail, lines=sentence.lines + self._wiring_lines(unexplained))

    def _mask(self) -> Sentence | None:
        """If the region is a mask that came or went, with the ops that make it."""
        region = self.region
        old, new = masks_exchanged(self.edits, region)
        own, appliers = (self.lost, old) if old else (self.gained, new)
        others = set(own.nodes).difference(appliers)
        if bool(old) == bool(new) or region.replaced or (region.removed and region.added):
            return None
        if any(map(own.side.needs_gradient, others)):
            return None
        side, modules = own.side, [own.own.of([op]).name for op in appliers]
        sources = [x for op in appliers for x in side.inputs[op] if not side.needs_gradient(x)]
        what = f"{mask_name(side, [*others, *sources, *appliers])} {own.verb}"
        place = Location("in", sorted_span_name(modules), layer="the Attention of ")
        lines = excerpt(own.sign, own.nodes or sources[-1:], own.own.line)
        return self._sentence("masked", what, place, lines)

    def _bias(self) -> Sentence | None:
        """A linear layer without a bias is another op."""
        region, first, second = self.region, self.edits.first, self.edits.second
        swaps = {(first.tokens[a], second.tokens[b]) for a, b in region.replaced}
        for unmatched, swap in ((self.lost, ("Addmm", "Mm")), (self.gained, ("Mm", "Addmm"))):
            if swaps == {swap} and unmatched.leaves == region.removed + region.added != []:
                place = unmatched.own.at(region.replaced[0][unmatched.added])
                lines = excerpt(unmatched.sign, unmatched.leaves, unmatched.own.line)
                return self._sentence(unmatched.verb, f"bias {unmatched.verb}", place, lines)
        return None

    def _replacement(self) -> Sentence:
        region, old, new = self.region, self.old, self.new
        before = sorted([*(self.lost.steps or region.removed), *[a for a, _ in region.replaced]])
        after = sorted([*(self.gained.steps or region.added), *[b for _, b in region.replaced]])
        names = old.listing(before), new.listing(after)
        lines = excerpt("-", before, old.line) + excerpt("+", after, new.line)
        if names[0] == names[1]:
            names = old.listing(before, whole=False), new.listing(after, whole=False)
        if names[0] == names[1]:
            was, now = _raw_names(old, before), _raw_names(new, after)
            if was and now and was != now:
                lines = [("-", listed(was)), ("+", listed(now))]
                stems = listed([*map(ops.stem, was)]), listed([*map(ops.stem, now)])
                names = stems if stems[0] != stems[1] else (listed(was), listed(now))
        tail = ""
        sizes = [side.op_count + len(region.replaced) for side in (self.lost, self.gained)]
        if (self.lost.op_count or self.gained.op_count) and sizes != [1, 1]:
            tail = f", {sizes[0]:,} → {counted(sizes[1], new.side.unit)}"
        had, has = masks_exchanged(self.edits, region)
        if bool(had) != bool(has):
            tail += f"; the attention {'loses its' if had else 'gains a'} mask"
        what = " → ".join(names)
        if words := self._fusion(before, after):
            what, tail = words, f", and may compute something else: {what}{tail}"
        places = [new.of(after)]
        if places[0].preposition != "in" and not (self.edits.renamed or self.edits.renumbered):
            places.append(old.of(before))  # Its wiring may still imply the module.
        place = next((each for each in places if each.preposition == "in"), places[0])
        return self._sentence("replaced", what, place, lines, tail)

    def _fusion(self, before: list[int], after: list[int]) -> str:
        """The words for attention that became a kernel, or ceased to be one."""
        was, now = (
            [
                side.family(op)
                for op in nodes
                if side.is_op(op) and side.layers.layer(op).type == "Attention"
            ]
            for side, nodes in ((self.edits.first, before), (self.edits.second, after))
        )
        if "Softmax" in was and "Attention" in now:
            return FUSED
        return SPELLED_OUT if "Attention" in was and "Softmax" in now else ""

    def _rewiring(self) -> Sentence:
        edits, old, new, rewired = self.edits, self.old, self.new, self.region.rewired
        lines = self._wiring_lines(rewired)
        a, b = rewired[0]
        lost, gained = edits.exchanged(a, b)
        if (lost or gained) and not edits.first.is_computation:
            verb = "rewired" if lost and gained else "removed" if lost else "added"
            source = new.counted(gained[0]) if gained else old.counted(lost[0])
            place = Location("to", new.counted(b))
            return self._sentence("rewired", f"edge {verb} from {source}", place, lines)
        if flips := self._flips():
            return self._flip(flips, lines)
        if moved := self._moved():
            return self._move(moved, lines)
        place, label = new.of([b for _, b in rewired]), new.label(b)
        if not lost and not gained:
            return self._same_inputs(a, b, place, lines)
        others = f" and {counted(len(rewired) - 1, 'more op')}" if len(rewired) > 1 else ""
        was, now = listed([*map(old.title, lost[:9])]), listed([*map(new.title, gained[:9])])
        if lost and gained and not any(map(edits.first.is_op, lost)):
            return self._other_weights(lines)
        if len(rewired) == 2 and len(lost) == len(gained) == 1:
            back = edits.exchanged(*rewired[1])
            if back == ([edits.backward[gained[0]]], [edits.forward[lost[0]]]):
                was, now = (name.removeprefix(f"{place.name}.") for name in (was, now))
                return self._sentence("swapped", f"{was} and {now} swapped places", place, lines)
        if lost and gained:
            tail = f": from {now}, not from {was}"
            return self._sentence(
                "rewired", f"input of {label}{others} rewired", place, lines, tail
            )
        what = f"input of {label}{others} {'removed' if lost else 'added'}"
        what += " or detached" if lost and not edits.first.has_flow else ""
        return self._sentence("rewired", what, place, lines, f": from {was or now}")

    def _other_weights(self, lines: Lines) -> Sentence:
        region, old, new = self.region, self.old, self.new
        exchanges = [self.edits.exchanged(*pair) for pair in region.rewired]
        lost, gained = (sorted({x for each in exchanges for x in each[at]}) for at in (0, 1))
        what = "another weight used"
        if bool(region.removed) != bool(region.added):
            what = "weights tied" if region.removed else "weights untied"
        was, now = _weight_names(old, lost), _weight_names(new, gained)
        places, own, name = (new, gained, now) if region.added else (old, lost, was)
        place = places.at(own[0]) if len(own) == 1 else Location("in", name)
        tail = "" if now == was else f": {now} in place of {was}"
        return self._sentence("rewired", what, place, lines, tail)

    def _same_inputs(self, a: int, b: int, place: Location, lines: Lines) -> Sentence:
        edits, label = self.edits, self.new.label(b)
        if edits.left_scope(a, b):
            return self._sentence("moved", f"{label} moved to another nested block", place, [])
        in_order = [edits.forward[x] for x in edits.first.inputs[a]] == [*edits.second.inputs[b]]
        change = edits.port_change(a, b) if in_order or edits.first.is_unordered(a) else None
        if change is None or change[0] == "slot":
            return self._sentence("swapped", f"operands of {label} swapped", place, lines)
        what, was, now = change
        tail = f": {what} {was} → {now}"
        if what == "result" and edits.second.nodes[b].kind == "output":
            source = Location("of", self.new.title(edits.second.inputs[b][0]))
            return self._sentence("rewired", "the graph returns another result", source, [], tail)
        return self._sentence("rewired", f"input of {label} changed", place, [], tail)

    def _flips(self) -> list[Pair]:
        """Neighbours in their new order, if the region is only such ops changing places."""
        edits, second = self.edits, self.edits.second
        flips = [
            (x, b)
            for a, b in self.region.rewired
            for x in edits.exchanged(a, b)[1]
            if edits.backward[x] >= 0 and a in edits.first.inputs[edits.backward[x]]
        ]
        explained = {node for flip in flips for node in (*flip, *second.consumers[flip[1]])}
        kinds = {(self.new.label(x), self.new.label(b)) for x, b in flips}
        is_all = explained.issuperset(b for _, b in self.region.rewired)
        return flips if is_all and len(kinds) == 1 else []

    def _flip(self, flips: list[Pair], lines: Lines) -> Sentence:
        what = " now comes before ".join(map(self.new.label, flips[0]))
        place = self.new.of([node for flip in flips for node in flip])
        tail = f" ({counted(len(flips), 'place')})" if len(flips) > 1 else ""
        return self._sentence("moved", what, place, lines, tail)

    def _moved(self) -> list[Pair]:
        """The rewired ops that have none of their old neighbours, but for their weights."""
        edits, first, second = self.edits, self.edits.first, self.edits.second
        moved = []
        for a, b in self.region.rewired:
            ours = {edits.forward[x] for x in first.data_inputs(a)}
            users = {edits.forward[x] for x in first.consumers[a]}
            has_left = users and users.isdisjoint(second.consumers[b])
            if (
                has_left
                and len(ours) == 1 <= len(second.inputs[b])
                and ours.isdisjoint(second.inputs[b])
            ):
                moved.append((a, b))
        return moved

    def _move(self, moved: list[Pair], lines: Lines) -> Sentence:
        old, new = self.old, self.new
        nodes = sorted(b for _, b in moved)
        a, b = moved[-1]
        was, now = (_trunk_label(places, node) for places, node in ((old, a), (new, b)))
        tail = f": now after {now}, was after {was}"
        if _is_bypassed(old, a) != _is_bypassed(new, b):
            way = "into" if _is_bypassed(new, b) else "out of"
            tail = f": {way} the residual branch"
        return self._sentence("moved", f"{new.listing(nodes)} moved", new.of(nodes), lines, tail)

    def _wiring_lines(self, pairs: list[Pair]) -> Lines:
        lines: Lines = []
        for a, b in pairs[:3]:
            lines += [("-", _call(self.old, a)), ("+", _call(self.new, b))]
        if len(pairs) > 3:
            lines.append((" ", f"… {counted(len(pairs) - 3, 'more op')}"))
        return lines


def _weight_names(places: Places, leaves: list[int]) -> str:
    if len(leaves) == 1:
        return places.title(leaves[0])
    names, are_modules = places.covering(leaves)
    if are_modules and len(names) == 1:
        # A list whose blocks are all tied has only the first, and that is the one to name.
        return common_module(places.module(leaf) or "" for leaf in leaves)
    return sorted_span_name(names)


def _raw_names(places: Places, nodes: list[int]) -> list[str]:
    return list(dict.fromkeys(filter(None, [places.side.nodes[node].op for node in nodes])))


def _trunk_label(places: Places, node: int) -> str:
    sources = places.side.data_inputs(node)
    return places.label(sources[0]) if sources else "the input"


def _is_bypassed(places: Places, node: int) -> bool:
    """Whether the op's input also goes straight to a sum."""
    side = places.side
    users = [
        user for source in side.data_inputs(node) for user in side.consumers[source] if user != node
    ]
    return any(side.tokens[user] == "Add" for user in users)


def _call(places: Places, node: int) -> str:
    sources = places.side.inputs[node]
    arguments = [*map(places.title, sources[:5]), *["…"] * (len(sources) > 5)]
    return f"{places.label(node)}({'; '.join(arguments)})"
