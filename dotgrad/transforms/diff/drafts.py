"""A sentence about one place, and how the same sentence about many places becomes one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dotgrad.model.diff import Difference, Kind, Sign
from dotgrad.transforms.diff.names import summarised, without_digits
from dotgrad.transforms.diff.places import Place
from dotgrad.wording import counted

Lines = list[tuple[Sign, str]]

_MOST_LINES = 8


class Draft(NamedTuple):
    """Reads "{what} {place}{tail} ({op_count} ops)".

    Attributes:
        op_count: Ops added or removed, where the sentence should say so.
        alone: The sentence is not to be merged with others like it.
    """

    kind: Kind
    what: str
    place: Place
    before: Sequence[int]
    after: Sequence[int]
    lines: Lines
    tail: str = ""
    op_count: int = 0
    alone: bool = False


def excerpt(sign: Sign, nodes: Sequence[int], line: Callable[[int], str]) -> Lines:
    shown = nodes if len(nodes) <= _MOST_LINES else nodes[: _MOST_LINES - 2]
    lines: Lines = [(sign, line(node)) for node in shown]
    if len(shown) < len(nodes):
        lines.append((sign, f"… {len(nodes) - len(shown):,} more"))
    return lines


def merged(drafts: Iterable[Draft]) -> list[Difference]:
    """One sentence for an edit that was made thrice, or twice in like places."""
    drafts = list(drafts)
    times = Counter((draft.kind, draft.what, draft.tail) for draft in drafts)
    groups: dict[object, list[Draft]] = {}
    for number, draft in enumerate(drafts):
        edit = draft.kind, draft.what, draft.tail
        key = edit if times[edit] > 2 else (edit, without_digits(draft.place.name))
        groups.setdefault(number if draft.alone else key, []).append(draft)
    return [_difference(group) for group in groups.values()]


def _difference(group: list[Draft]) -> Difference:
    first = group[0]
    op_count = sum(draft.op_count for draft in group)
    counts = [counted(op_count, "op")] if op_count else []
    where, place, lines = first.place.name, str(first.place), first.lines
    if len(group) > 1:
        where = summarised(draft.place.name for draft in group)
        if len({draft.place.preposition for draft in group}) == 1:
            place = f"{first.place.preposition} {where}"
        else:
            place = f"in or next to {where}"
        counts.insert(0, counted(len(group), "place"))
        lines = [*lines, (" ", f"… and the like in {counted(len(group) - 1, 'more place')}")]
    text = f"{first.what} {place}{first.tail}" + (f" ({', '.join(counts)})" if counts else "")
    return Difference(
        first.kind,
        where,
        text,
        tuple(dict.fromkeys(node for draft in group for node in draft.before)),
        tuple(dict.fromkeys(node for draft in group for node in draft.after)),
        tuple(lines),
    )
