"""Describes where the same ops pass on other gradients: frozen layers, `detach` and `no_grad`."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.base.wording import counted
from dotgrad.model.diff import Difference, Kind, Pair
from dotgrad.model.names import numbered_series, sorted_span_name
from dotgrad.model.node import Status
from dotgrad.transforms.diff.describe.places import Places
from dotgrad.transforms.diff.describe.sentences import excerpt
from dotgrad.transforms.diff.match.edits import Edits, Stop

_MODES = ("no_grad", "inference_mode")


def gradient_changes(edits: Edits, old: Places, new: Places) -> Iterator[Difference]:
    """A cut is reported together with the parameters that lose their gradient."""
    restated: dict[tuple[Status | None, Status | None], list[Pair]] = {}
    for a, b in edits.restated:
        was, now = edits.first.nodes[a].status, edits.second.nodes[b].status
        restated.setdefault((was, now), []).append((a, b))
    cuts: dict[tuple[bool, str | None], list[Stop]] = {}
    for stop in edits.stops:
        mode = stop.label if stop.label in _MODES else None
        cuts.setdefault((stop.is_new, mode), []).append(stop)
    for (is_new, mode), stops in cuts.items():
        behind = restated.pop((None, "detached") if is_new else ("detached", None), [])
        yield _cut(new if is_new else old, stops, mode, behind)
    for statuses, pairs in restated.items():
        before, after = zip(*pairs, strict=True)
        yield status_change(new, [*after], *statuses)._replace(before=before, after=after)


def _cut(places: Places, stops: list[Stop], mode: str | None, behind: list[Pair]) -> Difference:
    """`places` are those of the graph in which the gradient stops."""
    is_new, side = stops[0].is_new, places.side
    users = sorted({stop.pair[is_new] for stop in stops})
    if mode:
        inside = [op for op in side.ops if side.detail((op, 0)).label == mode]
        where = sorted_span_name(places.outermost(inside))
        text = f"{mode} {'added' if is_new else 'removed'} around {where}"
    else:
        where = sorted_span_name(places.after_edge(x.source, x.pair[is_new]) for x in stops)
        place = f"before {where}"
        if not any(side.is_op(stop.source) for stop in stops):
            where = sorted_span_name(places.label(stop.source) for stop in stops)
            place = f"at {where}"
        text = f"the graph is {'cut' if is_new else 'no longer cut'} {place}"
        text += f" by {stops[0].label}" if stops[0].label and is_new else ""
    if behind:
        verb = "gets" if len(behind) == 1 else "get"
        text += f"; {counted(len(behind), 'parameter tensor')} "
        text += f"{verb} no gradient" if is_new else f"now {verb} a gradient"
    before, after = zip(*dict.fromkeys([*[stop.pair for stop in stops], *behind]), strict=True)
    lines = tuple(excerpt(" ", users, places.line))
    return Difference("cut" if is_new else "reconnected", where, text, before, after, lines)


def status_change(
    places: Places, leaves: list[int], was: Status | None, now: Status | None
) -> Difference:
    """The parameters are named, or the others if that is shorter."""
    side = places.side
    names = places.covering(leaves)[0]
    others = {leaf for leaf in side.tensors if side.nodes[leaf].is_parameter}.difference(leaves)
    series, rest = numbered_series(names), places.covering(others)[0]
    where = subject = sorted_span_name(names)
    if len(series) > 3 and len(numbered_series(rest)) < min(4, len(series)):
        subject = f"everything except {sorted_span_name(rest)}" if rest else "everything"
    kind: Kind = "unfrozen" if now in (None, "hidden") else "frozen"
    if "frozen" in (was, now):
        what = "frozen" if now == "frozen" else "unfrozen" + f", but {now}" * (kind == "frozen")
    else:
        what = f"{was or 'trained'} → {now or 'trained'}"
    text = f"{subject} {what} ({counted(len(leaves), 'parameter tensor')})"
    lines = excerpt(
        " ", range(len(series) * (len(series) > 3)), lambda at: sorted_span_name(series[at])
    )
    return Difference(kind, where, text, lines=tuple(lines))
