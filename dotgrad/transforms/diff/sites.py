"""Turns each site of structural edits into the sentence that its author would use."""

from __future__ import annotations

from dotgrad import ops
from dotgrad.model.diff import Difference, Kind, Pair
from dotgrad.transforms.diff.drafts import Draft, Lines, excerpt, merged
from dotgrad.transforms.diff.edits import Edits, Site
from dotgrad.transforms.diff.names import common_module, summarised
from dotgrad.transforms.diff.parameters import without_gradient
from dotgrad.transforms.diff.places import Place, Places
from dotgrad.transforms.diff.surplus import Surplus, op_list
from dotgrad.wording import counted, listed


def structural_changes(edits: Edits, old: Places, new: Places) -> list[Difference]:
    drafts: list[Draft] = []
    weights: list[Surplus] = []
    for site in _with_ties_joined(edits):
        found = _Site(edits, site, old, new).describe()
        if isinstance(found, Surplus):
            weights.append(found)
        else:
            drafts.append(found)
    return merged(drafts) + without_gradient(weights)


def _with_ties_joined(edits: Edits) -> list[Site]:
    """Sharing a module touches an op for each of its tensors, and is still one edit."""
    sites: dict[object, Site] = {}
    for number, site in enumerate(edits.sites):
        kinds = {edits.first.nodes[a].kind for a in site.removed}
        kinds |= {edits.second.nodes[b].kind for b in site.added}
        exchanges = [edits.exchanged(*pair) for pair in site.rewired]
        is_tie = (
            kinds == {"leaf"}
            and not (site.replaced or (site.removed and site.added))
            and bool(exchanges)
            and all(_is_of_leaves(edits, lost, gained) for lost, gained in exchanges)
        )
        joined = sites.setdefault(("tie", bool(site.added)) if is_tie else number, Site())
        joined.removed += site.removed
        joined.added += site.added
        joined.replaced += site.replaced
        joined.rewired += site.rewired
    return list(sites.values())


def _is_of_leaves(edits: Edits, lost: list[int], gained: list[int]) -> bool:
    nodes = [*[edits.first.nodes[a] for a in lost], *[edits.second.nodes[b] for b in gained]]
    return len(lost) == len(gained) > 0 and all(node.kind == "leaf" for node in nodes)


