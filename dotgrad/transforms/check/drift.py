"""`vanishing` and `exploding`.

A parameter counts only if both its own gradient and that of every op that uses it are past the
threshold. Either alone gives false alarms: a bias before BatchNorm has no gradient by design,
global pooling lowers that of the ops, and an RNN's early steps fade while its weights learn.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from dotgrad.base.wording import counted
from dotgrad.model.findings import Finding, Severity
from dotgrad.transforms.check.checked_graph import CheckedGraph, in_text
from dotgrad.transforms.check.references import change_between, ratio

_FLUSHED = 1e-6  # An RMS at which float16 has about four bits left.
_DENSE = ("Cast", "Mean")  # Like losses and products, these make no zeros of their own.
_SATURATING = ("Softmax", "Sigmoid", "Tanh")
_SATURATED = "A saturated {} is the likely cause: print its input, and normalise the data."
_AFTER_SOFTMAX = (
    " Give cross_entropy raw scores, since it applies Softmax itself. Also, a loss that is just "
    "the sum of a Softmax has no gradient."
)
_UNTRAINED_NORMS = (
    "That is expected here: BatchNorm is in evaluation mode and has seen no data, so it "
    "normalises nothing. Measure in training mode, or load trained weights."
)
_CURES = {
    "falls": "Use ReLU or GELU with Kaiming initialisation, normalisation or skip connections.",
    "grows": "Use smaller initial weights, normalisation or a lower learning rate, and clip with "
    "clip_grad_norm_.",
}


def vanishing(checked: CheckedGraph) -> Iterator[Finding]:
    drift = _DriftFinder(checked, checked.vanishing)
    yield from [*_flushed(checked)] or [*drift.findings()] or drift.fading_steps()


def exploding(checked: CheckedGraph) -> Iterator[Finding]:
    return _DriftFinder(checked, checked.exploding).findings()


class _DriftFinder:
    """Gradients that fall below a threshold of less than 1, or grow above one of more than 1."""

    def __init__(self, checked: CheckedGraph, threshold: float) -> None:
        self._checked, self._threshold, self._sizes = checked, threshold, checked.sizes
        self._sign, self._verb = (1, "grows") if threshold > 1 else (-1, "falls")
        self._references, self._users = checked.references, checked.users()
        # For each node, the first on its path where one op changed the size by √threshold or more.
        self._jumps: dict[int | None, int] = {}
        for node, (_, previous, change) in self._references.items():
            if previous in self._jumps or self._sign * change > self._sign * threshold**0.5:
                self._jumps[node] = self._jumps.get(previous, node)

    def findings(self) -> Iterator[Finding]:
        checked = self._checked
        for cause, group in self._by_cause().items():
            users = [*group.values()]
            ends = [user for user in users if cause or user not in self._jumps] or users
            path = [max(ends, key=lambda node: self._sign * self._sizes[node])]
            while (previous := self._references[path[-1]].previous) is not None:
                path.append(previous)
            explain = self._sudden if self._has_one_cause(path[0]) else self._gradual
            start, text, cure = explain(path[::-1])
            severity: Severity = "warning"
            if cause is None and checked.facts.untrained_batch_norm:
                severity, cure = "info", _UNTRAINED_NORMS
            if checked.is_log:
                users = [layer for user in users for layer in _weighted_layers(checked, user)]
            else:
                text += f" This affects {checked.amount(group)}."
            yield checked.finding([start, *users], f"{text} {cure}", severity)

    def _is_past(self, size: float, node: int) -> bool:
        return self._sign * size > self._sign * self._references[node].size * self._threshold

    def _affected(self) -> Iterator[tuple[int, int]]:
        """Each parameter that is past the threshold, with the op that has its largest gradient."""
        nodes, sizes = self._checked.nodes, self._sizes
        named = {nodes[one].name: sizes[one] for one in self._users if one in sizes}
        for parameter, users in self._users.items():
            user = max(users, key=sizes.__getitem__)
            own = sizes.get(parameter, sizes[user])
            # A bias may have no gradient by design, so that of its layer's weight counts for it.
            if parameter in sizes and (name := nodes[parameter].name):
                own = max(own, named.get(name.removesuffix("bias") + "weight", own))
            last = self._checked.zero_sources.get(user, user)  # It may have underflowed to zero.
            measured = sizes[user], own, sizes.get(last, 0)
            if last in self._references and all(self._is_past(size, last) for size in measured):
                yield parameter, last

    def _by_cause(self) -> dict[object, dict[int, int]]:
        """The affected parameters and ops, by the place of a jump; None for a gradual drift."""
        checked, affected = self._checked, dict(self._affected())
        # Activations drift along with gradients, and then a product with one looks like a jump.
        drifts = checked.facts.untrained_batch_norm or {*affected.values()} - self._jumps.keys()
        groups: dict[object, dict[int, int]] = defaultdict(dict)
        for parameter, user in affected.items():
            jump = self._jumps.get(user, user)
            op = checked.main_consumer.get(jump, jump)
            is_cause = user in self._jumps and (not drifts or checked.labels[op] in _SATURATING)
            groups[checked.kind_of_place(op) if is_cause else None][parameter] = user
        return groups

    def _has_one_cause(self, end: int) -> bool:
        """Whether one op is saturated, or causes half of the change to `end` on a log scale."""
        if (jump := self._jumps.get(end)) is None:
            return False
        op = self._checked.main_consumer.get(jump, jump)
        total = ratio(self._sizes[end], self._references[end].size)
        is_most = self._sign * self._references[jump].change >= self._sign * total**0.5
        return is_most or self._checked.labels[op] in _SATURATING

    def _sudden(self, path: list[int]) -> tuple[int, str, str]:
        """The op to blame, the evidence and the cure."""
        checked, verb, end, jump = self._checked, self._verb, path[-1], self._jumps[path[-1]]
        op = checked.main_consumer.get(jump, jump)
        final = all(checked.nodes[each].kind == "output" for each in checked.consumers[op])
        place = "at " if op == jump else "after it passes back through " + "the final " * final
        change = "is already"
        if jump != path[0]:
            change = f"{verb} from {self._norm_text(path[path.index(jump) - 1])} to"
        text = (
            f"The gradient's norm {change} {self._norm_text(jump)} {place}{checked.described(op)}."
        )
        if (further := ratio(self._norm(end), self._norm(jump)) ** self._sign) >= 2:
            text += f" It {verb} a further {_factor(further)} to {_end_name(checked, end)}, "
            text += f"where it is {self._norm_text(end)}."
        label = checked.labels[op]
        if self._sign < 0 and label in _SATURATING:
            return op, text, _SATURATED.format(label) + _AFTER_SOFTMAX * (label == "Softmax")
        return op, text, "Check the scale of that op's inputs and weights."

    def _gradual(self, path: list[int]) -> tuple[int, str, str]:
        """The first node that is past the threshold, the evidence and the cure."""
        checked, sizes, top, end = self._checked, self._sizes, path[0], path[-1]
        start = next(node for node in path if self._is_past(sizes[node], node))
        gradient = checked.nodes[end].grad
        measure = "norm" if gradient and gradient.rms is None and gradient.shape is None else "RMS"
        text = (
            f"The gradient's {measure} {self._verb} from {sizes[top]:.1e} at "
            f"{in_text(checked.where(top))} to {sizes[end]:.1e} at {in_text(checked.where(end))}. "
            f"That is {_factor(ratio(sizes[end], sizes[top]) ** self._sign)} in "
            f"{counted(len(path) - 1, 'record' if checked.is_log else 'op')}. "
            f"It passes the threshold at {checked.described(start)}."
        )
        decades = defaultdict(list)
        for op, node in () if checked.is_log else pairwise(path):
            change = change_between(checked, op, node)
            decades[checked.layers.label(op)].append(self._sign * math.log10(change))
        if decades:
            label, steps = max(decades.items(), key=lambda item: sum(item[1]))
            each = _factor(10 ** (sum(steps) / len(steps)))
            text += (
                f" The largest part comes from {counted(len(steps), f'{label} op')}, {each} each."
            )
        return start, text, _CURES[self._verb]

    def fading_steps(self) -> Iterator[Finding]:
        """Shared weights that learn from their last uses only, as those of an unrolled RNN do."""
        checked, fading = self._checked, {}
        for parameter, users in self._users.items():
            faded = [user for user in users if checked.has_vanished(user)]
            if 1 < len(faded) < len(users):
                faded += [user for user in users if self._sizes[user] == 0]
                fading[parameter] = len(faded), len(users), max(faded)
        if fading:
            count, total, last = max(fading.values())
            text = (
                f"The gradient has vanished in {count:,} of the {total:,} steps that use these "
                "weights. The weights still learn from the recent steps, but not from the early "
                "ones. That is usual in an untrained RNN, and matters only if the task needs a "
                "long memory."
            )
            yield checked.finding([last], text, "info", checked.outermost_modules(fading))

    def _norm(self, node: int) -> float:
        gradient = self._checked.nodes[node].grad
        return (gradient and gradient.norm) or self._sizes[node]

    def _norm_text(self, node: int) -> str:
        norm, rms = self._norm(node), self._sizes[node]
        return f"{norm:.1e}" if norm == rms else f"{norm:.1e} (RMS {rms:.1e})"


def _weighted_layers(checked: CheckedGraph, node: int) -> list[int]:
    """Return the layers that learn from one gradient of a log, which names no parameters."""
    chain = [node]
    while (inputs := checked.inputs[node]) and inputs[0] < node and inputs[0] not in checked.sizes:
        chain.append(node := inputs[0])
    return [each for each in chain if checked.category(each) == "linear"] or chain[:1]


def _end_name(checked: CheckedGraph, node: int) -> str:
    if node != min(checked.sizes):
        return in_text(checked.where(node))
    if checked.is_log and checked.inputs[node]:  # It measures nothing of the first layers.
        return f"the {checked.described(node)}"
    return f"the first layer, {checked.where(node)}"


def _flushed(checked: CheckedGraph) -> Iterator[Finding]:
    """The first gradient that is so small that float16 has turned much of it into zeros."""
    nodes, scale = checked.nodes, checked.facts.loss_scale or 1
    for index in (one for one in checked.backward_order if nodes[one].dtype == "float16"):
        op = checked.main_consumer.get(index, index)
        after, before = nodes[index].grad, nodes[op].grad
        is_dense = checked.labels[op] in _DENSE or checked.category(op) in ("loss", "linear")
        if is_dense and after and before and before.rms:
            lost = (after.zero_share or 0) - (before.zero_share or 0)
            if lost >= 0.25 and (after.rms or before.rms) * scale < _FLUSHED:
                text = (
                    f"float16 flushes {lost:.0%} of the gradient to zero at "
                    f"{checked.described(op)}, since its smallest number is 6e-08. Scale the loss "
                    "with an enabled torch.amp.GradScaler, or compute in bfloat16."
                )
                yield checked.finding([index], text)
                return


def _factor(factor: float) -> str:
    """
    >>> _factor(4.26), _factor(42.98), _factor(3.1e7)
    ('4.3×', '43×', '3e+07×')
    """
    return format(factor, ".1f" if factor < 10 else ",.0f" if factor < 1e4 else ".0e") + "×"
