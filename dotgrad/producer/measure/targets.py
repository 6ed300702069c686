"""Checks the targets of a loss: their range, and in a language model their place in its input.

    ids        7  3  9  4  0  0
    targets    3  9  4  0  0  0       equal to the ids at an offset of 1, and half of them padding

The prediction of the 9 may depend on the 7 and the 3. If it has a gradient by the embedding of the
9 itself, the target leaks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from dotgrad.model import ops
from dotgrad.model.paths import reached
from dotgrad.producer.capture import nodes
from dotgrad.producer.internals import saved_value
from dotgrad.producer.measure.probe import CannotProbe, Probe

_OFFSETS = (1, 2, 3, 0)  # Where several fit, the first is taken.
_LEAST_MATCHES = 8
_NOISE = 1e-5  # Of the largest gradient. A causal convolution by FFT leaves less on later tokens.
_MOST_SAMPLES = 16
_LEAST_PADDING = 0.1
_MIX_POSITIONS = ("Attention", "Conv", "RNN", "GroupNorm", "Mean", "Flip")


class _Match(NamedTuple):
    """A loss and the ids of an embedding. Each tensor is on the CPU, as samples by positions.

    Attributes:
        counted: The targets that the loss does not ignore.
        entry: The embedding's node; None if it is frozen.
        is_time_major: In the model, positions come before samples.
    """

    loss: int
    offset: int
    ids: torch.Tensor
    targets: torch.Tensor
    counted: torch.Tensor
    entry: int | None
    is_time_major: bool


def note_targets(probe: Probe) -> None:
    """Set the facts about targets, as far as the graph shows them."""
    facts, embedded, matches = probe.graph.facts, [*_embedded_ids(probe)], []
    # Compiled code or a fused kernel may hold the embedding or the loss.
    may_be_hidden = any(map(nodes.function_class, probe.live.values()))
    is_seen = bool(embedded and "NLLLoss" in probe.labels) or not may_be_hidden
    for op in probe.live:
        try:
            if probe.labels[op] == "BinaryCrossEntropyWithLogits":
                least, most = map(float, torch.mul(*_targets(probe, op)).aminmax())
                if least < -0.01 or most > 1.01:
                    facts.odd_target_at = op
                    facts.odd_target = f"{most if most > 1.01 else least:.3g}"
            elif probe.labels[op] == "NLLLoss" and embedded:
                # Another call of the model may have embedded the same ids for another loss.
                before = {None, *reached([op], probe.inputs.__getitem__)}
                own = [(ids, entry) for ids, entry in embedded if entry in before]
                matches += [*_matches(op, *_targets(probe, op), own)]
        except (RuntimeError, KeyError):  # A checkpoint hides what its ops have saved.
            is_seen = False
    facts.leaks_target = () if is_seen else None
    if matches:
        _note_tokens(probe, matches)


def _note_tokens(probe: Probe, matches: list[_Match]) -> None:
    facts, offset = probe.graph.facts, min((one.offset for one in matches), key=_OFFSETS.index)
    best = [match for match in matches if match.offset == offset]
    if offset != 1 and len(best) < len(matches):
        return  # Heads for several tokens ahead.
    facts.token_loss, facts.leaks_target = best[0].loss, None
    if offset == 1:
        facts.padding_share = _padding_share(best[0])
    elif offset > 1 and best[0].targets.shape[1] >= best[0].ids.shape[1] - 1:
        facts.target_offset = offset
    with suppress(RuntimeError, TypeError):  # A backward function may refuse to be called.
        # An encoder may rightly read the same text as a decoder does. In a bigram model, no other
        # token matters, and there is no answer.
        answers = {_sees_ahead(probe, match) for match in best[:4]} - {None}
        leaks = offset == 1 and answers == {True}
        facts.leaks_target = (_leaking_op(probe, best[0]),) if leaks else ()
        facts.target_offset = offset if offset != 1 and False in answers else None
    if offset != 1 and facts.leaks_target is None and facts.target_offset is None:
        facts.token_loss = None  # Only the probe could judge this offset, so it counts as not seen.


def _embedded_ids(probe: Probe) -> Iterator[tuple[torch.Tensor, int | None]]:
    for op, live in probe.live.items():
        if probe.labels[op] == "Embedding":
            yield from ((ids.cpu(), op) for ids in nodes.saved_tensors(live))
    for ids in probe.draft.trace.frozen_ids if probe.draft.trace else ():
        yield ids.cpu(), None


def _targets(probe: Probe, loss: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A loss's targets, and which of them count. A script may weigh them after the loss too."""
    live = probe.live[loss]
    saved = dict(nodes.named_saved_tensors(live))
    targets, weight = saved["target"].detach().cpu(), saved.get("weight")
    counted = torch.ones_like(targets, dtype=torch.bool)
    if not targets.is_floating_point():
        ignored = saved_value(live, "ignore_index")  # Torch gives it as unsigned.
        counted = targets != (ignored - 2**64 if ignored >= 2**63 else ignored)
        weight = None if weight is None else weight.cpu()[targets * counted]
    if weight is not None:
        counted = counted & (weight.cpu() != 0)
    if saved_value(live, "reduction") == 0:
        path = probe.path(probe.draft.ops[probe.draft.walk.outputs[0].grad_fn], [loss])
        gradients = dict(probe.gradients(path, lambda seed: seed.fill_(1)))
        counted = counted & (gradients[loss].cpu() != 0)
    return targets, counted


