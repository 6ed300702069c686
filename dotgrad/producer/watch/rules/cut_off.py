"""`detached`, `unused` and `frozen`: parameters that no step has brought a gradient.

One step proves little: a generator is detached in one step, and trained in the next.
"""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.producer.watch.judge import RunFinding
from dotgrad.producer.watch.rules.rule import Rule


class CutOff(Rule):
    def review(self, *, is_over: bool) -> Iterator[RunFinding]:
        judge, everything = self.run.judge, self.run.parameters.all
        idle = [one for one in everything if not one.steps and not one.has_changed]
        for step in judge.graphs[:1]:
            yield from judge.check("frozen", step, {one.name for one in everything if one.steps})
        if judge.has_found("error") and not is_over:  # They may only have been waiting their turn.
            return
        # A teacher is not meant to learn. Under FSDP, a rank's share of a parameter may be empty.
        holds_any = any(one.is_held for one in everything)
        left = {one.name for one in idle if one.elements and (one.is_held or not holds_any)}
        for rule in ("detached", "unused"):
            for step in judge.graphs:
                for found in judge.check(rule, step, {*step.names.values()} - left) if left else ():
                    left -= step.names_at(found.finding.nodes)
                    yield found
