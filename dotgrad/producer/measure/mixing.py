"""Whether one sample's output depends on other samples.

A gradient is sent back from the output of one sample. At the first layers it must still be zero for
all the others. The nodes are called one by one, without autograd's engine, so no hook runs, nothing
is freed and no `.grad` changes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

import torch

from dotgrad.model import ops
from dotgrad.model.node import Shape
from dotgrad.producer import accelerators
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.tensors import is_distributed, seeded_noise

# If their results all keep the batch as their first axis, these treat each sample by itself.
_PER_SAMPLE = ("Conv", "Linear", "BatchNorm", "GroupNorm", "View", "Reshape", "Mean", "Add", "Mul")


def note_mixing(draft: GraphDraft) -> bool:
    """Set the fact `mixes_samples`, if the graph can be probed. Call it before backward."""
    # Older torch does not tell shapes, and a backward function may refuse to be called.
    with suppress(RuntimeError, TypeError, AttributeError), torch.no_grad():
        if (output := _model_output(draft)) in draft.ops:
            draft.builder.graph.facts.mixes_samples = _Probe(draft, output).mixers()
    return draft.builder.graph.facts.mixes_samples is not None


def _model_output(draft: GraphDraft) -> LiveNode | None:
    """The last op, inside a model with parameters, whose result is more than one number."""
    if draft.trace is None or any(map(is_distributed, draft.tensors.values())):
        return None
    for live in sorted(draft.ops, key=lambda live: -live._sequence_nr()):
        origin = draft.trace.origins.get(live._sequence_nr())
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
        if ops.label(type(view).__name__) == "View" and len(view._input_metadata[0].shape) == 2:
            scores = view.next_functions[0][0]
            return scores if len(scores._input_metadata[0].shape) == 3 else output
    return output


class _Probe:
    def __init__(self, draft: GraphDraft, output: LiveNode) -> None:
        self._draft, self._output = draft, output
        self._nodes = draft.builder.graph.nodes
        self._shape = self._nodes[draft.ops[output]].shape or (0,)
        self._entries = self._first_layers()
        self._path = self._between()
        self._mixing_within: set[int] = set()

    def mixers(self) -> tuple[int, ...] | None:
        if swapped := self._views_for_transposes():
            return swapped[:1]
        if self._output not in self._path or not all(map(nodes.can_call, self._path)):
            return None
        if all(map(self._keeps_samples_apart, self._path)):
            return ()
        metas = [meta for live in self._path for meta in live._input_metadata]
        largest = max(torch.Size(meta.shape).numel() * meta.dtype.itemsize for meta in metas)
        if 6 * largest > accelerators.spare_bytes(metas[0].device):
            return None
        if not (spread := self._spread(0, self._entries)):
            return ()
        # Sequences may have the batch as their second axis.
        is_sequence = any(given[:2] == self._shape[:2] for given in self._entries.values())
        if is_sequence and self._shape[1:] != (1,) and not self._spread(1, self._entries):
            return ()
        return (self._blamed(min(spread), self._spread(0, self._nodes_on_path())),)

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

    def _nodes_on_path(self) -> set[int]:
        return {*self._entries, *map(self._draft.ops.__getitem__, self._path)}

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
            elif link.source in given and ops.category(target.op or "") == "linear":
                entries[link.target] = given[link.source]
        # A Linear merges the leading axes, and the view after it parts them again.
        for live, index in self._draft.ops.items():
            source = next((source for _, source in self._draft.sources(live)), None)
            if source in entries and ops.label(type(live).__name__) == "View":
                before, after = self._nodes[source].shape or (), self._nodes[index].shape or ()
                if len(before) == 2 < len(after) and before[-1] == after[-1]:
                    entries[index] = entries.pop(source)
        return entries

    def _between(self) -> list[LiveNode]:
        """The ops from the entries to the output, last first."""
        reached, after = set(self._entries), []
        for live, index in self._draft.ops.items():
            if index in reached or any(
                source in reached for _, source in self._draft.sources(live)
            ):
                reached.add(index)
                after.append(live)
        needed, path = {self._draft.ops[self._output]}, []
        for live in reversed(after):
            if self._draft.ops[live] in needed:
                needed.update(source for _, source in self._draft.sources(live))
                path.append(live)
        return path

    def _keeps_samples_apart(self, live: LiveNode) -> bool:
        node = self._nodes[self._draft.ops[live]]
        label, category = ops.label(node.op or ""), ops.category(node.op or "")
        is_local = label.endswith("Pool") or (category == "activation" and "Softmax" not in label)
        return (is_local or label in _PER_SAMPLE) and (node.shape or ())[:1] == self._shape[:1]

    def _spread(self, axis: int, among: Collection[int]) -> set[int]:
        """Those nodes at which the gradient of one sample, along `axis`, has reached others."""
        draft, size = self._draft, self._shape[axis] or 1
        meta = self._output._input_metadata[0]
        seed = torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)
        sample = seed.select(axis, min(1, size - 1))
        sample.copy_(seeded_noise([sample])[0])
        on_path = self._nodes_on_path()
        waiting: dict[int, dict[int, torch.Tensor]] = {draft.ops[self._output]: {0: seed}}
        spread = set()
        for live in self._path:
            index = draft.ops[live]
            if not (incoming := waiting.pop(index, None)):
                continue
            first, time_axis = incoming[min(incoming)], _time_axis(live) if 0 in incoming else None
            has_samples = index not in self._entries or any(n % size == 0 for n in first.shape)
            if index in among and has_samples and not _is_confined(first, size):
                spread.add(index)
            elif (
                index in self._entries and has_samples and not _is_confined(first, size, time_axis)
            ):
                spread.add(index)
                self._mixing_within.add(index)
            sources = [(slot, source) for slot, source in draft.sources(live) if source in on_path]
            passed = _passed_on(live, incoming) if sources else ()
            for slot, source in sources:
                if (gradient := passed[slot]) is not None:
                    node, result = live.next_functions[slot]
                    meta = node._input_metadata[result]
                    gradient = gradient.sum_to_size(meta.shape).to(meta.device, meta.dtype)
                    parts = waiting.setdefault(source, {})
                    parts[result] = parts[result] + gradient if result in parts else gradient
        leaves = (index for index in waiting if index in among)
        return spread | {index for index in leaves if not _is_confined(waiting[index][0], size)}

    def _blamed(self, entry: int, spread: set[int]) -> int:
        """The last op that takes spread values from `entry`, or the reduction that feeds it."""
        if entry in self._mixing_within:
            return entry
        chain, blamed = {entry: entry}, entry
        for live in reversed(self._path):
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


def _is_batch(shape: Shape, size: int | None) -> bool:
    """A shape such as T×1×F is one sequence."""
    is_sequence = len(shape) == 3 and shape[1] == 1
    return shape[0] == size != 1 and len(shape) > 1 and not is_sequence


def _passed_on(live: LiveNode, incoming: dict[int, torch.Tensor]) -> Sequence[torch.Tensor | None]:
    if ops.label(type(live).__name__) == "BatchNorm":  # It mixes on purpose.
        return [incoming[0], None, None]
    passed = live(*map(incoming.get, range(len(live._input_metadata))))
    return passed if isinstance(passed, tuple) else [passed]


def _time_axis(live: LiveNode) -> int | None:
    """A fused recurrent op spreads a gradient along this axis, within itself."""
    if ops.label(type(live).__name__) != "RNN":
        return None
    return int(type(live).__name__.startswith("Cudnn") and live._saved_batch_first)


def _is_confined(gradient: torch.Tensor, size: int, time_axis: int | None = None) -> bool:
    """Whether all nonzeros lie in one of `size` samples, along an axis that may be merged."""
    touched = gradient.nan_to_num(0, 0, 0) != 0
    for axis, length in enumerate(gradient.shape):
        if axis != time_axis and length and length % size == 0:
            hits = touched.movedim(axis, 0).reshape(length, -1).any(1)
            if min(hits.view(size, -1).any(1).sum(), hits.view(-1, size).any(0).sum()) <= 1:
                return True
    return not touched.any()