def _matches(
    loss: int,
    targets: torch.Tensor,
    counted: torch.Tensor,
    embedded: list[tuple[torch.Tensor, int | None]],
) -> Iterator[_Match]:
    for given, entry in embedded:
        if given.dim() > 2 or given.numel() < _LEAST_MATCHES:
            continue
        for is_time_major in (False, True)[: given.dim()]:
            ids = given.T if is_time_major else given.reshape(-1, given.shape[-1])
            if targets.numel() % len(ids):
                continue
            rows, is_counted = (_by_sample(x, len(ids), is_time_major) for x in (targets, counted))
            if not 0 <= ids.shape[1] - rows.shape[1] <= max(_OFFSETS):
                continue
            is_new = ids != ids.roll(1, 1)  # A run of one id, such as padding, fits any offset.
            for offset in _OFFSETS:
                length = max(min(rows.shape[1], ids.shape[1] - offset), 0)
                shifted = slice(offset, offset + length)
                telling = is_counted[:, :length] & is_new[:, shifted]
                is_equal = (rows[:, :length] == ids[:, shifted])[telling]
                if len(is_equal) >= _LEAST_MATCHES and is_equal.all():
                    yield _Match(loss, offset, ids, rows, is_counted, entry, is_time_major)
                    break


def _by_sample(values: torch.Tensor, samples: int, is_time_major: bool) -> torch.Tensor:
    return values.reshape(-1, samples).T if is_time_major else values.reshape(samples, -1)


def _padding_share(match: _Match) -> float | None:
    """The share of padding: one id that fills an end of the samples to varying lengths."""
    used = match.counted.any(0)  # transformers fills up the shifted labels with an ignored one.
    for flips in ((1,), ()):
        targets, counted = match.targets[:, used].flip(flips), match.counted[:, used].flip(flips)
        is_pad = (targets == targets[:, 0].mode().values) & counted
        lengths = is_pad.cumprod(1).sum(1)
        share = float((lengths - 1).clamp(min=0).sum() / counted.sum())  # One may end the text.
        is_apart = is_pad.sum() - lengths.sum() <= len(targets)
        if share >= _LEAST_PADDING and is_apart and lengths.min() < lengths.max():
            return round(share, 2)
    return None


