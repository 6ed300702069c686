"""What the parts of `watch` share from step to step."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable

from dotgrad.producer.frames import SourceLines
from dotgrad.producer.measure.readings import Readings
from dotgrad.producer.watch.history import History
from dotgrad.producer.watch.judge import RunJudge
from dotgrad.producer.watch.parameters import Parameter, Parameters
from dotgrad.producer.watch.tracing import Tracing


class RunState:
    """
    Attributes:
        steps: How many backward calls there have been; `updates` counts the optimizer steps.
        judged_steps: The last one that the rules have seen.
        gradient_ids: The id of each `.grad` after the last step that reached it.
        update_line: That of the last optimizer step.
        last_numbers: The sequence numbers of the last step's ops.
        probes: How often each line's graph was probed.
        has_master_weights: An optimizer has used gradients of tensors that are in no graph.
        is_ruined: NaN has reached the weights. All that follows is only a result of that.
    """

    def __init__(self, judge: RunJudge, on_failure: Callable[[Exception], None]) -> None:
        self.judge = judge
        self.lines = SourceLines()
        self.readings = Readings()
        self.parameters = Parameters()
        self.tracing = Tracing(on_failure)
        self.history = History()
        self.steps = self.updates = self.judged_steps = 0
        self.gradient_ids: dict[Parameter, int] = {}
        self.update_line: str | None = None
        self.last_numbers: set[int] = set()
        self.probes: Counter[str | None] = Counter()
        self.has_master_weights = self.is_ruined = False
        self._waiting: deque[Callable[[], None]] = deque()

    def when_read(self, work: Callable[[], None]) -> None:
        """Do this once all readings so far have arrived, after what was queued before."""
        self._waiting.append(work)

    def catch_up(self, *, may_wait: bool) -> None:
        if may_wait:
            self.readings.fetch()
        while self._waiting and not self.readings.waiting_devices:
            self._waiting.popleft()()
