"""Says how two matched nodes differ in their settings. `diff` reports it, and a run marks it.

    aten::conv2d                aten::conv2d  stride=2          stride 1 → 2
    aten::mul  other=<table>    aten::mul  other=<table>        rotary.inv_freq has other values

A fact that one of the two could not record is no difference.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from dotgrad.base.wording import clipped, listed, setting_name, shape_text, short_numbers
from dotgrad.model import ops
from dotgrad.model.indices import compare_indices
from dotgrad.model.node import ADDED, DATA, Constant, Node
from dotgrad.model.sketches import TOLERANCES, distance, tolerance_of

# The `new` of a constant whose change cannot be described more exactly.
OTHER_VALUES = "other values"
UNSET = "None"
# A dropout rate of which the file only shows that it is not 0.
POSITIVE = "above 0"

_ATTENTION_MASKS = ("attn_mask", "key_padding_mask")
# The argument of each op that hides a position where it is true.
_HIDING = {"MaskedFill": "mask", "MultiHeadAttentionForward": "attn_mask", "Where": "condition"}
_NO_MASK = "none"
_SYNONYMS = {"epsilon": "eps", "train": "training"}
# Attributes of autograd's ops that repeat the shapes, or describe a layout or a kernel's settings.
_INCIDENTAL = re.compile(
    r".*(sizes|sizes_opt|strides|numel|argsize_\d+|storage_offset|layout|device|options)"
    r"|normalized_shape|input_size|output_size|max_[qk]|N|C|HxW|weight_stride0"
    r"|benchmark|deterministic|allow_tf32"
)
# A constant of one value is stored with seven digits, and may have been a float32.
_ROUNDING, _ROUNDED_FROM = 6e-7, 1e7
_AXIS, _NUMBER = re.compile("dim[01]?"), re.compile(r"(?<![-0-9])[0-9]{1,9}")
_WORD = re.compile(r"([^\s,()\[\]]+)")


class SettingChange(NamedTuple):
    """One setting that differs between two nodes, with both of its values as text.

    Attributes:
        name: An argument, `dtype`, a property of a mask, or the buffers that a constant is made of.
        is_size: It only restates a change of shape.
    """

    name: str
    old: str
    new: str
    is_size: bool = False

    @property
    def text(self) -> str:
        """
        >>> SettingChange("scale", "0.35355339", "1").text
        'scale 0.3536 → 1'
        >>> SettingChange("other", "0.1000001", "0.1000002").text
        'constant 0.1000001 → 0.1000002'
        """
        if self.new == OTHER_VALUES:
            return f"{self.name} has {OTHER_VALUES}"
        if self.name == "is_causal":
            return "gains a causal mask" if self.new == "True" else "loses its causal mask"
        absent = _NO_MASK if _NO_MASK in (self.old, self.new) else UNSET
        if self.name == "mask" and absent in (self.old, self.new):
            verb, words = ("gains a", self.new) if self.old == absent else ("loses its", self.old)
            plain = {"a tensor": "mask", DATA: "mask", UNSET: "mask", "causal": "causal mask"}
            return f"{verb} {plain.get(words, f'mask ({words})')}"
        if self.name == "applied":
            return f"mask {self.old} → {self.new}"
        texts = short_numbers([self.old, self.new])
        old, new = (f"[{text}]" if self.name == "index" else text for text in texts)
        return f"{setting_name(self.name)} {clipped(old, 40)} → {clipped(new, 40)}"


def setting_changes(ours: Node, theirs: Node, ignore: Collection[str] = ()) -> list[SettingChange]:
    """The dtype, then the arguments, then the constants. `ignore` takes `shapes`, `constants`."""
    ours, theirs, changes = with_kept_mask(ours), with_kept_mask(theirs), []
    if ours.dtype != theirs.dtype and ours.dtype and theirs.dtype:
        changes.append(SettingChange("dtype", ours.dtype, theirs.dtype))
    if ours.attrs != theirs.attrs or ours.constants != theirs.constants:
        changes += _argument_changes(ours, theirs)
    if ours.constants != theirs.constants and "constants" not in ignore:
        others = dict(theirs.constants)
        pairs = [(name, one, others[name]) for name, one in ours.constants if name in others]
        changes += filter(None, [constant_change(*pair) for pair in pairs])
    return [change for change in changes if not (change.is_size and "shapes" in ignore)]


def _argument_changes(ours: Node, theirs: Node) -> Iterator[SettingChange]:
    old, new = _given(ours), _given(theirs)
    # If both list every argument, a missing one was None, as `max` is in `clamp(min=0)`.
    is_complete = ours.op == theirs.op and all(map(_lists_every_argument, (ours, theirs)))
    defaults = dict(ours.defaults or ()), dict(theirs.defaults or ())
    shared = dict(ours.constants).keys() & dict(theirs.constants)
    for name in [name for name in old | new if name not in shared]:
        was, now = old.get(name, defaults[0].get(name)), new.get(name, defaults[1].get(name))
        if was is None or now is None:
            if is_complete and UNSET not in (was, now):
                missing = "equal" if name == "sizes" else UNSET
                yield SettingChange(name, was or missing, now or missing, name == "sizes")
        elif name == "index" and ours.defaults is not None:
            sizes = [dict(node.attrs).get("input_size", "") for node in (ours, theirs)]
            if (likeness := compare_indices(was, sizes[0], now, sizes[1])) != "same":
                yield SettingChange(name, was, now, likeness == "resized")
        elif not same_value(was, now):
            yield SettingChange(name, was, now, _is_size(name, ours, was, theirs, now))


def _given(node: Node) -> dict[str, str]:
    """The arguments that are not at their default."""
    if node.defaults is None:
        return _op_attributes(node.attrs)
    given = {name: _in_words(each) for name, each in node.constants}
    return given | {name: value for name, value in node.attrs if name != "input_size"}


def _in_words(constant: Constant) -> str:
    if constant.mask and "pattern" not in constant.mask:
        return constant.mask
    return "a tensor" if is_read(constant) else DATA


@lru_cache(maxsize=4096)
def _op_attributes(attrs: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {
        _SYNONYMS.get(name, name): _signed(value)
        for name, value in attrs
        if not _INCIDENTAL.fullmatch(name) and not value.startswith("[saved tensor")
    }


def _signed(value: str) -> str:
    """Some torch versions print dimension -1 as 2⁶⁴ - 1."""
    return re.sub(r"\b1844674407370955\d{4}\b", lambda match: str(int(match[0]) - 2**64), value)


def _lists_every_argument(node: Node) -> bool:
    return node.defaults is not None or node.device is not None or ops.is_constant(node.op or "")


def _is_size(name: str, ours: Node, was: str, theirs: Node, now: str) -> bool:
    """Whether a changed argument only follows from a change of shape."""
    if name == "groups":  # A depthwise convolution has as many as it has channels.
        channels = [str(size) for node in (ours, theirs) for size in (node.shape or ())[1:2]]
        return channels == [was, now]
    if _AXIS.fullmatch(name) and ours.shape is not None and theirs.shape is not None:
        # With one more batch axis, the last axis has another number.
        shift = len(theirs.shape) - len(ours.shape)
        return _NUMBER.sub(lambda axis: str(int(axis[0]) + shift), was) == now
    return name == "sizes"


def same_value(ours: str, theirs: str) -> bool:
    """Numbers are equal to seven digits, and a value that came from the data equals any other.

    >>> same_value("(0.1, 2)", "(0.10000000149, 2.0)"), same_value("1", "0.9999999")
    (True, False)
    """
    if ours == theirs or DATA in (ours, theirs):
        return True
    if POSITIVE in (ours, theirs):
        return not any(same_value(each, "0") for each in {ours, theirs} - {POSITIVE})
    old, new = _WORD.split(ours), _WORD.split(theirs)
    if len(old) > 3 or old[0]:  # It is a tuple or a list.
        return old[::2] == new[::2] and all(map(same_value, old[1::2], new[1::2]))
    try:
        numbers = float(ours), float(theirs)
    except ValueError:
        return False
    is_exact = any(number.is_integer() and abs(number) < _ROUNDED_FROM for number in numbers)
    return math.isclose(*numbers, rel_tol=1e-12 if is_exact else _ROUNDING)


def constant_change(argument: str, ours: Constant, theirs: Constant) -> SettingChange | None:
    """Compares masks by what they keep, and constants without values by how they were built."""
    ours, theirs = as_applied(argument, ours), as_applied(argument, theirs)
    name = listed(theirs.buffers) or ("the mask" if ours.mask and theirs.mask else "the constant")
    masks = [one.mask for one in (ours, theirs) if one.mask and "pattern" not in one.mask]
    if len(set(masks)) == 2:
        return _mask_change(*masks)
    if ours.shape != theirs.shape and is_read(ours) == is_read(theirs):
        is_size = [size == 1 for size in ours.shape] == [size == 1 for size in theirs.shape]
        return SettingChange(name, shape_text(ours.shape), shape_text(theirs.shape), is_size)
    if not (is_read(ours) and is_read(theirs)):
        is_same = ours.recipe == theirs.recipe or not (ours.recipe and theirs.recipe)
    elif ours.sketch and theirs.sketch:
        is_near = not distance(ours.sketch, theirs.sketch) > _tolerance(ours, theirs)
        is_same = is_near and ours.mask == theirs.mask
    else:
        is_same = (ours.mask, ours.sketch) == (theirs.mask, theirs.sketch)
    return None if is_same else SettingChange(name, argument, OTHER_VALUES)


def as_applied(argument: str, constant: Constant) -> Constant:
    """Attention adds a float mask to its scores, so one of zeros and ones hides nothing."""
    words, is_float = constant.mask or ADDED, "float" in (constant.dtype or "")
    is_added = is_float and argument in _ATTENTION_MASKS and not words.endswith(ADDED)
    return constant._replace(mask=f"1 where {words}") if is_added else constant


def with_kept_mask(node: Node) -> Node:
    """Describes a mask that hides where it is true by the positions that it lets through."""
    name = _HIDING.get(ops.label(node.op)) if node.op and node.defaults is not None else None
    if name is None or (name == "condition" and "self" not in node.arguments):
        return node
    words = {(name, "False"): _NO_MASK, (name, "True"): "hides everything"}
    attrs = [(key, words.get((key, value), value)) for key, value in node.attrs]
    constants = [(key, opposite(each) if key == name else each) for key, each in node.constants]
    return node._replace(attrs=tuple(attrs), constants=tuple(constants))


def opposite(constant: Constant) -> Constant:
    """A boolean mask with true and false exchanged. Other constants stay the same."""
    if not (words := constant.mask) or constant.dtype != "bool":
        return constant
    if band := re.fullmatch("(from|up to) diagonal (-?[0-9]{1,9})", words):
        start, step = ("up to", -1) if band[1] == "from" else ("from", 1)
        return constant._replace(mask=f"{start} diagonal {int(band[2]) + step}")
    return constant._replace(mask=words[4:] if words.startswith("not ") else f"not {words}")


def is_read(constant: Constant) -> bool:
    """Whether its values were known, which they are not on `meta`."""
    return bool(constant.sketch or constant.mask)


def _mask_change(old: str, new: str) -> SettingChange:
    """
    >>> _mask_change("causal, window 4, added", "causal, window 8, added").text
    'window 4 → 8'
    """
    if old.endswith(ADDED) and new.endswith(ADDED):
        old, new = old.removesuffix(ADDED), new.removesuffix(ADDED)
    start, is_window, was = old.partition("window ")
    other_start, _, now = new.partition("window ")
    if is_window and start == other_start and (ADDED in was) == (ADDED in now):
        return SettingChange("window", was, now)
    return SettingChange("mask", old, new)


def _tolerance(ours: Constant, theirs: Constant) -> float:
    """Two spellings of one table differ by float32's rounding, or by more if one was cast."""
    if ours.dtype != theirs.dtype:
        return max(tolerance_of(ours.dtype), tolerance_of(theirs.dtype))
    is_exact = tolerance_of(ours.dtype) < TOLERANCES["float64"]
    return tolerance_of(ours.dtype) if is_exact else TOLERANCES["float32"]
