"""Describes matched nodes that have other settings, names, places as outputs, or spellings."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.base.groups import grouped
from dotgrad.base.wording import counted, listed
from dotgrad.layers.sameness import OTHER_VALUES
from dotgrad.model.diff import Difference, Pair
from dotgrad.model.names import sorted_span_name, without_digits
from dotgrad.transforms.diff.describe.notes import fusion_words
from dotgrad.transforms.diff.describe.sentences import (
    Sentence,
    excerpt,
    merged,
    of_pairs,
    pair_lines,
)
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.names import changed_part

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


def settings(edits: Edits) -> list[Difference]:
    """The changed settings. A new dtype or buffer is one change, however many ops have it."""
    new, sentences = edits.new, []
    dtypes: dict[str, list[Pair]] = {}
    buffers: dict[str, dict[Pair, str]] = {}
    for (a, b), changes in edits.altered.items():
        texts, has_same_inputs = [], len(edits.first.inputs[a]) == len(edits.second.inputs[b])
        for change in changes:
            if change.name == "dtype":
                dtypes.setdefault(change.text, []).append((a, b))
            elif change.new == OTHER_VALUES and not change.name.startswith("the "):
                buffers.setdefault(without_digits(change.name), {})[a, b] = change.name
            elif change.name != "is_causal" or has_same_inputs:
                texts.append(change.text)
        if what := ", ".join(texts):
            role = _ROLES.get((edits.second.layers.layer(b).type, label := new.label(b)))
            if role and what.startswith("constant") and b not in edits.second.weights:
                what = role + what.removeprefix("constant")
            elif label not in _INDEXING or not what.startswith("index"):
                what = f"{label}: {what}" if what.startswith("the ") else f"{label} {what}"
            sentences.append(Sentence("attribute", what, new.at(b), before=[a], after=[b]))
    found = merged(_without_varying_values(sentences), new.classes) if sentences else []
    for names in buffers.values():
        where = sorted_span_name(names.values())
        users = sorted_span_name(new.at(b).name for _, b in names)
        text = f"{where} has {OTHER_VALUES}; it is used in {users}"
        found.append(of_pairs("attribute", where, text, names))
    for what, pairs in dtypes.items():
        place = new.of([pairs[0][1]])
        text = f"{what} for {counted(len(pairs), 'tensor')}, the first {place}"
        found.append(of_pairs("attribute", place.name, text, pairs))
    return found


def _without_varying_values(sentences: list[Sentence]) -> Iterator[Sentence]:
    """Gives one wording to a setting whose new value differs by layer, so that it is merged."""
    alike = grouped(sentences, lambda x: (_NUMBERS.sub("", x.what), without_digits(x.place.name)))
    for (setting, _), group in alike.items():
        if len({each.what for each in group}) > 2:
            lines = excerpt(" ", group, lambda each: f"{each.what} {each.place}")
            group = [each._replace(what=f"{setting} changed", lines=lines) for each in group]
        yield from group


def names(edits: Edits) -> Iterator[Difference]:
    """One sentence for all the names in which the same part changed."""
    old, new = edits.old, edits.new

    def part(pair: Pair) -> tuple[str, str]:
        return changed_part(old.nodes[pair[0]].name or "", new.nodes[pair[1]].name or "")

    groups = grouped(edits.renamed, part)
    groups = groups if len(groups) <= 4 else {("", ""): edits.renamed}
    while groups:
        was, now = next(iter(groups))
        pairs, back = groups.pop((was, now)), groups.pop((now, was), [])
        (a, b), pairs = pairs[0], pairs + back
        where, tensors = new.name_of(b for _, b in pairs), counted(len(pairs), "tensor")
        if back:
            text = f"{was} and {now} swapped places: {where} ({tensors})"
        elif (idle := edits.second.unconnected.get(old.nodes[a].name or "")) is not None:
            others = old.name_of(a for a, _ in pairs)
            text = f"{where} is used in place of {others}, which is now {new.nodes[idle].status}"
        elif was and now:
            text = f"{was} renamed to {now} ({tensors})"
        elif was or now:
            example = f"{old.label(a)} → {new.label(b)}"
            text = f"names {'lose' if was else 'gain'} a part in {where}: {example} ({tensors})"
        else:
            text = f"{tensors} renamed in {where}"
        yield of_pairs("renamed", where, text, pairs, pair_lines(pairs, old.line, new.line))


def outputs(edits: Edits) -> Iterator[Difference]:
    """Outputs in another order, or returned more often. Only exports record their order."""
    first, second = edits.first, edits.second
    if first.is_export and second.is_export and edits.outputs_reordered:
        before, after = tuple(first.graph.outputs), tuple(second.graph.outputs)
        yield Difference(
            "swapped", "the outputs", "the outputs come in another order", before, after
        )
    for a in first.graph.outputs if first.calls else ():
        b = edits.forward[a]
        if b >= 0 and len(was := first.nodes[a].aliases) != len(now := second.nodes[b].aliases):
            where = edits.new.label(b)
            text = f"the value of {where} is returned {len(was) + 1} → {len(now) + 1} times"
            yield Difference("rewired", where, text, (a,), (b,))


def spellings(edits: Edits) -> list[Difference]:
    sentences = []
    for a, b in edits.respelled:
        was, now = edits.first.spelling(a), edits.second.spelling(b)
        what = fusion_words(edits, (a, b)) or f"{listed(was)} is now written as {listed(now)}"
        if was == now:
            what = f"operands of {edits.new.label(b)} swapped, with the same result,"
        before, after = edits.first.with_parts([a]), edits.second.with_parts([b])
        sentences.append(Sentence("respelled", what, edits.new.of([b]), before=before, after=after))
    return merged(sentences, edits.new.classes)
