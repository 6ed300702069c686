"""Compares what two matched nodes say of themselves. A fact that one of them lacks is no change."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache

from dotgrad.model import ops
from dotgrad.model.diff import Pair
from dotgrad.model.names import numbers_in, without_digits, without_indices
from dotgrad.model.node import Node, Shape
from dotgrad.transforms.diff.side import Side

# The names that inputs get where a wrapper takes `*args`.
_POSITIONAL = re.compile("input[0-9]*")
_SYNONYMS = {"epsilon": "eps", "train": "training"}

# These repeat the shapes, or describe a memory layout or a kernel's settings.
_INCIDENTAL = re.compile(
    r".*(sizes|sizes_opt|strides|numel|argsize_\d+|storage_offset|layout|device|options)"
    r"|normalized_shape|input_size|output_size|max_[qk]|N|C|HxW|weight_stride0"
    r"|benchmark|deterministic|allow_tf32"
)


def shapes_differ(ours: Shape | None, theirs: Shape | None) -> bool:
    if ours is None or theirs is None or ours == theirs:
        return False
    return len(ours) != len(theirs) or any(
        size != other and None not in (size, other)
        for size, other in zip(ours, theirs, strict=True)
    )


def attribute_changes(first: Side, a: int, second: Side, b: int) -> list[tuple[str, str, str]]:
    """Each attribute that differs, with its old and its new value."""
    ours, theirs = first.nodes[a], second.nodes[b]
    if first.is_printout and second.is_printout:
        return _setting_changes(dict(ours.attrs), dict(theirs.attrs))
    changes = []
    if ours.dtype != theirs.dtype and ours.dtype and theirs.dtype:
        changes.append(("dtype", ours.dtype, theirs.dtype))
    if ours.status != theirs.status:
        changes.append(("status", ours.status or "trained", theirs.status or "trained"))
    if ours.attrs != theirs.attrs:
        old, new = _attributes(ours.attrs), _attributes(theirs.attrs)
        given = old.keys() | new.keys()
        old, new = _defaults(first, a, given) | old, _defaults(second, b, given) | new
        if ours.op == theirs.op and all(map(_lists_every_attribute, (ours, theirs))):
            unset = {key: "None" for key in old | new if first.has_flow or key not in ops.SCALARS}
            old, new = unset | old, unset | new
        keys = [key for key in old if key in new and not same_value(old[key], new[key])]
        if "dropout_p" in keys:
            keys = [key for key in keys if key != "dropout"]
        if a in first.forward and not first.inputs[a]:  # Such as the `end` of a range.
            sizes = zip(ours.shape or (), theirs.shape or (), strict=False)
            resized = {(str(was), str(now)) for was, now in sizes}
            keys = [key for key in keys if (old[key], new[key]) not in resized]
        if "mask" in keys and "None" in (old["mask"], new["mask"]):
            keys.remove("mask")  # The wiring tells of a mask that came or went.
        if "groups" in keys and _is_depthwise(ours, old) and _is_depthwise(theirs, new):
            keys.remove("groups")
        changes += [(key, old[key], new[key]) for key in keys]
    return changes


def _defaults(side: Side, op: int, wanted: Collection[str]) -> dict[str, str]:
    """What a kernel computes with where its caller gave no value."""
    node, label = side.nodes[op], ops.label(side.nodes[op].op or "")
    if label == "Attention" and "scale" in wanted and node.device:
        query = side.nodes[side.inputs[op][0]] if side.inputs[op] else node
        if width := (query.shape or (None,))[-1]:
            return {"scale": f"{width**-0.5:.12g}"}
    if label == "RMSNorm" and "eps" in wanted and side.has_flow:
        return {"eps": str(2.0 ** (-52 if node.dtype == "float64" else -23))}
    return {}


def _setting_changes(old: dict[str, str], new: dict[str, str]) -> list[tuple[str, str, str]]:
    """A printed module leaves out just the settings that have their default."""
    settings = [(key, old.get(key, "default"), new.get(key, "default")) for key in old | new]
    return [(key, was, now) for key, was, now in settings if not same_value(was, now)]


def _is_depthwise(conv: Node, attributes: dict[str, str]) -> bool:
    """Then the number of groups follows from the shapes."""
    return [attributes["groups"]] == [str(size) for size in (conv.shape or ())[1:2]]


def _lists_every_attribute(node: Node) -> bool:
    """Whether an attribute that is missing was None, as the upper bound of `clamp(min=0)` is."""
    return node.device is not None or ops.is_constant(node.op or "")


@lru_cache(maxsize=4096)
def _attributes(attrs: tuple[tuple[str, str], ...]) -> dict[str, str]:
    found = {
        _SYNONYMS.get(key, key): _signed(value)
        for key, value in attrs
        if not _INCIDENTAL.fullmatch(key) and not value.startswith("[saved tensor")
    }
    if "dropout_p" in found:
        # Of attention that is spelled out, one can only tell whether it has dropout.
        found["dropout"] = str(not same_value(found["dropout_p"], "0"))
    return found


def _signed(value: str) -> str:
    """Some torch versions print dimension -1 as 2⁶⁴ - 1."""
    return re.sub(r"\b1844674407370955\d{4}\b", lambda match: str(int(match[0]) - 2**64), value)


def same_value(ours: str, theirs: str) -> bool:
    try:
        return ours == theirs or math.isclose(float(ours), float(theirs), rel_tol=1e-7)
    except ValueError:
        return False


def renamed_among(first: Side, second: Side, tensors: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The tensors that have another name, and those that merely have another number.

    A new number is no change while the order holds: `layers.3` and `layers.4` may become 4 and
    5, but not 4 and 3. `fc2` may become `fc3` only if an `fc` came or went. And where both
    graphs list the same names, another number means that another layer ran.
    """
    named = [(first.nodes[a].name, second.nodes[b].name, (a, b)) for a, b in tensors]
    if all(old == new or not old or not new for old, new, _ in named):
        return [], []
    counts = [
        Counter(without_digits(side.nodes[x].name or "") for x in side.tensors if side.present[x])
        for side in (first, second)
    ]

    is_same_model = first.names == second.names

    def skeleton(name: str) -> str:
        bare = without_digits(name)
        return without_indices(name) if counts[0][bare] == counts[1][bare] else bare

    renamed: list[Pair] = []
    renumbered: list[Pair] = []
    kin: dict[str, list[tuple[tuple[int, ...], tuple[int, ...], Pair]]] = {}
    for old, new, pair in named:
        if not old or not new:
            continue
        is_input = first.nodes[pair[0]].role == "input"
        if is_input and bool(_POSITIONAL.fullmatch(old)) != bool(_POSITIONAL.fullmatch(new)):
            continue
        is_leaf = first.nodes[pair[0]].kind == "leaf"
        if skeleton(old) != skeleton(new) or (is_leaf and is_same_model and old != new):
            renamed.append(pair)
        elif is_leaf:
            kin.setdefault(skeleton(old), []).append((numbers_in(old), numbers_in(new), pair))
    for members in kin.values():
        members.sort()
        in_order = sorted(numbers for _, numbers, _ in members)
        for (old_numbers, numbers, pair), expected in zip(members, in_order, strict=True):
            if numbers != old_numbers:
                (renumbered if numbers == expected else renamed).append(pair)
    return sorted(renamed), sorted(renumbered)
