"""What the targets of a loss tell: their range, and for a language model their place in its input.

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
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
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

    loss: LiveNode
    offset: int
    ids: torch.Tensor
    targets: torch.Tensor
    counted: torch.Tensor
    entry: int | None
    is_time_major: bool


def note_targets(draft: GraphDraft, *, is_own_pass: bool) -> None:
    facts, embedded = draft.builder.graph.facts, [*_embedded_ids(draft)]
    matches: list[_Match] = []
    labels = {live: ops.label(type(live).__name__) for live in draft.ops}
    # Compiled code or a fused kernel may hold the embedding or the loss.
    may_be_hidden = any(map(nodes.function_class, labels))
    is_seen = bool(embedded and "NLLLoss" in labels.values()) or not may_be_hidden
    for live, label in labels.items():
        try:
            if label == "BinaryCrossEntropyWithLogits":
                _note_range(draft, live, *_targets(draft, live, is_own_pass))
            elif label == "NLLLoss" and embedded:
                matches += _matches(live, *_targets(draft, live, is_own_pass), embedded)
        except (RuntimeError, KeyError):  # A checkpoint hides what its ops have saved.
            is_seen = False
    facts.leaks_target = () if is_seen else None
    if matches:
        _note_tokens(draft, matches, is_own_pass)


def _note_range(
    draft: GraphDraft, loss: LiveNode, targets: torch.Tensor, counted: torch.Tensor
) -> None:
    facts = draft.builder.graph.facts
    least, most = map(float, (targets * counted).aminmax())
    if least < -0.01 or most > 1.01:
        facts.odd_target_at = draft.ops[loss]
        facts.odd_target = f"{most if most > 1.01 else least:.3g}"


def _note_tokens(draft: GraphDraft, matches: list[_Match], is_own_pass: bool) -> None:
    facts = draft.builder.graph.facts
    offset = min((match.offset for match in matches), key=_OFFSETS.index)
    if offset != 1 and len({match.offset for match in matches}) > 1:
        return  # Heads for several tokens ahead.
    best = [match for match in matches if match.offset == offset]
    facts.token_loss, facts.leaks_target = draft.ops[best[0].loss], None
    if offset == 1:
        facts.padding_share = _padding_share(best[0])
    elif offset > 1 and best[0].targets.shape[1] >= best[0].ids.shape[1] - 1:
        facts.target_offset = offset
    with suppress(RuntimeError, TypeError):  # A backward function may refuse to be called.
        # An encoder may rightly read the same text as a decoder does.
        answers = {_sees_ahead(draft, match, is_own_pass) for match in best[:4]} - {None}
        if not answers:  # No earlier token matters, as in a bigram model.
            facts.target_offset, facts.leaks_target = None, ()
        elif offset == 1 and all(answers):
            facts.leaks_target = (_leaking_op(draft, best[0], is_own_pass),)
        else:
            facts.leaks_target = ()
            facts.target_offset = None if offset == 1 or all(answers) else offset


def _embedded_ids(draft: GraphDraft) -> Iterator[tuple[torch.Tensor, int | None]]:
    for live, index in draft.ops.items():
        if ops.label(type(live).__name__) == "Embedding":
            yield from ((ids.cpu(), index) for ids in nodes.saved_tensors(live))
    for ids in draft.trace.frozen_ids if draft.trace else ():
        yield ids.cpu(), None


def _targets(
    draft: GraphDraft, loss: LiveNode, is_own_pass: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """A loss's targets, and which of them count. A script may weigh them after the loss too."""
    saved = dict(nodes.named_saved_tensors(loss))
    targets, weight = saved["target"].detach().cpu(), saved.get("weight")
    counted = torch.ones_like(targets, dtype=torch.bool)
    if not targets.is_floating_point():
        ignored = saved_value(loss, "ignore_index")  # Torch gives it as unsigned.
        counted = targets != (ignored - 2**64 if ignored >= 2**63 else ignored)
        weight = None if weight is None else weight.cpu()[targets * counted]
    if weight is not None:
        counted = counted & (weight.cpu() != 0)
    if saved_value(loss, "reduction") == 0:
        index = draft.ops[loss]
        probe = Probe(draft, draft.walk.outputs[0].grad_fn, [index], is_own_pass=is_own_pass)
        counted = counted & (dict(probe.gradients(probe.zeros() + 1))[index].cpu() != 0)
    return targets, counted


