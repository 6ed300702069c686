"""`backward-failed` and `no-graph`: autograd raises an error, or finds nothing to do."""

from __future__ import annotations

import re

from dotgrad.producer import accelerators, internals
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.internals import sequence_number
from dotgrad.producer.live import why_no_graph
from dotgrad.producer.measure.failure import error_text, is_freed, note_failure, overwritten
from dotgrad.producer.tensors import is_parameter
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.code import code_at
from dotgrad.producer.watch.events import Update
from dotgrad.producer.watch.judge import StepGraph
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Message, Rule
from dotgrad.producer.watch.state import RunState

_NO_GRAPH = Message(
    "no-graph", "error", "The loss has no grad_fn, so backward() reaches no layer: {cause}."
)
_DDP = "Expected to have finished reduction"
# The errors of autograd that no backward call raises, by their words.
_ELSEWHERE = {
    _DDP: "DistributedDataParallel is still waiting for the gradients of {names}, which the last "
    "step did not use, and so raised {error}. Delete or freeze what is never used. If only some "
    "steps use it, pass find_unused_parameters=True.",
    "leaf Variable that requires grad|is a view.* modified inplace": "This line raised {error}. To "
    "update a parameter, write to it under torch.no_grad(). Otherwise do the change out of place "
    "(x = x + y instead of x += y), or clone() the tensor first.",
    "on Tensor that requires grad": "This line raised {error}. If you only want to log the value, "
    "detach() it first. If the result goes into the loss, compute it with torch, since no gradient "
    "passes through NumPy.",
    "not have been used in the graph|does not require grad": "This line raised {error}. Call "
    "requires_grad_() on the input before the forward pass, and pass that same tensor. If you "
    "differentiate twice, give the first torch.autograd.grad create_graph=True.",
    "modified by an inplace operation|through the graph a second time": "This line raised {error}. "
    "If an earlier backward pass uses the same graph, give it retain_graph=True. Call detach() on "
    "whatever you keep from the last step, and avoid in-place changes.",
}


class BackwardFailed(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._explained: str | None = None
        self._reached: list[Parameter] = []
        self._updates: dict[str | None, Update] = {}  # The last one of each line.

    def on_update(self, update: Update) -> None:
        self._updates[update.line] = update

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        walk = call.walk
        # A script may send a gradient straight into a parameter, or skip a batch with a 0.
        trains_leaves = self.run.parameters.all or any(map(is_parameter, walk.leaves.values()))
        if call.outputs and not walk.ops and (error or not trains_leaves):
            cause = why_no_graph([*walk.outputs], None, self.run.tracing.trace)
            self.run.judge.add(
                _NO_GRAPH.at(self.run.steps, call.step.line, ["the loss"], cause=cause)
            )
            self._explained = str(error)
        elif isinstance(error, RuntimeError) and "out of memory" not in str(error).lower():
            self._explain(call, error)
        self._reached = call.step.reached

    def explains(self, error: BaseException) -> bool:
        if str(error) == self._explained:
            return True
        signs = (sign for sign in _ELSEWHERE if re.search(sign, str(error)))
        if not isinstance(error, RuntimeError) or (sign := next(signs, None)) is None:
            return False
        trainable = (one for one, tensor in self.run.parameters.alive() if tensor.requires_grad)
        unreached = [one for one in trainable if one not in self._reached] if sign == _DDP else []
        message = Message("backward-failed", "error", _ELSEWHERE[sign])
        line, text = self.run.lines.of_error(error), error_text(error).rstrip(".")
        self.run.judge.add(
            message.at(self.run.steps + 1, line, unreached or ["autograd"], error=text)
        )
        return True

    def _explain(self, call: BackwardCall, error: Exception) -> None:
        if (
            accelerators.pending_error()
        ):  # An earlier kernel's, which has nothing to do with autograd.
            return
        self.run.catch_up(may_wait=not accelerators.is_capturing())
        draft = call.draft
        graph, facts = draft.builder.graph, draft.builder.graph.facts
        if (joint := call.first_user()) is not None:
            facts.carried_into = draft.ops[joint]
            facts.carried_by = code_at(graph.nodes[facts.carried_into].source)
        failed = call.meter.running if call.meter else self._failed_op(call, error)
        note_failure(draft, error, failed)
        if failed is not None and draft.trace is None and (saved := overwritten(failed)):
            parameter = self.run.parameters.of(internals.base_of(saved[1]))
            for line, update in self._updates.items():
                if parameter in update.gradients:
                    facts.overwritten_at, facts.overwritten_by = line, None
        step = StepGraph(call.graph(), call.step.number, call.step.line)
        for found in self.run.judge.check("backward-failed", step):
            self.run.judge.add(found)
        self._explained = str(error)

    def _failed_op(self, call: BackwardCall, error: Exception) -> LiveNode | None:
        """Without hooks on every op, it shows only if it failed to unpack what it had saved."""
        for live in sorted(call.walk.ops, key=sequence_number, reverse=True):
            was_run = sequence_number(live) in call.carried
            if "second time" in str(error) and was_run and is_freed(live):
                return live
            if "inplace" in str(error) and overwritten(live):
                return live
        return None
