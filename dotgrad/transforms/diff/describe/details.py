"""Describes changes other than wiring: shapes, attributes, names, spellings and gradients."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from statistics import median

from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import counted, listed, rounded, shape_text
from dotgrad.layers.sameness import OTHER_VALUES
from dotgrad.model import ops
from dotgrad.model.diff import Difference, Kind, Pair
from dotgrad.model.names import sorted_span_name, without_digits
from dotgrad.model.node import Gradient, Node, Shape
from dotgrad.structure.disjoint_sets import DisjointSets
from dotgrad.transforms.diff.describe.notes import fusion_words
from dotgrad.transforms.diff.describe.places import Places
from dotgrad.transforms.diff.describe.sentences import Lines, Sentence, excerpt, merged
from dotgrad.transforms.diff.match.edits import MOST_KINDS, Edits
from dotgrad.transforms.diff.match.facts import attribute_changes
from dotgrad.transforms.diff.names import changed_part

# A gradient that changed by less than this factor is within the noise of two batches.
_LARGE_FACTOR = 10
# Gradients this far below the median are rounding noise, as that of a bias before a batch norm.
_NOISE = 1e-5
# The author wrote brackets, and none of these names.
_INDEXING = ("Select", "Slice", "Index", "CopySlices", "IndexPut")
_NUMBERS = re.compile(r" [-+.0-9e]+ → [-+.0-9e]+$")
# What a layer calls the constant of one of its ops.
_ROLES = {
    ("RMSNorm", "Add"): "eps",
    ("LayerNorm", "Add"): "eps",
    ("Attention", "Mul"): "scale",
    ("LoRA", "Mul"): "scale",
}


class Details:
    def __init__(self, edits: Edits, old: Places, new: Places) -> None:
        self.edits, self.old, self.new = edits, old, new
        self.before, self.after = edits.first.nodes, edits.second.nodes

    def _difference(
        self, kind: Kind, where: str, text: str, pairs: list[Pair], line: Callable[[Pair], Lines]
    ) -> Difference:
        lines = [each for pair in pairs[:3] for each in line(pair)]
        if len(pairs) > 3:
            lines.append((" ", f"… {len(pairs) - 3:,} more"))
        before, after = zip(*pairs, strict=True)
        return Difference(kind, where, text, before, after, tuple(lines))

    def _both_lines(self, pair: Pair) -> Lines:
        return [("-", self.old.line(pair[0])), ("+", self.new.line(pair[1]))]

    def _shapes(self) -> Iterator[Difference]:
        """One sentence for all the nodes that share a change of size, such as 1000 → 100."""
        groups = DisjointSets()
        sizes = {
            (a, b): _resized(self.before[a].shape or (), self.after[b].shape or ())
            for a, b in self.edits.reshaped
        }
        for pair, changes in sizes.items():
            groups.join(changes[0], changes[1:])
            # The result of an op changes with its weights, and with its inputs.
            sources = [(self.edits.backward[b], b) for b in self.edits.second.inputs[pair[1]]]
            groups.join(changes[0], [sizes[source][0] for source in sources if source in sizes])
        found: dict[Hashable, list[Pair]] = {}
        for pair, changes in sizes.items():
            found.setdefault(groups.find(changes[0]), []).append(pair)
        if len(found) > MOST_KINDS:
            found = {None: list(sizes)}
        for pairs in found.values():
            pairs.sort(key=lambda pair: self.after[pair[1]].kind == "op")
            changes = list(dict.fromkeys(change for pair in pairs for change in sizes[pair]))
            where, subject = self._reshaped([b for _, b in pairs])
            text = f"{subject} changed shape: {listed(changes)}"
            yield self._difference("shape", where, text, pairs, self._both_lines)

    def with_shapes(self, others: list[Difference]) -> list[Difference]:
        """Adds the changes of shape. One that follows from another change is reported with that.

        Results may follow from any change, and weights from that of a concatenation.
        """
        changes = list(others)
        causes = {op: index for index, change in enumerate(others) for op in change.after}
        for shape in self._shapes():
            is_of_results = all(self.after[b].kind in ("op", "output") for b in shape.after)
            near = (causes[op] for op in self._upstream(shape.after) if op in causes)
            cause = next(
                (x for x in near if is_of_results or self._touches_concat(others[x])), None
            )
            if cause is None:
                changes.append(shape)
                continue
            change = changes[cause]
            changes[cause] = change._replace(
                text=f"{change.text}; so {shape.text}",
                before=change.before + shape.before,
                after=change.after + shape.after,
            )
        return changes

    def _touches_concat(self, change: Difference) -> bool:
        nodes = [*[self.before[a] for a in change.before], *[self.after[b] for b in change.after]]
        return change.kind in ("added", "removed") and any(ops.is_concat(n.op or "") for n in nodes)

    def _upstream(self, nodes: Sequence[int]) -> Iterator[int]:
        """The first op that has the new shapes, and the few steps before it."""
        side = self.edits.second
        node = min(self.new.user_of(node) for node in nodes)
        for _ in range(4):
            yield node
            node = next(iter(side.data_inputs(node)), node)

    def _reshaped(self, nodes: list[int]) -> tuple[str, str]:
        """The place of nodes that changed shape, and all of them as the subject of a sentence."""
        new, kinds = self.new, Counter(self.after[node].kind for node in nodes)
        tensors = [node for node in nodes if self.after[node].kind not in ("op", "output")]
        owners = {self.after[node].owner for node in tensors}
        whole = [leaf for owner in owners if owner for leaf in new.parameters.get(owner, ())]
        steps = [node for node in nodes if self.after[node].kind == "op"]
        where, parts = "the output", []
        if tensors:
            names = new.covering([*tensors, *[x for x in whole if self.after[x].owner in owners]])[
                0
            ]
            where = sorted_span_name(names)
            parts.append(
                where if len(names) < 4 else f"{counted(len(tensors), 'tensor')} ({where})"
            )
        elif steps:
            place = new.of(steps[:1])
            where = place.name
            many = f"{len(steps):,} results, the first {place},"
            parts.append(many if len(steps) > 1 else f"a result {place}")
        if kinds["output"]:
            parts.append("the output" if kinds["output"] == 1 else f"{kinds['output']} outputs")
        return where, " and ".join(parts)

    def attributes(self) -> list[Difference]:
        edits, sentences = self.edits, []
        retyped: dict[str, list[Pair]] = {}
        refilled: dict[str, dict[Pair, str]] = {}
        for a, b in edits.altered:
            texts = []
            for change in attribute_changes(edits.first, a, edits.second, b, edits.ignore):
                if change.name == "dtype":
                    retyped.setdefault(change.text, []).append((a, b))
                elif change.new == OTHER_VALUES and not change.name.startswith("the "):
                    refilled.setdefault(without_digits(change.name), {})[a, b] = change.name
                elif change.name != "is_causal" or len(edits.first.inputs[a]) == len(
                    edits.second.inputs[b]
                ):
                    texts.append(change.text)
            if texts:
                what, label = ", ".join(texts), self.new.label(b)
                role = _ROLES.get((edits.second.layers.layer(b).type, label))
                if role and what.startswith("constant") and b not in edits.second.weights:
                    what = role + what.removeprefix("constant")
                elif label not in _INDEXING or not what.startswith("index"):
                    what = f"{label}{':' * what.startswith('the ')} {what}"
                sentences.append(Sentence("attribute", what, self.new.at(b), [a], [b], []))
        found = merged(_with_values_apart(sentences), self.new.classes)
        for names in refilled.values():
            where = sorted_span_name(names.values())
            users = sorted_span_name(self.new.at(b).name for _, b in names)
            text = f"{where} has {OTHER_VALUES}; it is used in {users}"
            found.append(self._difference("attribute", where, text, [*names], lambda _: []))
        for what, pairs in retyped.items():
            place = self.new.of([pairs[0][1]])
            text = f"{what} for {counted(len(pairs), 'tensor')}, the first {place}"
            found.append(self._difference("attribute", place.name, text, pairs, lambda _: []))
        return found

    def names(self) -> Iterator[Difference]:
        """One sentence for all the names in which the same part changed."""
        groups: dict[tuple[str, str], list[Pair]] = {}
        for a, b in self.edits.renamed:
            part = changed_part(self.before[a].name or "", self.after[b].name or "")
            groups.setdefault(part, []).append((a, b))
        if len(groups) > 4:
            groups = {("", ""): self.edits.renamed}
        while groups:
            (was, now), pairs = next(iter(groups.items()))
            del groups[was, now]
            back = groups.pop((now, was), [])
            where = sorted_span_name(self.new.covering(b for _, b in pairs + back)[0])
            tensors = counted(len(pairs + back), "tensor")
            idle = self.edits.second.unconnected.get(self.before[pairs[0][0]].name or "")
            if back:
                text = f"{was} and {now} swapped places: {where} ({tensors})"
            elif idle is not None:
                others = sorted_span_name(self.old.covering(a for a, _ in pairs)[0])
                text = (
                    f"{where} is used in place of {others}, which is now {self.after[idle].status}"
                )
            elif was and now:
                text = f"{was} renamed to {now} ({tensors})"
            elif was or now:
                a, b = pairs[0]
                example = f"{self.old.label(a)} → {self.new.label(b)}"
                text = f"names {'lose' if was else 'gain'} a part in {where}: {example} ({tensors})"
            else:
                text = f"{tensors} renamed in {where}"
            yield self._difference("renamed", where, text, pairs + back, self._both_lines)

    def outputs(self) -> Iterator[Difference]:
        """Only an export states their order. In other files it is that of the lines."""
        first, second = self.edits.first, self.edits.second
        if first.is_export and second.is_export and self.edits.outputs_reordered:
            before, after = tuple(first.graph.outputs), tuple(second.graph.outputs)
            text = "the outputs come in another order"
            yield Difference("swapped", "the outputs", text, before, after)
        for a in first.graph.outputs if first.has_calls else ():
            b = self.edits.forward[a]
            if b >= 0 and len(was := self.before[a].aliases) != len(now := self.after[b].aliases):
                where = self.new.label(b)
                text = f"the value of {where} is returned {len(was) + 1} → {len(now) + 1} times"
                yield Difference("rewired", where, text, (a,), (b,))

    def spellings(self) -> list[Difference]:
        sentences = []
        for a, b in self.edits.respelled:
            was, now = self.edits.first.spelling(a), self.edits.second.spelling(b)
            what = f"{listed(was)} is now written as {listed(now)}"
            what = fusion_words(self.edits, (a, b)) or what
            if was == now:
                what = f"operands of {self.new.label(b)} swapped, with the same result,"
            before, after = self.edits.first.with_parts([a]), self.edits.second.with_parts([b])
            sentences.append(Sentence("respelled", what, self.new.of([b]), before, after, []))
        return merged(sentences, self.new.classes)

    def gradients(self) -> Iterator[Difference]:
        """Large changes, reported by parameter where those were measured."""
        for nodes, which in ((self.before, "first"), (self.after, "second")):
            if not any(node.grad for node in nodes):
                raise DotgradError(f"the {which} graph has no gradients; export it with --grads")
        old, new = _sizes(self.before), _sizes(self.after)
        forward = self.edits.forward
        sizes = {(a, forward[a]): (old[a], new[forward[a]]) for a in old if forward[a] in new}
        sizes = {p: size for p, size in sizes.items() if self.after[p[1]].kind == "leaf"} or sizes
        floors = [
            _NOISE * median([size[at] for size in sizes.values() if size[at] < math.inf] or [0])
            for at in (0, 1)
        ]
        groups: dict[str, list[Pair]] = {}
        for pair, (was, now) in sizes.items():
            if (was > floors[0] or now > floors[1]) and (trend := _trend(was, now)):
                groups.setdefault(trend, []).append(pair)
        for trend, pairs in groups.items():
            names = self.new.covering(b for _, b in pairs)[0]
            if trend in ("smaller", "larger"):
                pairs.sort(key=lambda pair: min(sizes[pair]) / max(sizes[pair]))
                trend = f"up to {rounded(max(sizes[pairs[0]]) / min(sizes[pairs[0]]))}× {trend}"
            where = sorted_span_name(names)
            text = f"gradients are {trend} in {where} ({counted(len(pairs), 'tensor')})"
            yield self._difference("gradient", where, text, pairs, self._gradient_lines)

    def _gradient_lines(self, pair: Pair) -> Lines:
        a, b = pair
        return [
            ("-", f"{self.old.label(a)}  {_size_text(self.before[a].grad)}"),
            ("+", f"{self.new.label(b)}  {_size_text(self.after[b].grad)}"),
        ]


def _with_values_apart(sentences: list[Sentence]) -> Iterator[Sentence]:
    """A setting that got another value in each layer, as a rate that grows does, is one edit."""
    alike: dict[tuple[str, str], list[Sentence]] = {}
    for each in sentences:
        setting = _NUMBERS.sub("", each.what)
        alike.setdefault((setting, without_digits(each.place.name)), []).append(each)
    for (setting, _), group in alike.items():
        if len({each.what for each in group}) < 3:
            yield from group
            continue
        texts = [f"{each.what} {each.place}" for each in group]
        lines = excerpt(" ", range(len(texts)), texts.__getitem__)
        yield from (each._replace(what=f"{setting} changed", lines=lines) for each in group)


def _resized(old: Shape, new: Shape) -> list[str]:
    if len(old) != len(new):
        return [f"{shape_text(old)} → {shape_text(new)}"]
    pairs = zip(old, new, strict=True)
    return [f"{was} → {now}" for was, now in pairs if was != now and None not in (was, now)]


def _sizes(nodes: list[Node]) -> dict[int, float]:
    found = ((index, node.grad.size) for index, node in enumerate(nodes) if node.grad)
    return {index: size for index, size in found if size is not None}


def _size_text(gradient: Gradient | None) -> str:
    return f"{gradient.size:.3g}" if gradient and gradient.finite else "not finite"


def _trend(was: float, now: float) -> str | None:
    if was == now:
        return None
    if math.inf in (was, now):
        return "finite again" if was == math.inf else "no longer finite"
    if 0 in (was, now):
        return "no longer zero" if was == 0 else "now zero"
    if max(was, now) < _LARGE_FACTOR * min(was, now):
        return None
    return "larger" if now > was else "smaller"
