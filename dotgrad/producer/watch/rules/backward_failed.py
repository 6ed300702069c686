"""`backward-failed` and `no-graph`: autograd raises an error, or finds nothing to do."""

from __future__ import annotations

import linecache
import re

from dotgrad.producer import accelerators, internals
from dotgrad.producer.capture.nodes import LiveNode
from dotgrad.producer.live import why_no_graph
from dotgrad.producer.measure.failure import error_text, is_freed, note_failure, overwritten
from dotgrad.producer.tensors import is_parameter
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import Rule, named
from dotgrad.producer.watch.state import RunState

_DDP = "Expected to have finished reduction"
# For the errors of autograd that are raised outside a backward call, by their words.
_CURES = {
    _DDP: "Delete or freeze what is never used. If only some steps use it, pass "
    "find_unused_parameters=True.",
    "leaf Variable that requires grad|is a view.* modified inplace": "To update a parameter, write "
    "to it under torch.no_grad(). Otherwise do the change out of place (x = x + y instead of "
    "x += y), or clone() the tensor first.",
    "on Tensor that requires grad": "If you only want to log the value, detach() it first. If the "
    "result goes into the loss, compute it with torch, since no gradient passes through NumPy.",
    "not have been used in the graph|does not require grad": "Call requires_grad_() on the input "
    "before the forward pass, and pass that same tensor. If you differentiate twice, give the "
    "first torch.autograd.grad create_graph=True.",
    "modified by an inplace operation|through the graph a second time": "If an earlier backward "
    "pass uses the same graph, give it retain_graph=True. Call detach() on whatever you keep from "
    "the last step, and avoid in-place changes.",
}


class BackwardFailed(Rule):
    name, severity = "backward-failed", "error"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._explained: str | None = None
        self._reached: list[Parameter] = []

    def after_backward(self, call: BackwardCall, error: Exception | None) -> None:
        run, walk, self._reached = self.run, call.walk, call.step.reached
        # A script may send a gradient straight into a parameter, or skip a batch with a 0.
        may_be_meant = run.parameters.all or any(map(is_parameter, walk.leaves.values()))
        if call.outputs and not walk.ops and (error or not may_be_meant):
            cause = why_no_graph([*walk.outputs], None, run.tracing.trace)
            text = f"The loss has no grad_fn, so backward() reaches no layer: {cause}."
            found = self.finding(run.steps, call.step.line, ["the loss"], text, "no-graph")
            run.judge.add(found.edited(rule="no-graph"))
            self._explained = str(error)
        elif isinstance(error, RuntimeError) and "out of memory" not in str(error).lower():
            self._explain(call, error)

    def explains(self, error: BaseException) -> bool:
        if str(error) == self._explained:
            return True
        words = next((words for words in _CURES if re.search(words, str(error))), None)
        if not isinstance(error, RuntimeError) or words is None:
            return False
        run, subject, unused = self.run, "This line", []
        if words == _DDP:
            alive = run.parameters.alive().items()
            unused = [one for one, x in alive if x.requires_grad and one not in self._reached]
            subject = (
                "DistributedDataParallel is still waiting for the gradients of "
                f"{named(unused) or 'parameters'}, which the last step did not use, and so"
            )
        text = f"{subject} raised {error_text(error).rstrip('.')}. {_CURES[words]}"
        self.report(run.steps + 1, run.lines.of_error(error), unused or ["autograd"], text)
        return True

    def _explain(self, call: BackwardCall, error: Exception) -> None:
        if accelerators.pending_error():  # That is an earlier kernel's, and not autograd's.
            return
        self.run.readings.catch_up(may_wait=not accelerators.is_capturing())
        graph = call.draft.builder.graph
        if (joint := call.joining_op()) is not None:
            path, _, number = (graph.nodes[joint].source or ":0").rpartition(":")
            graph.facts.carried_into = joint
            graph.facts.carried_by = linecache.getline(path, int(number)).strip() or None
        failed = call.meter.running if call.meter else _failed_op(call, str(error))
        note_failure(call.draft, error, failed)
        if failed is not None and call.draft.trace is None and (saved := overwritten(failed)):
            parameter = self.run.parameters.of(internals.base_of(saved[1]))
            if parameter and parameter.update_line:
                graph.facts.overwritten_at, graph.facts.overwritten_by = parameter.update_line, None
        self.run.judge.add(*call.step_graph().check(self.name))
        self._explained = str(error)


def _failed_op(call: BackwardCall, error: str) -> LiveNode | None:
    """Find the op that raised, without hooks. This works only if a saved tensor was at fault."""
    for _, live in sorted(call.numbers.items(), reverse=True):
        if "second time" in error and live in call.carried and is_freed(live):
            return live
        if "inplace" in error and overwritten(live):
            return live
    return None
