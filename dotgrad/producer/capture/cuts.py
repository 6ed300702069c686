"""Finds where a forward pass cuts tensors off from the graph.

    h = self.encoder(x)
    y = self.head(h.detach())      the encoder's parameters lie behind a cut on this line

A cut leaves nothing in the graph, so each is noted when it happens, with the leaves behind it.
No node is kept alive, and a line that cuts again and again visits each node only once.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import FrameType

import torch

from dotgrad.model import ops
from dotgrad.model.paths import reached
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.capture.pending import PendingCall
from dotgrad.producer.capture.records import Cut, ForwardPass, Site
from dotgrad.producer.capture.walk import hold_inputs, is_accumulator
from dotgrad.producer.frames import SourceLines, switching_call
from dotgrad.producer.internals import sequence_number
from dotgrad.producer.tensors import tensors_in

# How likely a cut is a mistake. `.item()` mostly feeds a log, and a comparison a mask.
LIKELY, _TO_PYTHON, _UNLIKELY = 2, 1, 0
NOT_FLOATING = "{}(), whose result is not floating-point,"
_TO_INTEGERS = "argmax argmin argsort gt ge lt le eq ne int long bool byte to type"
_CUTS = {
    "detach": (".detach()", LIKELY),
    "detach_": (".detach_()", LIKELY),
    "data": (".data", LIKELY),
    "tensor": ("torch.tensor(...)", LIKELY),
    "new_tensor": (".new_tensor(...)", LIKELY),
    "item": (".item()", _TO_PYTHON),
    "tolist": (".tolist()", _TO_PYTHON),
    "numpy": (".numpy()", _TO_PYTHON),
    "__float__": ("float(...)", _TO_PYTHON),
    "__int__": ("int(...)", _TO_PYTHON),
} | {
    spelling: (NOT_FLOATING.format(name), _UNLIKELY)
    for name in _TO_INTEGERS.split()
    for spelling in (name, f"__{name}__")
}
_AFTER_LAYER = "dotgrad.after_layer"

# The ids of the leaves, and the `grad_fn`s of the other tensors, that a call took.
Sources = tuple[list[int], list[LiveNode]]


class CutDetector:
    """Is told of every torch call, and notes those that cut."""

    def __init__(self, lines: SourceLines, origins: Mapping[int, Site]) -> None:
        self._with_grad = torch.is_grad_enabled()
        self._lines, self._origins = lines, origins
        self._switch: tuple[str, str | None] | None = None  # What turned gradients off, and where.

    def follow_mode(self, frame: FrameType, in_function: object) -> None:
        """Note if `frame` has switched gradients. A custom Function does so, but cuts nothing."""
        if self._with_grad != torch.is_grad_enabled():
            self._with_grad, self._switch = not self._with_grad, None
            if not self._with_grad and not in_function:
                mode = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
                name = switching_call(frame)
                how = f"{name}(), which runs under torch.{mode}()," if name else f"torch.{mode}()"
                self._switch = how, self._lines.nearest(frame)

    def before(self, call: PendingCall) -> Sources | None:
        """Return what the call may cut off, or None if it cannot be a cut."""
        if not (self._switch or (self._with_grad and call.function.spelling in _CUTS)):
            return None
        tensors = [one for one in call.tensors if one.requires_grad]
        # Outside a module, a call on a parameter itself is an initialiser's or an optimizer's.
        leaves = [id(one) for one in tensors if one.is_leaf and call.site.call]
        nodes = [one.grad_fn for one in tensors if not one.is_leaf]
        return (leaves, nodes) if leaves or nodes else None

    def after(self, call: PendingCall, sources: Sources, latest: ForwardPass) -> None:
        """Add the call to the cuts of the latest pass, if it was one."""
        (leaves, nodes), results = sources, tensors_in((call.result,))
        if self._switch:
            (how, line), likelihood, is_cut = self._switch, LIKELY, bool(results)
        else:
            line, (how, likelihood) = call.site.source, _CUTS[call.function.spelling]
            is_cut = likelihood == _TO_PYTHON or bool(results and not results[0].requires_grad)
        if not (is_cut and line and (call.site.call or self._come_after_layer(nodes))):
            return
        cut = latest.cuts.setdefault((how, line), Cut(how, line, likelihood))
        cut.leaves.update(leaves)
        for node in reached(nodes, _inputs_of, lambda node: cut not in node.metadata):
            if is_accumulator(node):
                cut.leaves.add(id(node.variable))
            else:
                node.metadata[cut] = True

    def _come_after_layer(self, nodes: list[LiveNode]) -> bool:
        """False if `nodes` depend on no module or layer, as the norm of a weight for a log does."""
        behind = reached(nodes, _inputs_of, lambda node: node.metadata.get(_AFTER_LAYER, True))
        found = any(
            _AFTER_LAYER in node.metadata
            or self._origins.get(sequence_number(node), Site()).call
            or ops.category(type(node).__name__) in ("linear", "attention", "loss")
            for node in behind
        )
        if len(nodes) == 1:  # A running total is then walked once, however often it is logged.
            nodes[0].metadata[_AFTER_LAYER] = found
        return found


def _inputs_of(node: LiveNode) -> list[LiveNode]:
    if inputs := node.next_functions:
        hold_inputs(node, inputs)
    return [source for source, _ in inputs if source is not None]


def likeliest(cuts: Sequence[Cut]) -> list[Cut]:
    """Return the cuts that are most likely a mistake. Not all of them need lead to the output."""
    most = max((cut.likelihood for cut in cuts), default=0)
    return [cut for cut in cuts if cut.likelihood == most]


def describe_cuts(cuts: Iterable[Cut]) -> str:
    """Return a text such as `.detach() at net.py:12 or .data at net.py:14`."""
    places = list(dict.fromkeys(f"{cut.how} at {cut.line}" for cut in cuts))
    return " or ".join(places[:3] + ["a later cut"] * (len(places) > 3))
