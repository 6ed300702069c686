"""Asks which first-layer values one output depends on, by sending a gradient back from it.

The ops are called one by one, without autograd's engine. So no hook runs, nothing is freed and no
`.grad` changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from dotgrad.model import ops
from dotgrad.model.node import Shape
from dotgrad.model.paths import reached
from dotgrad.producer import accelerators
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.internals import result_layouts
from dotgrad.producer.tensors import dense_values, is_distributed


class CannotProbe(RuntimeError):
    """The probe could change a result of the script, or its peak of memory."""


class Probe:
    """Nodes are given by their index in the draft.

    Args:
        is_own_pass: dotgrad made the graph and undoes what it changes, so any op may run.

    Attributes:
        inputs: The inputs of each leaf and op, in forward order.
    """

    def __init__(self, draft: GraphDraft, *, is_own_pass: bool) -> None:
        self.draft, self.graph, self._is_own_pass = draft, draft.builder.graph, is_own_pass
        self.live = {index: live for live, index in draft.ops.items()}
        self.inputs: dict[int, list[int]] = {leaf: [] for leaf in draft.leaves.values()}
        self.inputs |= {op: [at for _, at in draft.sources(live)] for op, live in self.live.items()}
        self.labels = [ops.label(node.op or "") for node in self.graph.nodes]
        self._is_sharded = any(map(is_distributed, draft.tensors.values()))

    def shape(self, node: int) -> Shape:
        return self.graph.nodes[node].shape or ()

    def category(self, node: int) -> str:
        return ops.category(self.graph.nodes[node].op or "")

    def path(self, output: int, entries: Collection[int]) -> list[int]:
        """The nodes that lie between the entries and the output, last first."""
        later = set(entries)
        for node, sources in self.inputs.items():
            if not later.isdisjoint(sources):
                later.add(node)
        between = set(reached([output], self.inputs.__getitem__, later.__contains__))
        called = (self.live[node] for node in between if node in self.live)
        is_safe = not self._is_sharded and (self._is_own_pass or all(map(_is_harmless, called)))
        if not (is_safe and output in between and output in self.live):
            raise CannotProbe
        return [node for node in reversed(self.inputs) if node in between]

    def gradients(
        self, path: list[int], fill: Callable[[torch.Tensor], object]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield each node of the path that gets a gradient, and its first result's gradient.

        The gradient of the output starts as zeros, into which `fill` writes.
        """
        layout, on_path = result_layouts(self.live[path[0]])[0], set(path)
        self._require_room([layout], 1)
        waiting: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)  # By node and result.
        waiting[path[0]][0] = torch.zeros(layout.shape, dtype=layout.dtype, device=layout.device)
        fill(waiting[path[0]][0])
        for node in path:
            if not (incoming := waiting.pop(node, None)):
                continue
            yield node, incoming[min(incoming)]
            if on_path.isdisjoint(self.inputs[node]):
                continue
            live = self.live[node]
            edges = self.draft.walk.ops[live]
            layouts = [source and result_layouts(source)[result] for source, result in edges]
            self._require_room(filter(None, layouts), self._copies(node))
            passed = _passed_on(live, incoming)
            for slot, source in self.draft.sources(live):
                if source in on_path:
                    _add(waiting[source], edges[slot][1], passed[slot], layouts[slot])
            del passed

    def _copies(self, op: int) -> int:
        """How much memory the op's backward may take, as a multiple of the gradients it gives."""
        if self.labels[op] in ("View", "Transpose", "Permute"):
            return 0
        return 1 if self.category(op) in ("linear", "shape") else 2

    def _require_room(self, layouts: Iterable[Any], copies: int) -> None:
        sizes = [(torch.Size(x.shape).numel() * x.dtype.itemsize, x.device) for x in layouts]
        needed = copies * sum(size for size, _ in sizes)
        if not self._is_own_pass and needed > accelerators.spare_bytes(sizes[0][1]):
            raise CannotProbe


def _is_harmless(live: LiveNode) -> bool:
    """Whether the op can be called. FSDP may have freed a weight that it has saved."""
    saved = (tensor for tensor in nodes.saved_tensors(live) if tensor.numel())
    return nodes.can_call(live) and all(dense_values(tensor) is not None for tensor in saved)


def _add(parts: dict[int, torch.Tensor], key: int, new: torch.Tensor | None, layout: Any) -> None:
    if new is not None:
        new = new.sum_to_size(layout.shape).to(layout.device, layout.dtype)
        parts[key] = parts[key] + new if key in parts else new


def _passed_on(live: LiveNode, incoming: dict[int, torch.Tensor]) -> Sequence[torch.Tensor | None]:
    if ops.label(type(live).__name__) == "BatchNorm":  # It mixes samples on purpose.
        return [incoming[0], None, None]
    given = [incoming.get(result) for result in range(len(result_layouts(live)))]
    is_custom = nodes.function_class(live) is not None
    passed = live.apply(*given) if is_custom else live(*given)
    passed = passed if isinstance(passed, tuple) else (passed,)
    if is_custom:  # It answers for each argument, and autograd has a slot only for each tensor.
        wanted = (one for one, needs in zip(passed, live.needs_input_grad, strict=False) if needs)
        return [source and next(wanted) for source, _ in live.next_functions]
    return passed