def _positions(match: _Match) -> dict[int, int]:
    """Choose a position in some samples: the last counted one before two more real tokens."""
    ids, length = match.ids, match.ids.shape[1] - 2
    is_text = (ids[:, 1:-1] != ids[:, 2:]) & (ids[:, :-2] != ids[:, 1:-1])
    eligible = (is_text[:, : match.counted.shape[1]] & match.counted[:, :length]).nonzero()
    # If the two axes are equally long, a second sample could be mistaken for a later position.
    most = 1 if match.entry is None and len(ids) == ids.shape[1] else _MOST_SAMPLES
    return {sample: at for sample, at in eligible.tolist() if at and sample < most}


def _sent_back(
    probe: Probe, match: _Match, positions: dict[int, int]
) -> Iterator[tuple[int, bool, torch.Tensor | None]]:
    """Yield each node, whether it is a first layer, and its gradient's size at each token."""
    samples, length = match.ids.shape
    axes = (length, samples) if match.is_time_major else (samples, length)
    entries = {match.entry} if match.entry is not None else _first_layers(probe, axes)
    scores = probe.inputs[match.loss][0]
    if probe.labels[scores] == "LogSoftmax":  # Its backward would take the memory of the scores.
        scores = probe.inputs[scores][0]
    rows = _by_sample(torch.arange(match.targets.numel()), samples, match.is_time_major)

    def fill(seed: torch.Tensor) -> None:
        classes_last = seed.movedim(1, -1)
        for sample, position in positions.items():
            row = torch.unravel_index(rows[sample, position], classes_last.shape[:-1])
            classes_last[(*map(int, row), int(match.targets[sample, position]))] = 1

    for node, gradient in probe.gradients(probe.path(scores, entries), fill):
        sizes = None
        if node == match.entry or gradient.shape[:-1] in (axes, axes[::-1]):
            sizes = torch.linalg.vector_norm(gradient, torch.inf, -1)
            is_turned = gradient.dim() == 3 and sizes.shape != axes
            sizes = _by_sample(sizes, samples, match.is_time_major != is_turned)
        yield node, node in entries, sizes


def _first_layers(probe: Probe, axes: tuple[int, int]) -> set[int]:
    """After a frozen embedding, the first nodes that need a gradient and have a row per token."""
    found: set[int] = set()
    later: set[int] = set()
    for node, sources in probe.inputs.items():
        has_rows = probe.shape(node)[:-1] in (axes, axes[::-1])
        if not later.isdisjoint(sources):
            later.add(node)
        elif has_rows and not probe.graph.nodes[node].is_parameter:
            found.add(node)
            later.add(node)
    return found


def _sees_ahead(probe: Probe, match: _Match) -> bool | None:
    """Whether predictions depend on the next token. None if they depend on no other token."""
    if not (positions := _positions(match)):
        raise CannotProbe
    found = _sent_back(probe, match, positions)
    parts = [sizes.cpu().float() for _, is_entry, sizes in found if is_entry and sizes is not None]
    answers = set()
    for sample, position in positions.items() if parts else ():
        sizes = torch.stack([part[sample] for part in parts]).sum(0)
        seen = sizes > _NOISE * sizes.max()
        if seen[:position].any() or seen[position + 1]:
            answers.add(bool(seen[position + 1]))
    # In doubt, the answer is the one that makes no finding.
    return (all if match.offset == 1 else any)(answers) if answers else None


def _leaking_op(probe: Probe, match: _Match) -> int:
    """The last op to mix positions before the gradient first reaches the target's position."""
    (sample, position), *_ = _positions(match).items()
    blamed = None
    for node, _, sizes in _sent_back(probe, match, {sample: position}):
        if sizes is not None and sizes[sample, position + 1] > _NOISE * sizes.max():
            return node if blamed is None else blamed
        op = probe.graph.nodes[node].op or ""
        if probe.labels[node] in _MIX_POSITIONS or ops.stem(op) == "Bmm":
            blamed = node
    return match.loss
