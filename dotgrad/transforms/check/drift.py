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

from dotgrad.base.wording import counted
from dotgrad.model.findings import Finding, Severity
from dotgrad.transforms.check.checked_graph import CheckedGraph, finding_in
from dotgrad.transforms.check.flow import GradientPath, gradient_paths, has_vanished, ratio, step

_FLUSHED = 1e-6  # An RMS at which float16 has about four bits left.
_SATURATING = ("Softmax", "Sigmoid", "Tanh")
_SATURATED = "A saturated {} is the likely cause: print its input, and normalise the data."
_AFTER_SOFTMAX = (
    " Give cross_entropy raw scores, since it applies Softmax itself. Also, a loss that is just "
    "the sum of a Softmax has no gradient."
)
_UNTRAINED_NORMS = (
    "That is expected here: BatchNorm is in evaluation mode and has seen no data, so it normalises "
    "nothing. Measure in training mode, or load trained weights."
)


class _Direction(NamedTuple):
    """What tells the two rules apart. `sign` makes a change in this direction positive."""

    rule: str
    verb: str
    sign: int
    threshold: float
    jump: Callable[[GradientPath], int | None]
    remedy: str


def vanishing(checked: CheckedGraph) -> Iterator[Finding]:
    remedy = "Use ReLU or GELU with Kaiming initialisation, normalisation or skip connections."
    direction = _Direction(
        "vanishing", "falls", -1, checked.vanishing, lambda path: path.sudden_fall, remedy
    )
    found = gradient_paths(checked)
    yield from (
        [*_flushed(checked)]
        or [*_drifts(checked, found, direction)]
        or _fading_steps(checked, found)
    )


def exploding(checked: CheckedGraph) -> Iterator[Finding]:
    remedy = (
        "Use smaller initial weights, normalisation or a lower learning rate, and clip with "
        "clip_grad_norm_."
    )
    direction = _Direction(
        "exploding", "grows", 1, checked.exploding, lambda path: path.sudden_rise, remedy
    )
    return _drifts(checked, gradient_paths(checked), direction)


def _drifts(
    checked: CheckedGraph, found: dict[int, GradientPath], direction: _Direction
) -> Iterator[Finding]:
    untrained = checked.graph.facts.untrained_batch_norm
    for jump_place, group in _by_cause(checked, found, direction, untrained).items():
        ends = list(group.values())
        if jump_place is None:
            ends = [end for end in ends if direction.jump(found[end]) is None] or ends
        path = _path(found, max(ends, key=lambda node: direction.sign * checked.sizes[node]))
        jump = direction.jump(found[path[-1]])
        start, evidence, remedy = (
            _gradual(checked, found, path, direction)
            if jump is None
            else _sudden(checked, path, jump, direction)
        )
        severity: Severity = "warning"
        if jump_place is None and untrained:
            severity, remedy = "info", _UNTRAINED_NORMS
        reach = "" if checked.is_log else f" This affects {checked.amount(group)}."
        users = list(group.values())
        if checked.is_log:
            users = [layer for user in users for layer in _weighted_layers(checked, user) or [user]]
        nodes = tuple(dict.fromkeys([start, *users]))
        yield Finding(
            direction.rule, severity, checked.where(start), f"{evidence}{reach} {remedy}", nodes
        )


def _weighted_layers(checked: CheckedGraph, node: int) -> list[int]:
    """A log names no parameters. These are the layers that learn from one of its gradients."""
    inputs, chain = checked.graph.inputs, [node]
    while (sources := inputs[chain[-1]]) and sources[0] < chain[-1]:
        if sources[0] in checked.sizes:
            break
        chain.append(sources[0])
    return [each for each in chain if checked.category(each) == "linear"]


