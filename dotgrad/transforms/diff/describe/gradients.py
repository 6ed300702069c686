"""Describes gradients that changed while the ops did not: by freezing, by a cut, or in size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from dotgrad.base.errors import DotgradError
from dotgrad.base.groups import grouped
from dotgrad.base.wording import counted, rounded
from dotgrad.model.diff import Difference, DifferenceKind, Pair
from dotgrad.model.graph import NO_GRAD_MODES
from dotgrad.model.names import CONTAINERS, lineage, numbered_series, sorted_span_name
from dotgrad.model.node import Status
from dotgrad.transforms.diff.describe.sentences import excerpt, of_pairs, pair_lines
from dotgrad.transforms.diff.match.edits import Edits, Stop
from dotgrad.transforms.diff.places import Places

# A gradient that changed by less than this factor is within the noise of two batches.
_LARGE_FACTOR = 10
# Gradients this far below the median are rounding noise, as that of a bias before a batch norm.
_NOISE = 1e-5


def flow_changes(edits: Edits) -> Iterator[Difference]:
    """Frozen layers, `detach` and `no_grad`. A cut includes the parameters that are behind it."""
    old, new = edits.first.nodes, edits.second.nodes
    restated = grouped(edits.restated, lambda pair: (old[pair[0]].status, new[pair[1]].status))
    cuts = grouped(edits.stops, lambda x: (x.is_new, x.label if x.label in NO_GRAD_MODES else None))
    for (is_new, mode), stops in cuts.items():
        behind = restated.pop((None, "detached") if is_new else ("detached", None), [])
        yield _cut(edits, stops, mode, behind)
    for statuses, pairs in restated.items():
        before, after = zip(*pairs, strict=True)
        yield status_change(edits.new, [*after], *statuses)._replace(before=before, after=after)


def _cut(edits: Edits, stops: list[Stop], mode: str | None, behind: list[Pair]) -> Difference:
    """The gradient stops in the same one of the two graphs at all of the `stops`."""
    is_new = stops[0].is_new
    places, partners = (edits.new, edits.backward) if is_new else (edits.old, edits.forward)
    side, other = places.side, edits.first if is_new else edits.second
    if mode:
        inside = [
            op
            for op in side.ops
            if side.detail((op, 0)).label == mode != other.detail((partners[op], 0)).label
        ]
        modules = [*places.whole_modules(inside)] or map(
            places.module, inside or [stops[0].pair[is_new]]
        )
        where = sorted_span_name(module or "the model" for module in modules)
        text = f"{mode} {places.verb} around {where}"
    else:
        where = sorted_span_name(_entered(places, x.source, x.pair[is_new]) for x in stops)
        place = f"before {where}"
        if not any(side.is_op(stop.source) for stop in stops):
            where = sorted_span_name(places.label(stop.source) for stop in stops)
            place = f"at {where}"
        text = f"the graph is {'cut' if is_new else 'no longer cut'} {place}"
        text += f" by {stops[0].label}" if stops[0].label and is_new else ""
    text += gradient_clause(len(behind), is_lost=is_new)
    lines = excerpt(" ", sorted({stop.pair[is_new] for stop in stops}), places.line)
    pairs = [*[stop.pair for stop in stops], *behind]
    return of_pairs("cut" if is_new else "reconnected", where, text, pairs, lines)


def _entered(places: Places, source: int, target: int) -> str:
    """The outermost module that an edge enters, or else the op."""
    ours, theirs = (lineage(places.module(node) or "") for node in (target, source))
    entered = [module for module in ours if module not in theirs]
    blocks = [x for x in entered if places.classes.get(x) not in CONTAINERS] or entered
    return blocks[0] if blocks else places.title(target)


def gradient_clause(count: int, *, is_lost: bool) -> str:
    """Such as "; 2 parameter tensors get no gradient". It is empty for none."""
    return f"; {counted(count, 'parameter tensor')} {get_gradient(count, is_lost)}" if count else ""


def get_gradient(count: int, is_lost: bool) -> str:
    verb = "gets" if count == 1 else "get"
    return f"{verb} no gradient" if is_lost else f"now {verb} a gradient"


def status_change(
    places: Places, leaves: list[int], was: Status | None, now: Status | None
) -> Difference:
    """The sentence names these parameters, or all the others if that is shorter."""
    names = places.covering(leaves)[0]
    others = {x for x in places.side.tensors if places.nodes[x].is_parameter}.difference(leaves)
    series, rest = numbered_series(names), places.covering(others)[0]
    where = subject = sorted_span_name(names)
    if len(series) > 3 >= len(numbered_series(rest)):
        subject = f"everything except {sorted_span_name(rest)}" if rest else "everything"
    kind: DifferenceKind = "unfrozen" if now in (None, "hidden") else "frozen"
    what = f"{was or 'trained'} → {now or 'trained'}"
    if "frozen" in (was, now):
        what = kind if kind == "unfrozen" or now == "frozen" else f"unfrozen, but {now}"
    text = f"{subject} {what} ({counted(len(leaves), 'parameter tensor')})"
    lines = excerpt(" ", series if len(series) > 3 else [], sorted_span_name)
    return Difference(kind, where, text, lines=lines)


def size_changes(edits: Edits) -> Iterator[Difference]:
    """Gradients that changed much, reported by parameter where those were measured."""
    from statistics import median  # It is slow to import.

    old, new, forward = _sizes(edits.old, "first"), _sizes(edits.new, "second"), edits.forward
    sizes = {(a, forward[a]): (old[a], new[forward[a]]) for a in old if forward[a] in new}
    sizes = {x: size for x, size in sizes.items() if edits.new.nodes[x[1]].kind == "leaf"} or sizes
    floors = [
        _NOISE * median([size[at] for size in sizes.values() if size[at] < math.inf] or [0])
        for at in (0, 1)
    ]
    large = [pair for pair, (was, now) in sizes.items() if was > floors[0] or now > floors[1]]
    for trend, pairs in grouped(large, lambda pair: _trend(*sizes[pair])).items():
        if trend in ("smaller", "larger"):
            pairs.sort(key=lambda pair: min(sizes[pair]) / max(sizes[pair]))
            trend = f"up to {rounded(max(sizes[pairs[0]]) / min(sizes[pairs[0]]))}× {trend}"
        if trend:
            where = edits.new.name_of(b for _, b in pairs)
            text = f"gradients are {trend} in {where} ({counted(len(pairs), 'tensor')})"
            lines = pair_lines(
                pairs, partial(_line, edits.old, old), partial(_line, edits.new, new)
            )
            yield of_pairs("gradient", where, text, pairs, lines)


def _sizes(places: Places, which: str) -> dict[int, float]:
    found = {index: node.grad.size for index, node in enumerate(places.nodes) if node.grad}
    if not found:
        raise DotgradError(f"the {which} graph has no gradients; export it with --grads")
    return {index: size for index, size in found.items() if size is not None}


def _line(places: Places, sizes: dict[int, float], node: int) -> str:
    size = f"{sizes[node]:.3g}" if sizes[node] < math.inf else "not finite"
    return f"{places.label(node)}  {size}"


def _trend(was: float, now: float) -> str | None:
    if was == now or max(was, now) < _LARGE_FACTOR * min(was, now):
        return None
    if math.inf in (was, now):
        return "finite again" if was == math.inf else "no longer finite"
    if 0 in (was, now):
        return "no longer zero" if was == 0 else "now zero"
    return "larger" if now > was else "smaller"
