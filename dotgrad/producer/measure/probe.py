"""Asks which first-layer values one output depends on, by sending a gradient back from it.

The nodes are called one by one, without autograd's engine. So no hook runs, nothing is freed and no
`.grad` changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from dotgrad.model import ops
from dotgrad.producer import accelerators
from dotgrad.producer.capture import nodes
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.internals import result_layouts
from dotgrad.producer.tensors import dense_values, is_distributed


class CannotProbe(RuntimeError):
    """The probe could change a result of the script's, or its peak of memory."""


class Probe:
    """
    Args:
        entries: The nodes at which to stop.
        is_own_pass: dotgrad made the graph and undoes what it changes, so any op may run.

    Attributes:
        path: The ops from the entries to the output, last first.
    """

    def __init__(
        self, draft: GraphDraft, output: LiveNode, entries: Collection[int], *, is_own_pass: bool
    ) -> None:
        self._draft, self._output = draft, output
        reached = set(entries)
        for live, index in draft.ops.items():
            if any(source in reached for _, source in draft.sources(live)):
                reached.add(index)
        self.nodes, self.path = {draft.ops[output]} & reached, []
        for live, index in reversed(draft.ops.items()):
            if index in self.nodes:
                self.nodes.update(reached.intersection(source for _, source in draft.sources(live)))
                self.path.append(live)
        is_sharded = any(map(is_distributed, draft.tensors.values()))
        if not self.path or is_sharded or not (is_own_pass or all(map(_is_harmless, self.path))):
            raise CannotProbe
        self._is_own_pass = is_own_pass

    def zeros(self) -> torch.Tensor:
        """For a seed."""
        layout = result_layouts(self._output)[0]
        self._require_room([layout], 1)
        return torch.zeros(layout.shape, dtype=layout.dtype, device=layout.device)

    def gradients(self, seed: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Each node that the seed reaches, last first, with the gradient by its first result."""
        draft = self._draft
        waiting: dict[int, dict[int, torch.Tensor]] = {draft.ops[self._output]: {0: seed}}
        del seed
        for live in self.path:
            if not (incoming := waiting.pop(draft.ops[live], None)):
                continue
            yield draft.ops[live], incoming[min(incoming)]
            if sources := [(slot, at) for slot, at in draft.sources(live) if at in self.nodes]:
                inputs = draft.walk.ops[live]
                layouts = [
                    result_layouts(node)[result] if node else None for node, result in inputs
                ]
                self._require_room(filter(None, layouts), _copies(type(live).__name__))
                passed = _passed_on(live, incoming)
                for slot, source in sources:
                    _add(
                        waiting.setdefault(source, {}), inputs[slot][1], passed[slot], layouts[slot]
                    )
                del passed
        yield from ((leaf, parts[0]) for leaf, parts in waiting.items() if parts)

    def _require_room(self, layouts: Iterable[Any], copies: int) -> None:
        sizes = [
            (torch.Size(one.shape).numel() * one.dtype.itemsize, one.device) for one in layouts
        ]
        needed = copies * sum(size for size, _ in sizes)
        if not self._is_own_pass and needed > accelerators.spare_bytes(sizes[0][1]):
            raise CannotProbe


def _copies(op: str) -> int:
    """How much memory the op's backward may take, as a multiple of the gradients that it gives."""
    if ops.label(op) in ("View", "Transpose", "Permute"):
        return 0
    return 1 if ops.category(op) in ("linear", "shape") else 2


def _is_harmless(live: LiveNode) -> bool:
    """FSDP frees a weight that an op has saved, and gathers it again only in a hook."""
    saved = (tensor for tensor in nodes.saved_tensors(live) if tensor.numel())
    return nodes.can_call(live) and all(dense_values(tensor) is not None for tensor in saved)


def _add(
    parts: dict[int, torch.Tensor], result: int, new: torch.Tensor | None, layout: Any
) -> None:
    if new is not None:
        new = new.sum_to_size(layout.shape).to(layout.device, layout.dtype)
        parts[result] = parts[result] + new if result in parts else new


def _passed_on(live: LiveNode, incoming: dict[int, torch.Tensor]) -> Sequence[torch.Tensor | None]:
    if ops.label(type(live).__name__) == "BatchNorm":  # It mixes on purpose.
        return [incoming[0], None, None]
    given = [incoming.get(result) for result in range(len(result_layouts(live)))]
    is_custom = nodes.function_class(live) is not None
    passed = live.apply(*given) if is_custom else live(*given)
    passed = passed if isinstance(passed, tuple) else (passed,)
    if is_custom:  # It answers for each argument, and autograd has a slot only for each tensor.
        wanted = (one for one, needs in zip(passed, live.needs_input_grad, strict=False) if needs)
        return [source and next(wanted) for source, _ in live.next_functions]
    return passed
