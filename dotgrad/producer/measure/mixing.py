"""Whether one sample's output depends on other samples.

A gradient is sent back from the output of one sample. At the first layers it must still be zero for
all the others.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import torch

from dotgrad.model import ops
from dotgrad.model.node import Node, Shape
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.internals import result_layouts, saved_value, sequence_number
from dotgrad.producer.measure.probe import Probe
from dotgrad.producer.tensors import seeded_noise

# If their results all keep the batch as their first axis, these treat each sample by itself.
_PER_SAMPLE = ("Conv", "Linear", "BatchNorm", "GroupNorm", "View", "Reshape", "Mean", "Add", "Mul")


def note_mixing(draft: GraphDraft, *, is_own_pass: bool) -> None:
    """Set the fact `mixes_samples`, if the graph can be probed."""
    with suppress(RuntimeError, TypeError):  # A backward function may refuse to be called.
        if (output := _model_output(draft)) in draft.ops:
            draft.builder.graph.facts.mixes_samples = _Samples(draft, output).mixers(is_own_pass)


def _model_output(draft: GraphDraft) -> LiveNode | None:
    """The last op, inside a model with parameters, whose result is more than one number."""
    if draft.trace is None:
        return None
    for live in sorted(draft.ops, key=sequence_number, reverse=True):
        origin = draft.trace.origins.get(sequence_number(live))
        call = origin and origin.call
        while call and call.parent:
            call = call.parent
        is_own = nodes.function_class(live) is None  # DDP and FSDP end in Functions of theirs.
        is_result = is_own and draft.builder.graph.nodes[draft.ops[live]].elements > 1
        if call and is_result and any(True for _ in call.module.parameters()):
            return _before_flattening(live)
    return None


def _before_flattening(output: LiveNode) -> LiveNode:
    """A language model merges samples and positions for its loss, so look just before that."""
    if ops.label(type(output).__name__) == "LogSoftmax":
        view = output.next_functions[0][0]
        if ops.label(type(view).__name__) == "View" and len(result_layouts(view)[0].shape) == 2:
            scores = view.next_functions[0][0]
            return scores if len(result_layouts(scores)[0].shape) == 3 else output
    return output


class _Samples:
    def __init__(self, draft: GraphDraft, output: LiveNode) -> None:
        self._draft, self._output = draft, output
        self._nodes = draft.builder.graph.nodes
        self._shape = self._nodes[draft.ops[output]].shape or (0,)
        self._entries = self._first_layers()
        self._mixing_within: set[int] = set()

    def mixers(self, is_own_pass: bool) -> tuple[int, ...]:
        if swapped := self._views_for_transposes():
            return swapped[:1]
        self._probe = Probe(self._draft, self._output, self._entries, is_own_pass=is_own_pass)
        if all(map(self._keeps_samples_apart, self._probe.path)):
            return ()
        if not (spread := self._spread(0, self._entries)):
            return ()
        # Sequences may have the batch as their second axis.
        is_sequence = any(given[:2] == self._shape[:2] for given in self._entries.values())
        if is_sequence and self._shape[1:] != (1,) and not self._spread(1, self._entries):
            return ()
        return (self._blamed(min(spread), self._spread(0, self._probe.nodes)),)

    def _views_for_transposes(self) -> tuple[int, ...]:
        """As in `x.view(T, B, -1)` on an input, which no gradient reaches."""
        found = []
        for link in self._draft.builder.graph.links:
            given, view = self._nodes[link.source], self._nodes[link.target]
            if given.role == "input" and ops.label(view.op or "") == "View":
                batch, other, *rest = (
                    given.shape if len(given.shape or ()) > 1 and given.shape else (1, 1)
                )
                is_batch = batch == self._shape[0] and len({batch, other, 1}) == 3
                found += [link.target] * (is_batch and view.shape == (other, batch, *rest))
        return tuple(found)

    def _first_layers(self) -> dict[int, Shape]:
        """Where inputs with as many samples as the output join the graph, with their shapes."""
        given = {
            index: node.shape
            for index, node in enumerate(self._nodes)
            if node.role == "input" and node.shape and _is_batch(node.shape, self._shape[0])
        }
        entries = {
            index: shape for index, shape in given.items() if self._nodes[index].kind == "leaf"
        }
        links = self._draft.builder.graph.links
        # Nodes that need no gradient are numbered in forward order.
        for link in sorted(
            links, key=lambda link: (self._nodes[link.target].kind == "op", link.target)
        ):
            target = self._nodes[link.target]
            if link.source in given and target.kind == "forward":
                given.setdefault(link.target, given[link.source])
            elif link.source in given and _is_first_layer(target, self._nodes[link.source]):
                entries[link.target] = given[link.source]
        # A Linear merges the leading axes, and the view after it parts them again.
        for live, index in self._draft.ops.items():
            source = next((source for _, source in self._draft.sources(live)), None)
            if source in entries and ops.label(type(live).__name__) == "View":
                before, after = self._nodes[source].shape or (), self._nodes[index].shape or ()
                if len(before) == 2 < len(after) and before[-1] == after[-1]:
                    entries[index] = entries.pop(source)
        return entries

    def _keeps_samples_apart(self, live: LiveNode) -> bool:
        node = self._nodes[self._draft.ops[live]]
        label, category = ops.label(node.op or ""), ops.category(node.op or "")
        is_local = label.endswith("Pool") or (category == "activation" and "Softmax" not in label)
        return (is_local or label in _PER_SAMPLE) and (node.shape or ())[:1] == self._shape[:1]

    def _spread(self, axis: int, among: Collection[int]) -> set[int]:
        """Those nodes at which the gradient of one sample, along `axis`, has reached others."""
        size, spread = self._shape[axis] or 1, set()
        time_axes = {self._draft.ops[live]: _time_axis(live) for live in self._probe.path}
        for index, gradient in self._probe.gradients(self._seed(axis, min(1, size - 1))):
            is_entry = index in self._entries
            if index not in among or (is_entry and all(length % size for length in gradient.shape)):
                continue
            if not _is_confined(gradient, size):
                spread.add(index)
            elif is_entry and not _is_confined(gradient, size, time_axes.get(index)):
                spread.add(index)
                self._mixing_within.add(index)
        return spread

    def _seed(self, axis: int, sample: int) -> torch.Tensor:
        seed = self._probe.zeros()
        seed.select(axis, sample).copy_(seeded_noise([seed.select(axis, sample)])[0])
        return seed

    def _blamed(self, entry: int, spread: set[int]) -> int:
        """The last op that takes spread values from `entry`, or the reduction that feeds it."""
        if entry in self._mixing_within:
            return entry
        chain, blamed = {entry: entry}, entry
        for live in reversed(self._probe.path):
            index, op = self._draft.ops[live], type(live).__name__
            sources = [source for _, source in self._draft.sources(live) if source in chain]
            if sources:
                cause = chain[max(sources)]
                follows = ops.category(op) == "arithmetic" or ops.label(op) in (
                    "Expand",
                    "Unsqueeze",
                )
                if not (follows and ops.category(self._nodes[cause].op or "") == "pool"):
                    cause = index
                if index in spread:
                    chain[index] = cause
                else:
                    blamed = cause
        return blamed


def _is_first_layer(op: Node, taken: Node) -> bool:
    """An op that adds positions or a label's embedding to the input is one too."""
    category = ops.category(op.op or "")
    is_shift = category == "arithmetic" and op.shape == taken.shape and taken.role == "input"
    is_joined = ops.label(op.op or "") == "Cat" and (op.shape or ())[:1] == (taken.shape or ())[:1]
    return category in ("linear", "norm") or is_shift or is_joined


def _is_batch(shape: Shape, size: int | None) -> bool:
    """A shape such as T×1×F is one sequence."""
    is_sequence = len(shape) == 3 and shape[1] == 1
    return shape[0] == size != 1 and len(shape) > 1 and not is_sequence


def _time_axis(live: LiveNode) -> int | None:
    """A fused recurrent op spreads a gradient along this axis, within itself."""
    if ops.label(type(live).__name__) != "RNN":
        return None
    return int(type(live).__name__.startswith("Cudnn") and saved_value(live, "batch_first"))


def _is_confined(gradient: torch.Tensor, size: int, time_axis: int | None = None) -> bool:
    """Whether all nonzeros lie in one of `size` samples, along an axis that may be merged."""
    for axis, length in enumerate(gradient.shape):
        if axis != time_axis and length and length % size == 0:
            others = [each for each in range(gradient.dim() + 1) if each != axis]
            hits = torch.linalg.vector_norm(gradient[..., None], torch.inf, others).cpu() > 0
            if min(hits.view(size, -1).any(1).sum(), hits.view(-1, size).any(0).sum()) <= 1:
                return True
    return not gradient.numel() or not torch.linalg.vector_norm(gradient, torch.inf) > 0
