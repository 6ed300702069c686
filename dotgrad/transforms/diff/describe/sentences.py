"""A sentence about one place, and how the same sentence about many places becomes one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dotgrad.base.wording import counted, listed
from dotgrad.model.diff import Difference, DifferenceKind, Pair, Sign
from dotgrad.model.names import is_list_item, lineage, sorted_span_name, without_digits
from dotgrad.transforms.diff.places import Location

Item = TypeVar("Item")
Lines = tuple[tuple[Sign, str], ...]

_MOST_LINES = 8


class Sentence(NamedTuple):
    """Reads "{what} {place}{tail} ({size} ops)".

    Attributes:
        size: The ops or calls added or removed, where the sentence should say so.
        alone: The sentence is never merged with others.
    """

    kind: DifferenceKind
    what: str
    place: Location
    tail: str = ""
    lines: Lines = ()
    size: int = 0
    alone: bool = False
    before: Sequence[int] = ()
    after: Sequence[int] = ()


def excerpt(sign: Sign, items: Sequence[Item], line: Callable[[Item], str]) -> Lines:
    """A line for each of the first items, and one that counts the rest."""
    shown = items if len(items) <= _MOST_LINES else items[: _MOST_LINES - 2]
    rest = [f"… {len(items) - len(shown):,} more"] if len(shown) < len(items) else []
    return tuple((sign, text) for text in (*map(line, shown), *rest))


def pair_lines(
    pairs: Sequence[Pair], old: Callable[[int], str], new: Callable[[int], str]
) -> Lines:
    """The first pairs as they were and as they are, and a line that counts the rest."""
    lines: Lines = ()
    for a, b in pairs[:3]:
        lines += ("-", old(a)), ("+", new(b))
    return (*lines, (" ", f"… {len(pairs) - 3:,} more")) if len(pairs) > 3 else lines


def of_pairs(
    kind: DifferenceKind, where: str, text: str, pairs: Iterable[Pair], lines: Lines = ()
) -> Difference:
    before, after = zip(*pairs, strict=True)
    return Difference(kind, where, text, before, after, lines)


def merged(
    sentences: Iterable[Sentence], classes: Mapping[str, str], unit: str = "op"
) -> list[Difference]:
    """One sentence for an edit that was made three times or more, or twice in similar places.

    Args:
        classes: The modules of the model. They tell whether an edit was made in all its layers.
    """
    sentences = list(sentences)
    edits = [
        (each.kind, _relative(each.what, each), _relative(each.tail, each)) for each in sentences
    ]
    times = Counter(edits)
    groups: dict[object, list[Sentence]] = {}
    for number, (sentence, edit) in enumerate(zip(sentences, edits, strict=True)):
        name = without_digits(sentence.place.name)
        key = edit if times[edit] > 2 else (edit, name.rpartition(".")[2].strip("#") or name)
        groups.setdefault(number if sentence.alone else key, []).append(sentence)
    sizes = Counter(map(without_digits, classes)) if len(groups) < len(sentences) else Counter()
    return [_difference(group, sizes, classes, unit) for group in groups.values()]


def _blocks(path: str) -> list[str]:
    """
    >>> _blocks("stages.1.blocks.0.conv")
    ['stages.1', 'stages.1.blocks.0']
    """
    return [module for module in lineage(path) if is_list_item(module)]


def _relative(text: str, sentence: Sentence) -> str:
    """The text as it reads in each repeat of the block that the sentence is about."""
    for block in _blocks(sentence.place.name)[::-1] if "." in text else ():
        if not block.isdigit():
            alike = re.escape(without_digits(block)).replace(r"\#", "[0-9]+")
            text = re.sub(rf"(?<![\w.]){re.escape(block)}\b", "this block", text)
            text = re.sub(rf"(?<![\w.]){alike}\b(\.\S+\w)?", "another block", text)
    return text.replace("this block.", "")


def _everywhere(names: list[str], sizes: Counter[str], classes: Mapping[str, str]) -> str:
    """Such as "in all 32 layers: ", if these places are in each block of a list."""
    for level in reversed([*zip(*map(_blocks, names), strict=False)]):
        kinds, count = set(map(without_digits, level)), len(set(level))
        if len(kinds) == 1 and sizes[kinds.pop()] == count > 2:
            words = f"{level[0].rpartition('.')[0].rpartition('.')[2]} {classes.get(level[0])}"
            is_block = "block" in words.lower() or "layer" not in words.lower()
            return f"in all {count:,} {'blocks' if is_block else 'layers'}: "
    return ""


def _difference(
    group: list[Sentence], sizes: Counter[str], classes: Mapping[str, str], unit: str
) -> Difference:
    first = group[0]
    size = sum(sentence.size for sentence in group)
    counts = [counted(size, unit)] if size else []
    where, text, lines = first.place.name, f"{first.what} {first.place}{first.tail}", first.lines
    if len(group) > 1:
        names = [sentence.place.name for sentence in group]
        where, start = sorted_span_name(names), _everywhere(names, sizes, classes)
        patterns = [*dict.fromkeys(without_digits(name).replace("#", "*") for name in names)]
        if start and where.endswith(" more"):  # Lists of different lengths have no one range.
            where = listed(patterns)
        place = f"in or next to {where}"
        if len({sentence.place.preposition for sentence in group}) == 1:
            is_alike = len({sentence.place.layer for sentence in group}) == 1
            place = f"{first.place.preposition} {first.place.layer * is_alike}{where}"
        text = f"{start}{_relative(first.what, first)} {place}{_relative(first.tail, first)}"
        if not start.startswith(f"in all {len(group):,} "):
            counts.insert(0, counted(len(group), "place"))
        # Sentences may share one excerpt that shows all their places.
        if not all(sentence.lines is lines for sentence in group[1:]) or not lines:
            lines += ((" ", f"… and the same in {counted(len(group) - 1, 'more place')}"),)
    text += f" ({', '.join(counts)})" if counts else ""
    before = tuple(node for sentence in group for node in sentence.before)
    after = tuple(node for sentence in group for node in sentence.after)
    return Difference(first.kind, where, text, before, after, lines)
