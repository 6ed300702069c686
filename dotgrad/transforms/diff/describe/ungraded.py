"""Compares the modules that need a gradient in only one graph, as far as their spellings allow.

Autograd records other ops than the forward pass does, but a module's activations and scalars
are the same in both.
"""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.wording import listed
from dotgrad.model import ops
from dotgrad.model.diff import Difference
from dotgrad.transforms.diff.describe.places import Location
from dotgrad.transforms.diff.describe.sentences import Sentence, merged, setting_text
from dotgrad.transforms.diff.match.edits import Edits
from dotgrad.transforms.diff.match.facts import same_value
from dotgrad.transforms.diff.side import Side

_SETTINGS = ops.SCALARS | {"scale", "dropout_p", "is_causal", "negative_slope", "approximate"}
_SETTINGS |= {"stride", "padding", "dilation", "groups", "exponent"}

# The ops of a module, by their labels.
_Ops = dict[str, list[int]]


def ungraded_changes(edits: Edits) -> list[Difference]:
    first, second = edits.first, edits.second
    if not first.has_flow or not (first.unseen or second.unseen):
        return []
    old, new = _by_module(first, edits.removed), _by_module(second, edits.added)
    modules = {side.file.nodes[node].module for side in (first, second) for node in side.unseen}
    return merged(
        sentence
        for module in old
        if module in modules and module in new
        for sentence in _compared(first, old[module], second, new[module], module)
    )


def _by_module(side: Side, unmatched: list[int]) -> dict[str, _Ops]:
    found: dict[str, _Ops] = {}
    for index in sorted([*side.unseen, *side.with_parts(unmatched)]):
        node = side.file.nodes[index]
        if node.op and node.module is not None:
            found.setdefault(node.module, {}).setdefault(ops.label(node.op), []).append(index)
    return found


def _compared(first: Side, old: _Ops, second: Side, new: _Ops, module: str) -> Iterator[Sentence]:
    place = Location("in", module or "the model")
    was, now = _activations(old), _activations(new)
    if was and now and was != now:
        before, after = [old[label][0] for label in was], [new[label][0] for label in now]
        yield Sentence("replaced", f"{listed(was)} → {listed(now)}", place, before, after, [])
    for label in old:
        if len(old[label]) != len(new.get(label, ())):
            continue
        for a, b in zip(old[label], new[label], strict=True):
            ours, theirs = dict(first.file.nodes[a].attrs), dict(second.file.nodes[b].attrs)
            keys = sorted(_SETTINGS.intersection(ours, theirs))
            changes = [(key, _plain(ours[key]), _plain(theirs[key])) for key in keys]
            if texts := [setting_text(*each) for each in changes if not same_value(*each[1:])]:
                yield Sentence("attribute", f"{label} {', '.join(texts)}", place, [a], [b], [])


def _plain(setting: str) -> str:
    """
    >>> _plain("(2, 2)"), _plain("(1, 2)")
    ('2', '(1, 2)')
    """
    sizes = set(setting.strip("()").split(", "))
    return sizes.pop() if len(sizes) == 1 else setting


def _activations(found: _Ops) -> list[str]:
    """A softmax may be a step of a call that the other graph has as one op."""
    labels = (label for label in found if ops.category(label) == "activation")
    return sorted(label for label in labels if "Softmax" not in label)
