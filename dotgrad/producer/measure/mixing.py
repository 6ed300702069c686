"""Finds the op that makes one sample's output depend on other samples.

A gradient is sent back from the output of one sample. At the first layers it must still be zero for
all the others.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import torch

from dotgrad.model.node import Shape
from dotgrad.producer.capture import nodes
from dotgrad.producer.internals import saved_value, sequence_number
from dotgrad.producer.measure.probe import Probe
from dotgrad.producer.tensors import has_parameters, seeded_noise

# If their results all keep the batch as their first axis, these treat each sample by itself.
_PER_SAMPLE = ("Conv", "Linear", "BatchNorm", "GroupNorm", "View", "Reshape", "Mean", "Add", "Mul")
_WIDEN = ("Expand", "Unsqueeze")


def note_mixing(probe: Probe) -> None:
    """Set the fact `mixes_samples`, if the graph can be probed."""
    with suppress(RuntimeError, TypeError):  # A backward function may refuse to be called.
        if (output := _model_output(probe)) is not None:
            probe.graph.facts.mixes_samples = _Samples(probe, output).mixing_ops()


def _model_output(probe: Probe) -> int | None:
    """The last op, inside a model with parameters, whose result is more than one number."""
    draft = probe.draft
    sites = dict(zip(draft.ops, draft.sites, strict=True))
    for live in sorted(draft.ops, key=sequence_number, reverse=True):
        op, call = draft.ops[live], sites[live].call
        # DDP and FSDP end in custom Functions.
        is_result = probe.graph.nodes[op].elements > 1 and not nodes.function_class(live)
        if call and is_result and has_parameters(call.outermost().module):
            return _before_flattening(probe, op)
    return None


def _before_flattening(probe: Probe, output: int) -> int:
    """Return the scores before a language model flattens samples and positions for its loss."""
    view = probe.inputs[output][0] if probe.labels[output] == "LogSoftmax" else None
    if view is not None and probe.labels[view] == "View":
        scores = probe.inputs[view][0]
        if scores in probe.live and (len(probe.shape(scores)), len(probe.shape(view))) == (3, 2):
            return scores
    return output


class _Samples:
    def __init__(self, probe: Probe, output: int) -> None:
        self._probe, self._output, self._shape = probe, output, probe.shape(output)
        self._nodes, self._links = probe.graph.nodes, probe.graph.links
        self._entries = self._first_layers()
        self._mixing_within: set[int] = set()

    def mixing_ops(self) -> tuple[int, ...]:
        for link in self._links:
            if self._swaps_by_view(link.source, link.target):
                return (link.target,)
        path = self._probe.path(self._output, self._entries)
        if all(self._keeps_samples_apart(node) for node in path if node in self._probe.live):
            return ()
        if not (spread := self._spread(path, 0, self._entries)):
            return ()
        # Sequences may have the batch as their second axis.
        is_sequence = any(given[:2] == self._shape[:2] for given in self._entries.values())
        if is_sequence and self._shape[1:] != (1,) and not self._spread(path, 1, self._entries):
            return ()
        return (self._blamed(path, min(spread), self._spread(path, 0, set(path))),)

    def _swaps_by_view(self, source: int, op: int) -> bool:
        """Whether the op is as in `x.view(T, B, -1)` on an input, which no gradient reaches."""
        if self._nodes[source].role != "input" or self._probe.labels[op] != "View":
            return False
        before, after = self._probe.shape(source), self._probe.shape(op)
        is_batch = len({*before[:2], 1}) == 3 and before[0] == self._shape[0]
        return is_batch and after == (before[1], before[0], *before[2:])

    def _first_layers(self) -> dict[int, Shape]:
        """Where inputs with as many samples as the output join the graph, with their shapes."""
        probe, known = self._probe, self._nodes
        inputs = {at: probe.shape(at) for at, node in enumerate(known) if node.role == "input"}
        given = {at: shape for at, shape in inputs.items() if _is_batch(shape, self._shape[0])}
        entries = {at: shape for at, shape in given.items() if known[at].kind == "leaf"}
        # Nodes that need no gradient are numbered in forward order.
        for link in sorted(self._links, key=lambda x: (known[x.target].kind == "op", x.target)):
            if link.source in given and known[link.target].kind == "forward":
                given.setdefault(link.target, given[link.source])
            elif link.source in given and self._is_first_layer(link.target, link.source):
                entries[link.target] = given[link.source]
        # A Linear merges the leading axes, and the view after it splits them again.
        for op, sources in probe.inputs.items():
            if probe.labels[op] == "View" and sources[0] in entries:
                before, after = probe.shape(sources[0]), probe.shape(op)
                if len(before) == 2 < len(after) and before[-1] == after[-1]:
                    entries[op] = entries.pop(sources[0])
        return entries

    def _is_first_layer(self, op: int, source: int) -> bool:
        """Whether the op is a first layer. Adding an embedding to the input counts as one."""
        category, before, after = self._probe.category(op), *map(self._probe.shape, (source, op))
        adds = category == "arithmetic" and before == after and self._nodes[source].role == "input"
        joins = self._probe.labels[op] == "Cat" and before[:1] == after[:1]
        return category in ("linear", "norm") or adds or joins

    def _keeps_samples_apart(self, op: int) -> bool:
        label = self._probe.labels[op]
        is_activation = self._probe.category(op) == "activation" and "Softmax" not in label
        is_per_sample = is_activation or label.endswith("Pool") or label in _PER_SAMPLE
        return is_per_sample and self._probe.shape(op)[:1] == self._shape[:1]

    def _spread(self, path: list[int], axis: int, among: Collection[int]) -> set[int]:
        """Return the nodes at which one sample's gradient has reached other samples on `axis`."""
        size, spread = self._shape[axis] or 1, set()

        def fill(seed: torch.Tensor) -> None:
            sample = seed.select(axis, min(1, size - 1))
            sample.copy_(seeded_noise([sample])[0])

        for node, gradient in self._probe.gradients(path, fill):
            is_entry = node in self._entries
            if node not in among or (is_entry and all(length % size for length in gradient.shape)):
                continue
            if not _is_confined(gradient, size):
                spread.add(node)
            elif is_entry and self._probe.labels[node] == "RNN":
                # A fused recurrent op spreads the gradient along its time axis, within itself.
                live = self._probe.live[node]
                is_second = "Cudnn" in type(live).__name__ and saved_value(live, "batch_first")
                if not _is_confined(gradient, size, time_axis=int(is_second)):
                    spread.add(node)
                    self._mixing_within.add(node)
        return spread

    def _blamed(self, path: list[int], entry: int, spread: set[int]) -> int:
        """Return the op on the path from `entry` that mixes samples, or the reduction before it."""
        probe, causes, blamed = self._probe, {entry: entry}, entry
        for op in () if entry in self._mixing_within else reversed(path):
            if sources := [source for source in probe.inputs[op] if source in causes]:
                cause = causes[max(sources)]
                is_local = probe.category(op) == "arithmetic" or probe.labels[op] in _WIDEN
                if not (is_local and probe.category(cause) == "pool"):
                    cause = op
                if op in spread:
                    causes[op] = cause
                else:
                    blamed = cause
        return blamed


def _is_batch(shape: Shape, size: int | None) -> bool:
    """Whether the shape is a batch of `size` samples. T×1×F is a single sequence instead."""
    is_sequence = len(shape) == 3 and shape[1] == 1
    return len(shape) > 1 and shape[0] == size != 1 and not is_sequence


def _is_confined(gradient: torch.Tensor, size: int, time_axis: int | None = None) -> bool:
    """Whether all nonzeros lie in one of `size` samples, along an axis that may be merged."""
    for axis, length in enumerate(gradient.shape):
        if axis != time_axis and length and length % size == 0:
            others = [each for each in range(gradient.dim() + 1) if each != axis]
            hits = torch.linalg.vector_norm(gradient[..., None], torch.inf, others).cpu() > 0
            if min(hits.view(size, -1).any(1).sum(), hits.view(-1, size).any(0).sum()) <= 1:
                return True
    return not gradient.numel() or not torch.linalg.vector_norm(gradient, torch.inf) > 0
