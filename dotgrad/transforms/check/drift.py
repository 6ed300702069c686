"""Gradients that vanish or explode.

A parameter counts only if both its own gradient and that of every op that applies it are past
the threshold. Either alone raises false alarms: a bias before BatchNorm has no gradient by
design, global pooling thins that of the ops, and an RNN's early steps fade while its weights learn.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dotgrad.model.findings import Finding, Severity
from dotgrad.transforms.check.case import Case, spanned
from dotgrad.transforms.check.flow import Trail, has_vanished, ratio, step, trails
from dotgrad.wording import counted

_SATURATING = ("Softmax", "Sigmoid", "Tanh")
_SATURATED = "A saturated {} is the first thing to look at: print its input, and scale the data."
_AFTER_SOFTMAX = (
    " Give the loss raw scores, since cross_entropy applies its own Softmax. A loss that is the "
    "plain sum of a Softmax has no gradient either."
)
_UNTRAINED_NORMS = (
    "That is to be expected here: BatchNorm is in evaluation mode and has seen no data, so it "
    "normalises nothing. Measure in training mode, or load trained weights."
)


class _Way(NamedTuple):
    """What tells the two rules apart. `sign` makes a change in this direction positive."""

    rule: str
    verb: str
    sign: int
    threshold: float
    jump: Callable[[Trail], int | None]
    remedy: str


def vanishing(case: Case) -> Iterator[Finding]:
    remedy = "Use ReLU or GELU with Kaiming initialisation, normalisation or skip connections."
    way = _Way("vanishing", "falls", -1, case.vanishing, lambda trail: trail.cliff, remedy)
    found = trails(case)
    yield from list(_drifts(case, found, way)) or _fading_steps(case, found)


def exploding(case: Case) -> Iterator[Finding]:
    remedy = "Use smaller initial weights or normalisation, and clip with clip_grad_norm_."
    way = _Way("exploding", "grows", 1, case.exploding, lambda trail: trail.spike, remedy)
    return _drifts(case, trails(case), way)


def _drifts(case: Case, found: dict[int, Trail], way: _Way) -> Iterator[Finding]:
    untrained = case.graph.facts.untrained_batch_norm
    for jump_place, group in _by_cause(case, found, way, untrained).items():
        ends = list(group.values())
        if jump_place is None:
            ends = [end for end in ends if way.jump(found[end]) is None] or ends
        path = _path(found, max(ends, key=lambda node: way.sign * case.sizes[node]))
        jump = way.jump(found[path[-1]])
        start, evidence, remedy = (
            _gradual(case, found, path, way) if jump is None else _sudden(case, path, jump, way)
        )
        severity: Severity = "warning"
        if jump_place is None and untrained:
            severity, remedy = "info", _UNTRAINED_NORMS
        reach = "" if case.is_log else f" This affects {case.amount(group)}."
        nodes = tuple(dict.fromkeys([start, *group.values()]))
        yield Finding(way.rule, severity, case.where(start), f"{evidence}{reach} {remedy}", nodes)


def _by_cause(
    case: Case, found: dict[int, Trail], way: _Way, untrained: bool
) -> dict[object, dict[int, int]]:
    """The affected parameters with their ops, by the place of a jump; None for a gradual drift."""
    affected, own_sizes = {}, _own_sizes(case)
    for subject, users in case.users.items():
        user = max(users, key=case.sizes.__getitem__)
        sizes = (case.sizes[user], own_sizes.get(subject, case.sizes[user]))
        user = case.stops.get(user, user)  # It may have underflowed to zero.
        if user in found and all(
            _is_past(size, found[user], way) for size in (*sizes, case.sizes[user])
        ):
            affected[subject] = user
    jumps = {user: way.jump(found[user]) for user in affected.values()}
    # Activations drift along with gradients, and then a product with one looks like a jump.
    drifting = untrained or None in jumps.values()
    groups: dict[object, dict[int, int]] = {}
    for subject, user in affected.items():
        jump = jumps[user]
        op = None if jump is None else case.giver.get(jump, jump)
        is_own_cause = op is not None and (not drifting or case.label(op) in _SATURATING)
        place = case.kind_of_place(op) if op is not None and is_own_cause else None
        groups.setdefault(place, {})[subject] = user
    return groups


def _own_sizes(case: Case) -> dict[int, float]:
    """A bias may have no gradient by design, so it is as well off as its layer's weight."""
    sizes = {subject: case.sizes[subject] for subject in case.users if subject in case.sizes}
    named = {case.graph.nodes[subject].name or "": subject for subject in sizes}
    for name, subject in named.items():
        weight = named.get(name.removesuffix("bias") + "weight", subject)
        sizes[subject] = max(sizes[subject], sizes[weight])
    return sizes