def _by_cause(
    checked: CheckedGraph, found: dict[int, GradientPath], direction: _Direction, untrained: bool
) -> dict[object, dict[int, int]]:
    """The affected parameters with their ops, by the place of a jump; None for a gradual drift."""
    affected, own_sizes = {}, _own_sizes(checked)
    for subject, users in checked.users.items():
        user = max(users, key=checked.sizes.__getitem__)
        sizes = (checked.sizes[user], own_sizes.get(subject, checked.sizes[user]))
        user = checked.zero_sources.get(user, user)  # It may have underflowed to zero.
        if user in found and all(
            _is_past(size, found[user], direction) for size in (*sizes, checked.sizes[user])
        ):
            affected[subject] = user
    jumps = {user: direction.jump(found[user]) for user in affected.values()}
    # Activations drift along with gradients, and then a product with one looks like a jump.
    drifting = untrained or None in jumps.values()
    groups: dict[object, dict[int, int]] = {}
    for subject, user in affected.items():
        jump = jumps[user]
        op = None if jump is None else checked.main_consumer.get(jump, jump)
        is_own_cause = op is not None and (not drifting or checked.op(op) in _SATURATING)
        place = checked.kind_of_place(op) if op is not None and is_own_cause else None
        groups.setdefault(place, {})[subject] = user
    return groups


def _own_sizes(checked: CheckedGraph) -> dict[int, float]:
    """A bias may have no gradient by design, so it is as well off as its layer's weight."""
    sizes = {
        subject: checked.sizes[subject] for subject in checked.users if subject in checked.sizes
    }
    named = {checked.graph.nodes[subject].name or "": subject for subject in sizes}
    for name, subject in named.items():
        weight = named.get(name.removesuffix("bias") + "weight", subject)
        sizes[subject] = max(sizes[subject], sizes[weight])
    return sizes


def _is_past(size: float, path: GradientPath, direction: _Direction) -> bool:
    return direction.sign * size > direction.sign * path.level * direction.threshold


def _path(found: dict[int, GradientPath], end: int) -> list[int]:
    """The measured nodes from the start of a path to `end`."""
    path = [end]
    while (previous := found[path[-1]].previous) is not None:
        path.append(previous)
    return path[::-1]


def _sudden(
    checked: CheckedGraph, path: list[int], jump: int, direction: _Direction
) -> tuple[int, str, str]:
    op, end = checked.main_consumer.get(jump, jump), path[-1]
    final = all(checked.graph.nodes[each].kind == "output" for each in checked.consumers[op])
    place = f"at {checked.described(op)}"
    if op != jump:
        place = f"after it passes back through {'the final ' * final}{checked.described(op)}"
    if jump == path[0]:
        evidence = f"The gradient's norm is already {_size(checked, jump)} {place}."
    else:
        before = _size(checked, path[path.index(jump) - 1])
        evidence = (
            f"The gradient's norm {direction.verb} from {before} to {_size(checked, jump)} {place}."
        )
    norms = [_norm(checked, node) for node in (jump, end)]
    further = ratio(norms[1], norms[0]) ** direction.sign
    if further >= 2:
        evidence += f" It {direction.verb} a further {_factor(further)} to {_end(checked, end)}, "
        evidence += f"where it is {_size(checked, end)}."
    label = checked.op(op)
    if direction.sign < 0 and label in _SATURATING:
        return op, evidence, _SATURATED.format(label) + _AFTER_SOFTMAX * (label == "Softmax")
    return op, evidence, "Check the scale of that op's inputs and weights."


def _end(checked: CheckedGraph, node: int) -> str:
    """A log may measure nothing of a model's first layers."""
    if node != min(checked.sizes):
        return checked.where(node)
    if checked.is_log and checked.graph.inputs[node]:
        return f"the {checked.described(node)}"
    return f"the first layer, {checked.where(node)}"


