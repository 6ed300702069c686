"""A sentence about one place, and how the same sentence about many places becomes one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dotgrad.base.wording import clipped, counted, setting_name, short_numbers
from dotgrad.model.diff import Difference, Kind, Sign
from dotgrad.model.names import sorted_span_name, without_digits
from dotgrad.transforms.diff.describe.places import Location

Lines = list[tuple[Sign, str]]

_MOST_LINES = 8


class Sentence(NamedTuple):
    """Reads "{what} {place}{tail} ({op_count} ops)".

    Attributes:
        op_count: Ops added or removed, where the sentence should say so.
        alone: The sentence is not to be merged with others like it.
    """

    kind: Kind
    what: str
    place: Location
    before: Sequence[int]
    after: Sequence[int]
    lines: Lines
    tail: str = ""
    op_count: int = 0
    alone: bool = False


def setting_text(key: str, was: str, now: str) -> str:
    """
    >>> setting_text("scale", "0.35355339", "1"), setting_text("other", "0.1000001", "0.1000002")
    ('scale 0.3536 → 1', 'constant 0.1000001 → 0.1000002')
    """
    if key == "is_causal":
        return "gains a causal mask" if now == "True" else "loses its causal mask"
    was, now = short_numbers([was, now])
    return f"{setting_name(key)} {clipped(was, 40)} → {clipped(now, 40)}"


def excerpt(sign: Sign, nodes: Sequence[int], line: Callable[[int], str]) -> Lines:
    shown = nodes if len(nodes) <= _MOST_LINES else nodes[: _MOST_LINES - 2]
    lines: Lines = [(sign, line(node)) for node in shown]
    if len(shown) < len(nodes):
        lines.append((sign, f"… {len(nodes) - len(shown):,} more"))
    return lines


def merged(sentences: Iterable[Sentence]) -> list[Difference]:
    """One sentence for an edit that was made thrice, or twice in like places."""
    sentences = list(sentences)
    times = Counter((sentence.kind, sentence.what, sentence.tail) for sentence in sentences)
    groups: dict[object, list[Sentence]] = {}
    for number, sentence in enumerate(sentences):
        edit = sentence.kind, sentence.what, sentence.tail
        key = edit if times[edit] > 2 else (edit, without_digits(sentence.place.name))
        groups.setdefault(number if sentence.alone else key, []).append(sentence)
    return [_difference(group) for group in groups.values()]


def _difference(group: list[Sentence]) -> Difference:
    first = group[0]
    op_count = sum(sentence.op_count for sentence in group)
    counts = [counted(op_count, "op")] if op_count else []
    where, place, lines = first.place.name, str(first.place), first.lines
    if len(group) > 1:
        where = sorted_span_name(sentence.place.name for sentence in group)
        if len({sentence.place.preposition for sentence in group}) == 1:
            is_alike = len({sentence.place.layer for sentence in group}) == 1
            place = f"{first.place.preposition} {first.place.layer * is_alike}{where}"
        else:
            place = f"in or next to {where}"
        counts.insert(0, counted(len(group), "place"))
        lines = [*lines, (" ", f"… and the like in {counted(len(group) - 1, 'more place')}")]
    text = f"{first.what} {place}{first.tail}" + (f" ({', '.join(counts)})" if counts else "")
    return Difference(
        first.kind,
        where,
        text,
        tuple(dict.fromkeys(node for sentence in group for node in sentence.before)),
        tuple(dict.fromkeys(node for sentence in group for node in sentence.after)),
        tuple(lines),
    )
