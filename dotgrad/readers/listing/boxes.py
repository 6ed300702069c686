"""Cuts a listing's text into the labels of its boxes.

A label takes several lines, and in a PDF's text neighbouring labels share one:

>>> from dotgrad.readers.lines import lines_in
>>> lines = lines_in("Comments\\nTBackward0TBackward0\\nfc.weight\\n(8, 4) (8)")
>>> boxes, positions = find_boxes(lines)
>>> [(box.op, box.name, box.shape) for box in boxes[1:]], positions
([('TBackward0', None, None), (None, 'fc.weight', (8, 4)), (None, None, (8,))], {1, 2, 3})
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dotgrad.base import limits
from dotgrad.model import ops
from dotgrad.readers.lines import TextLine

ACCUMULATOR = "AccumulateGrad"

_SIZE = r"[0-9]{1,18}L?"
_SHAPE = rf"\( ?(?:{_SIZE}(?: ?, ?{_SIZE}){{0,31}},? ?)?\)"
# An op from C++ has its namespace. Any other ends at its last `Backward`.
_OP = (
    r"(?:struct )?(?:(?:\w{1,40}|\(anonymous namespace\))::){1,9}\w{1,80}(?:<[\w:<>, ]{1,200}>)?|"
    rf"{ACCUMULATOR}|CppFunction|CopySlices|CopyBackwards|NoneType"
    r"|[A-Za-z_][A-Za-z0-9_]{0,80}?Backward(?:(?:Data|Input|Overrideable)?Backward){0,8}[0-9]?"
)
_PIECE = re.compile(rf"\s*(?:(?P<shape>{_SHAPE})|(?P<op>{_OP})|(?P<word>\w[\w.:/\[\]-]*))")
_RULE = re.compile(r"-{5,}")
_ATTRIBUTE = re.compile(r"([a-z_]\w{0,80}) *: *(.*)")
_LAST_OP = re.compile(rf"(?<=\S) ({ACCUMULATOR}|\w{{1,80}}Backward[0-9]?)$")
_CAPITALISED = re.compile(r"[A-Z][A-Za-z0-9]+")

_PartKind = Literal["op", "shape", "word", "rule", "attribute", "prose"]


class ListedBox(NamedTuple):
    """An op with its attributes, or a tensor. `position` is that of its line."""

    position: int
    op: str | None = None
    name: str | None = None
    shape: tuple[int, ...] | None = None
    attrs: tuple[tuple[str, str], ...] = ()


class _LabelPart(NamedTuple):
    kind: _PartKind
    text: str
    row: int


def find_boxes(lines: list[TextLine]) -> tuple[list[ListedBox], set[int]]:
    """The boxes in the order of the text, and the positions of their lines."""
    pieces = list(_pieces(lines))
    modern = any(piece.text == ACCUMULATOR for piece in pieces)
    boxes: list[ListedBox] = []
    attributes: dict[int, list[tuple[str, str]]] = {}
    used = set()
    for index, (kind, text, row) in enumerate(pieces):
        if kind == "op" or (kind == "word" and _is_plain_op(pieces, index, modern)):
            boxes.append(ListedBox(row, text))
        elif kind == "shape":
            name = None
            before = pieces[index - 1] if index else None
            if before and before.kind == "word" and _is_name(before.text, boxes, modern):
                name = before.text
                used.add(before.row)
            shape = tuple(map(int, re.findall("[0-9]+", text)))
            boxes.append(ListedBox(row, None, name, shape))
        elif kind == "attribute":
            key, _, value = text.partition(":")
            attributes.setdefault(len(boxes) - 1, []).append((key.strip(), value.strip()))
        elif kind != "rule":
            continue
        used.add(row)
    limits.NODES.enforce(len(boxes))
    for index, attrs in attributes.items():
        boxes[index] = boxes[index]._replace(attrs=tuple(attrs))
    return boxes, used


def _pieces(lines: list[TextLine]) -> Iterator[_LabelPart]:
    last = _LabelPart("prose", "", 0)
    key = ""
    for line in lines:
        row = line.position
        # PDF fonts join the letters of "classifier" into a ligature.
        text = line.text if line.text.isascii() else unicodedata.normalize("NFKC", line.text)
        attribute = last.kind in ("rule", "attribute") and _ATTRIBUTE.fullmatch(text)
        if last.kind == "op" and _RULE.fullmatch(text):
            found, key = [_LabelPart("rule", text, row)], ""
        elif attribute and attribute[1] > key:  # torchviz prints them in alphabetical order
            value, *neighbour = _LAST_OP.split(text)[:2]
            found = [
                _LabelPart("attribute", value, row),
                *(_LabelPart("op", op, row) for op in neighbour),
            ]
            key = attribute[1]
        else:
            found = _labels(text, row) or [_LabelPart("prose", "", row)]
        yield from found
        last = found[-1]


def _labels(text: str, row: int) -> list[_LabelPart]:
    """The pieces of a line that holds nothing but labels."""
    found: list[_LabelPart] = []
    position = 0
    while position < len(text):
        match = _PIECE.match(text, position)
        if match is None:
            return []
        position = match.end()
        # Any word but an op must be a tensor's name, so its shape is next.
        after_name = found and found[-1].kind == "word" and not _is_known_op(found[-1].text)
        is_call = match["word"] and text[position : position + 1] == "("
        if is_call or (after_name and not match["shape"]):
            return []
        kind: _PartKind = "word" if match["word"] else "op" if match["op"] else "shape"
        label = ACCUMULATOR if match[0].endswith(f"::{ACCUMULATOR}") else match[0].strip()
        found.append(_LabelPart(kind, label, row))
    return found


def _is_known_op(word: str) -> bool:
    return _CAPITALISED.fullmatch(word) is not None and ops.category(word) != "other"


def _is_plain_op(pieces: list[_LabelPart], index: int, modern: bool) -> bool:
    """Whether a word without `Backward` is an op: it is between ops, or known before 2018."""

    def is_op(at: int) -> bool:
        if not 0 <= at < len(pieces):
            return False
        return pieces[at].kind == "op" or _is_known_op(pieces[at].text)

    if is_op(index) and not modern:
        return True
    return (
        bool(_CAPITALISED.fullmatch(pieces[index].text)) and is_op(index - 1) and is_op(index + 1)
    )


def _is_name(word: str, earlier: list[ListedBox], modern: bool) -> bool:
    """Whether the word above a shape is the tensor's name, and not a heading or an op."""
    if not modern and _is_known_op(word):
        return False
    return bool(earlier) or not (_CAPITALISED.fullmatch(word) or word.endswith((":", ".txt")))