def _gradual(
    checked: CheckedGraph, found: dict[int, GradientPath], path: list[int], direction: _Direction
) -> tuple[int, str, str]:
    top, end = path[0], path[-1]
    start = next(node for node in path if _is_past(checked.sizes[node], found[node], direction))
    gradient = checked.graph.nodes[end].grad
    measure = "norm" if gradient and gradient.rms is None and gradient.shape is None else "RMS"
    evidence = (
        f"The gradient's {measure} {direction.verb} from {checked.sizes[top]:.1e} at "
        f"{checked.where(top)} to {checked.sizes[end]:.1e} at {checked.where(end)}, "
        f"{_factor(ratio(checked.sizes[end], checked.sizes[top]) ** direction.sign)} over "
        f"{counted(len(path) - 1, 'record' if checked.is_log else 'op')}. "
        f"It passes the threshold at {checked.described(start)}."
    )
    decades: dict[str, list[float]] = defaultdict(list)
    for previous, node in itertools.pairwise(path):
        decades[checked.layers.label(previous)].append(
            direction.sign * math.log10(step(checked, previous, node))
        )
    if decades and not checked.is_log:
        label, steps = max(decades.items(), key=lambda item: sum(item[1]))
        each = _factor(10 ** (sum(steps) / len(steps)))
        evidence += (
            f" The largest part comes from {counted(len(steps), f'{label} op')}, {each} each."
        )
    return start, evidence, direction.remedy


def _flushed(checked: CheckedGraph) -> Iterator[Finding]:
    """The first gradient that is so small that float16 has turned much of it into zeros."""
    nodes, scale = checked.graph.nodes, checked.graph.facts.loss_scale or 1
    for index in checked.backward_order:
        op = checked.main_consumer.get(index, index)
        after, before = nodes[index].grad, nodes[op].grad
        if nodes[index].dtype != "float16" or not (after and before and before.rms):
            continue
        lost = (after.zero_share or 0) - (before.zero_share or 0)
        keeps_all = checked.op(op) in ("Cast", "Mean") or checked.category(op) in ("loss", "linear")
        is_tiny = (after.rms or before.rms) * scale < _FLUSHED
        if keeps_all and is_tiny and lost >= 0.25:
            text = (
                f"float16 flushes {lost:.0%} of the gradient to zero at {checked.described(op)}, "
                "since its smallest number is 6e-08. Scale the loss with an enabled "
                "torch.amp.GradScaler, or compute in bfloat16."
            )
            yield Finding("vanishing", "warning", checked.where(index), text, (index,))
            return


def _fading_steps(checked: CheckedGraph, found: dict[int, GradientPath]) -> Iterator[Finding]:
    """Shared weights that learn from their last uses only, as those of an unrolled RNN do."""
    worst: tuple[int, int, int] | None = None
    faded_parameters = []
    for subject, users in checked.users.items():
        faded = [user for user in users if has_vanished(checked, found, user)]
        if 1 < len(faded) < len(users):
            faded += [user for user in users if checked.sizes[user] == 0]
            faded_parameters.append(subject)
            worst = max(worst or (0, 0, 0), (len(faded), len(users), max(faded)))
    if worst:
        text = (
            f"The gradient has vanished in {worst[0]:,} of the {worst[1]:,} steps that use these "
            "weights. The weights still learn from the recent steps, but not from the early ones. "
            "That is usual in an untrained RNN, and matters only if the task needs a long memory."
        )
        places = checked.outermost_modules(faded_parameters).values()
        yield finding_in("vanishing", "info", places, text, [worst[2]])


def _norm(checked: CheckedGraph, node: int) -> float:
    gradient = checked.graph.nodes[node].grad
    return (gradient and gradient.norm) or checked.sizes[node]


def _size(checked: CheckedGraph, node: int) -> str:
    norm, rms = _norm(checked, node), checked.sizes[node]
    return f"{norm:.1e}" if norm == rms else f"{norm:.1e} (RMS {rms:.1e})"


def _factor(factor: float) -> str:
    """
    >>> _factor(4.26), _factor(42.98), _factor(3.1e7)
    ('4.3×', '43×', '3e+07×')
    """
    return (
        f"{factor:.1f}×" if factor < 10 else f"{factor:,.0f}×" if factor < 1e4 else f"{factor:.0e}×"
    )