class _Site:
    def __init__(self, edits: Edits, site: Site, old: Places, new: Places) -> None:
        self.edits, self.site, self.old, self.new = edits, site, old, new
        self.lost = Surplus(old, new, site, edits.forward, added=False)
        self.gained = Surplus(new, old, site.mirrored(), edits.backward, added=True)

    def describe(self) -> Draft | Surplus:
        """A sentence; or the surplus, if that is only weights, which are told of together."""
        site, lost, gained = self.site, self.lost, self.gained
        if site.replaced or (lost.steps and gained.steps):
            return self._noting_strays(self._bias() or self._replacement())
        for surplus, opposite in ((lost, gained), (gained, lost)):
            if surplus.is_only_weights and not opposite.nodes:
                return surplus
        only_wraps_weights = (lost.nodes or gained.nodes) and not (lost.leaves or gained.leaves)
        if lost.steps or gained.steps or only_wraps_weights or not site.rewired:
            surplus = lost if lost.steps or not gained.nodes else gained
            draft = surplus.describe()
            if site.removed and site.added:
                draft = self._replacement()
            return draft if draft.kind in ("cut", "reconnected") else self._noting_strays(draft)
        return self._rewiring()

    def _draft(self, kind: Kind, what: str, place: Place, lines: Lines, tail: str = "") -> Draft:
        site, edits = self.site, self.edits
        pairs = [*site.replaced, *site.rewired]
        before = [*edits.first.with_parts(site.removed), *[a for a, _ in pairs]]
        after = [*edits.second.with_parts(site.added), *[b for _, b in pairs]]
        return Draft(kind, what, place, before, after, lines, tail)

    def _noting_strays(self, draft: Draft) -> Draft:
        """Mention the rewiring that the added and removed nodes do not account for."""
        edits = self.edits
        passed_on = {edits.backward[b] for b in self.gained.entries}
        passed_back = {edits.forward[a] for a in self.lost.entries}
        strays = []
        for a, b in self.site.rewired:
            lost, gained = edits.exchanged(a, b)
            if (
                any(edits.forward[x] >= 0 and x not in passed_on for x in lost)
                or any(edits.backward[x] >= 0 and x not in passed_back for x in gained)
                or not (lost or gained)
            ):
                strays.append((a, b))
        if not strays:
            return draft
        tail = f"{draft.tail}, and {counted(len(strays), 'op')} rewired"
        return draft._replace(tail=tail, lines=draft.lines + self._wiring_lines(strays))

    def _bias(self) -> Draft | None:
        """A linear layer without a bias is another op."""
        site, first, second = self.site, self.edits.first, self.edits.second
        swaps = {(first.tokens[a], second.tokens[b]) for a, b in site.replaced}
        for surplus, swap in ((self.lost, ("Addmm", "Mm")), (self.gained, ("Mm", "Addmm"))):
            if swaps == {swap} and surplus.leaves == site.removed + site.added != []:
                place = surplus.own.at(site.replaced[0][surplus.added])
                lines = excerpt(surplus.sign, surplus.leaves, surplus.own.line)
                return self._draft(surplus.verb, f"bias {surplus.verb}", place, lines)
        return None

    def _replacement(self) -> Draft:
        site, old, new = self.site, self.old, self.new
        before = sorted([*(self.lost.steps or site.removed), *[a for a, _ in site.replaced]])
        after = sorted([*(self.gained.steps or site.added), *[b for _, b in site.replaced]])
        names = op_list(old, before), op_list(new, after)
        lines = excerpt("-", before, old.line) + excerpt("+", after, new.line)
        if names[0] == names[1]:
            was, now = _raw_names(old, before), _raw_names(new, after)
            if was and now and was != now:
                lines = [("-", listed(was)), ("+", listed(now))]
                stems = listed([*map(ops.stem, was)]), listed([*map(ops.stem, now)])
                names = stems if stems[0] != stems[1] else (listed(was), listed(now))
        tail = ""
        sizes = [side.op_count + len(site.replaced) for side in (self.lost, self.gained)]
        if (self.lost.op_count or self.gained.op_count) and sizes != [1, 1]:
            tail = f", {sizes[0]:,} → {counted(sizes[1], 'op')}"
        return self._draft("replaced", " → ".join(names), new.of(after), lines, tail)

    def _rewiring(self) -> Draft:
        edits, old, new, rewired = self.edits, self.old, self.new, self.site.rewired
        lines = self._wiring_lines(rewired)
        a, b = rewired[0]
        lost, gained = edits.exchanged(a, b)
        if (lost or gained) and not edits.first.is_computation:
            verb = "rewired" if lost and gained else "removed" if lost else "added"
            source = new.counted(gained[0]) if gained else old.counted(lost[0])
            place = Place("to", new.counted(b))
            return self._draft("rewired", f"edge {verb} from {source}", place, lines)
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
                return self._draft("swapped", f"{was} and {now} trade places", place, lines)
        if lost and gained:
            tail = f": from {now}, not from {was}"
            return self._draft("rewired", f"input of {label}{others} rewired", place, lines, tail)
        what = f"input of {label}{others} {'removed or detached' if lost else 'added'}"
        return self._draft("rewired", what, place, lines, f": from {was or now}")

    def _other_weights(self, lines: Lines) -> Draft:
        site, old, new = self.site, self.old, self.new
        exchanges = [self.edits.exchanged(*pair) for pair in site.rewired]
        lost, gained = (sorted({x for each in exchanges for x in each[at]}) for at in (0, 1))
        what = "another weight used"
        if bool(site.removed) != bool(site.added):
            what = "weights tied" if site.removed else "weights untied"
        was, now = _weight_names(old, lost), _weight_names(new, gained)
        places, own, name = (new, gained, now) if site.added else (old, lost, was)
        place = places.at(own[0]) if len(own) == 1 else Place("in", name)
        tail = "" if now == was else f": {now} in place of {was}"
        return self._draft("rewired", what, place, lines, tail)

    def _same_inputs(self, a: int, b: int, place: Place, lines: Lines) -> Draft:
        edits, label = self.edits, self.new.label(b)
        if edits.left_scope(a, b):
            return self._draft("moved", f"{label} moved to another nested block", place, [])
        in_order = [edits.forward[x] for x in edits.first.inputs[a]] == [*edits.second.inputs[b]]
        change = edits.port_change(a, b) if in_order or edits.first.is_unordered(a) else None
        if change is None or change[0] == "slot":
            return self._draft("swapped", f"operands of {label} swapped", place, lines)
        what, was, now = change
        tail = f": {what} {was} → {now}"
        if what == "result" and edits.second.nodes[b].kind == "output":
            source = Place("of", self.new.title(edits.second.inputs[b][0]))
            return self._draft("rewired", "the graph returns another result", source, [], tail)
        return self._draft("rewired", f"input of {label} changed", place, [], tail)

    def _flips(self) -> list[Pair]:
        """Neighbours in their new order, if the site is only such ops changing places."""
        edits, second = self.edits, self.edits.second
        flips = [
            (x, b)
            for a, b in self.site.rewired
            for x in edits.exchanged(a, b)[1]
            if edits.backward[x] >= 0 and a in edits.first.inputs[edits.backward[x]]
        ]
        explained = {node for flip in flips for node in (*flip, *second.consumers[flip[1]])}
        kinds = {(self.new.label(x), self.new.label(b)) for x, b in flips}
        is_all = explained.issuperset(b for _, b in self.site.rewired)
        return flips if is_all and len(kinds) == 1 else []

    def _flip(self, flips: list[Pair], lines: Lines) -> Draft:
        what = " now comes before ".join(map(self.new.label, flips[0]))
        place = self.new.of([node for flip in flips for node in flip])
        tail = f" ({counted(len(flips), 'place')})" if len(flips) > 1 else ""
        return self._draft("moved", what, place, lines, tail)

    def _moved(self) -> list[Pair]:
        """The rewired ops that have none of their old neighbours, but for their weights."""
        edits, first, second = self.edits, self.edits.first, self.edits.second
        moved = []
        for a, b in self.site.rewired:
            ours = {edits.forward[x] for x in first.inputs[a] if not first.is_prepared_weight(x)}
            users = {edits.forward[x] for x in first.consumers[a]}
            has_left = users and users.isdisjoint(second.consumers[b])
            if (
                has_left
                and len(ours) == 1 <= len(second.inputs[b])
                and ours.isdisjoint(second.inputs[b])
            ):
                moved.append((a, b))
        return moved

    def _move(self, moved: list[Pair], lines: Lines) -> Draft:
        old, new = self.old, self.new
        nodes = sorted(b for _, b in moved)
        a, b = moved[-1]
        was, now = (_trunk_label(places, node) for places, node in ((old, a), (new, b)))
        tail = f": now after {now}, was after {was}"
        if _is_bypassed(old, a) != _is_bypassed(new, b):
            way = "into" if _is_bypassed(new, b) else "out of"
            tail = f": {way} the residual branch"
        return self._draft("moved", f"{op_list(new, nodes)} moved", new.of(nodes), lines, tail)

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
    return summarised(names)


def _raw_names(places: Places, nodes: list[int]) -> list[str]:
    return list(dict.fromkeys(filter(None, [places.side.nodes[node].op for node in nodes])))


def _trunk_label(places: Places, node: int) -> str:
    side = places.side
    sources = [source for source in side.inputs[node] if not side.is_prepared_weight(source)]
    return places.label(sources[0]) if sources else "the input"


def _is_bypassed(places: Places, node: int) -> bool:
    """Whether the op's input also goes straight to a sum."""
    side = places.side
    sources = [source for source in side.inputs[node] if not side.is_prepared_weight(source)]
    users = [user for source in sources for user in side.consumers[source] if user != node]
    return any(side.tokens[user] == "Add" for user in users)


def _call(places: Places, node: int) -> str:
    sources = places.side.inputs[node]
    arguments = [*map(places.title, sources[:5]), *["…"] * (len(sources) > 5)]
    return f"{places.label(node)}({'; '.join(arguments)})"