def _is_past(size: float, trail: Trail, way: _Way) -> bool:
    return way.sign * size > way.sign * trail.level * way.threshold


def _path(found: dict[int, Trail], end: int) -> list[int]:
    """The measured nodes from the start of a trail to `end`."""
    path = [end]
    while (previous := found[path[-1]].previous) is not None:
        path.append(previous)
    return path[::-1]


def _sudden(case: Case, path: list[int], jump: int, way: _Way) -> tuple[int, str, str]:
    op, end = case.giver.get(jump, jump), path[-1]
    final = all(case.graph.nodes[each].kind == "output" for each in case.consumers[op])
    place = f"at {case.described(op)}"
    if op != jump:
        place = f"just behind {'the final ' * final}{case.described(op)}"
    if jump == path[0]:
        evidence = f"The gradient's norm is already {_size(case, jump)} {place}."
    else:
        before = _size(case, path[path.index(jump) - 1])
        evidence = f"The gradient's norm {way.verb} from {before} to {_size(case, jump)} {place}."
    norms = [_norm(case, node) for node in (jump, end)]
    further = ratio(norms[1], norms[0]) ** way.sign
    if further >= 2:
        first = "the first layer, " * (end == min(case.sizes))
        evidence += f" It {way.verb} a further {_factor(further)} to {first}"
        evidence += f"{case.where(end)}, where it is {_size(case, end)}."
    label = case.label(op)
    if way.sign < 0 and label in _SATURATING:
        return op, evidence, _SATURATED.format(label) + _AFTER_SOFTMAX * (label == "Softmax")
    return op, evidence, "Look first at the scale of that op's inputs and weights."


def _gradual(
    case: Case, found: dict[int, Trail], path: list[int], way: _Way
) -> tuple[int, str, str]:
    top, end = path[0], path[-1]
    start = next(node for node in path if _is_past(case.sizes[node], found[node], way))
    evidence = (
        f"The gradient's RMS {way.verb} from {case.sizes[top]:.1e} at {case.where(top)} to "
        f"{case.sizes[end]:.1e} at {case.where(end)}, "
        f"{_factor(ratio(case.sizes[end], case.sizes[top]) ** way.sign)} over "
        f"{counted(len(path) - 1, 'record' if case.is_log else 'op')}. "
        f"It passes the threshold at {case.described(start)}."
    )
    decades: dict[str, list[float]] = defaultdict(list)
    for previous, node in itertools.pairwise(path):
        decades[case.label(previous)].append(way.sign * math.log10(step(case, previous, node)))
    if decades and not case.is_log:
        label, steps = max(decades.items(), key=lambda item: sum(item[1]))
        each = _factor(10 ** (sum(steps) / len(steps)))
        evidence += (
            f" The largest share is that of {counted(len(steps), f'{label} op')}, {each} each."
        )
    return start, evidence, way.remedy


def _fading_steps(case: Case, found: dict[int, Trail]) -> Iterator[Finding]:
    """Shared weights that learn from their last uses only, as those of an unrolled RNN do."""
    worst: tuple[int, int, int] | None = None
    faded_parameters = []
    for subject, users in case.users.items():
        faded = [user for user in users if has_vanished(case, found, user)]
        if 1 < len(faded) < len(users):
            faded += [user for user in users if case.sizes[user] == 0]
            faded_parameters.append(subject)
            worst = max(worst or (0, 0, 0), (len(faded), len(users), max(faded)))
    if worst:
        text = (
            f"The gradient has vanished in {worst[0]:,} of the {worst[1]:,} steps that use these "
            "weights. They still learn from the other steps, but nothing of what lies further "
            "back. That is usual in a fresh RNN, and matters if the task needs a long memory."
        )
        where = spanned(case.holders(faded_parameters).values())
        yield Finding("vanishing", "info", where, text, (worst[2],))


def _norm(case: Case, node: int) -> float:
    gradient = case.graph.nodes[node].grad
    return (gradient and gradient.norm) or case.sizes[node]


def _size(case: Case, node: int) -> str:
    norm, rms = _norm(case, node), case.sizes[node]
    return f"{norm:.1e}" if norm == rms else f"{norm:.1e} (RMS {rms:.1e})"


def _factor(factor: float) -> str:
    """
    >>> _factor(4.26), _factor(42.98), _factor(3.1e7)
    ('4.3×', '43×', '3e+07×')
    """
    return (
        f"{factor:.1f}×" if factor < 10 else f"{factor:,.0f}×" if factor < 1e4 else f"{factor:.0e}×"
    )