def _matches(
    loss: LiveNode,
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
            rows, is_counted = (
                _by_sample(one, len(ids), is_time_major) for one in (targets, counted)
            )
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
    """Padding is one id that fills an end of the samples, each to another length."""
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
    """For some samples, the last counted prediction that two more tokens of text follow."""
    ids, length = match.ids, match.ids.shape[1] - 2
    is_text = (ids[:, 1:-1] != ids[:, 2:]) & (ids[:, :-2] != ids[:, 1:-1])
    eligible = (is_text[:, : match.counted.shape[1]] & match.counted[:, :length]).nonzero()
    # If the two axes are equally long, a second sample could be mistaken for a later position.
    most = 1 if match.entry is None and len(ids) == ids.shape[1] else _MOST_SAMPLES
    return {
        sample: position for sample, position in eligible.tolist() if position and sample < most
    }


def _sent_back(
    draft: GraphDraft, match: _Match, positions: dict[int, int], is_own_pass: bool
) -> Iterator[tuple[int, bool, torch.Tensor | None]]:
    """Each node, whether it is an entry, and if possible its gradient's size at each token."""
    samples, length = match.ids.shape
    axes = (length, samples) if match.is_time_major else (samples, length)
    entries = {match.entry} if match.entry is not None else _first_layers(draft, axes)
    scores = draft.walk.ops[match.loss][0][0]
    if ops.label(type(scores).__name__) == "LogSoftmax":  # That saves a tensor of their size.
        scores = draft.walk.ops[scores][0][0]
    probe = Probe(draft, scores, entries, is_own_pass=is_own_pass)
    seeds = [probe.zeros()]
    rows = _by_sample(torch.arange(match.targets.numel()), samples, match.is_time_major)
    for sample, position in positions.items():
        row = torch.unravel_index(rows[sample, position], seeds[0].movedim(1, -1).shape[:-1])
        seeds[0].movedim(1, -1)[(*map(int, row), int(match.targets[sample, position]))] = 1
    for index, gradient in probe.gradients(seeds.pop()):
        sizes = None
        if index == match.entry or gradient.shape[:-1] in (axes, axes[::-1]):
            sizes = torch.linalg.vector_norm(gradient, torch.inf, -1)
            is_turned = gradient.dim() == 3 and sizes.shape != axes
            sizes = _by_sample(sizes, samples, match.is_time_major != is_turned)
        yield index, index in entries, sizes


def _first_layers(draft: GraphDraft, axes: tuple[int, int]) -> set[int]:
    """Behind a frozen embedding, what first needs a gradient and has a row for each token."""
    graph, found = draft.builder.graph, set()
    later: set[int] = set()
    sources = {index: [at for _, at in draft.sources(live)] for live, index in draft.ops.items()}
    for index in (*draft.leaves.values(), *sources):
        node = graph.nodes[index]
        if not later.isdisjoint(sources.get(index, ())):
            later.add(index)
        elif (node.shape or ())[:-1] in (axes, axes[::-1]) and not node.is_parameter:
            found.add(index)
            later.add(index)
    return found


def _sees_ahead(draft: GraphDraft, match: _Match, is_own_pass: bool) -> bool | None:
    """Whether predictions depend on the next token. None if they depend on no other token."""
    positions = _positions(match)
    if not positions:
        raise CannotProbe
    found = _sent_back(draft, match, positions, is_own_pass)
    parts = [sizes.cpu().float() for _, is_entry, sizes in found if is_entry and sizes is not None]
    answers = set()
    for sample, position in positions.items() if parts else ():
        sizes = torch.stack([part[sample] for part in parts]).sum(0)
        seen = sizes > _NOISE * sizes.max()
        if seen[:position].any() or seen[position + 1]:
            answers.add(bool(seen[position + 1]))
    # In doubt, the answer is the one that makes no finding.
    return (all if match.offset == 1 else any)(answers) if answers else None


def _leaking_op(draft: GraphDraft, match: _Match, is_own_pass: bool) -> int:
    """The last op to mix positions before the gradient is first seen at the target's."""
    (sample, position), *_ = _positions(match).items()
    blamed = None
    for index, _, sizes in _sent_back(draft, match, {sample: position}, is_own_pass):
        if sizes is not None and sizes[sample, position + 1] > _NOISE * sizes.max():
            return index if blamed is None else blamed
        op = draft.builder.graph.nodes[index].op or ""
        if ops.label(op) in _MIX_POSITIONS or ops.stem(op) == "Bmm":
            blamed = index
    return draft.ops[match.loss]
