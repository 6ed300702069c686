"""`idle-clip`: a line clips gradients, but never between a backward pass and its update."""

from __future__ import annotations

from collections import Counter

from dotgrad.producer.watch.events import Clip, Step, Update
from dotgrad.producer.watch.parameters import Parameter
from dotgrad.producer.watch.rules.rule import SURE, Message, Rule
from dotgrad.producer.watch.state import RunState

_ONLY_MEASURES = 1e5  # With such a limit, a script only wants the norm for its log.
_IDLE = Message(
    "idle-clip",
    "warning",
    "{function} is called before backward() or after step(), so the clipping has no effect. Call "
    "it after the last backward() and before step().",
)


class IdleClip(Rule):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._clips: dict[str | None, Clip] = {}  # By line, since the last update that it concerns.
        self._clipped: dict[str | None, set[Parameter]] = {}  # Those that no backward has followed.
        self._misses: Counter[str | None] = Counter()
        self._useful_lines: set[str | None] = set()

    def on_clip(self, clip: Clip) -> None:
        if clip.line not in self._useful_lines and clip.limit < _ONLY_MEASURES:
            self._clips[clip.line], self._clipped[clip.line] = clip, set(clip.parameters)

    def on_step(self, step: Step) -> None:
        for clipped in self._clipped.values():
            clipped.difference_update(step.reached)

    def on_update(self, update: Update) -> None:
        used = {one for one in update.gradients if one.steps}
        for line, clip in [*self._clips.items()]:
            if not used.isdisjoint(clip.parameters):
                del self._clips[line]
                self._misses[line] += 1
                if not used.isdisjoint(self._clipped.pop(line)):
                    self._useful_lines.add(line)
                elif self._misses[line] == SURE:
                    self.run.judge.add(
                        _IDLE.at(clip.step or 1, line, clip.parameters, function=clip.function)
                    )
