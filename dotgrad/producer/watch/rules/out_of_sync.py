"""`out-of-sync`: the ranks of a distributed run no longer hold equal parameters.

Each rank leaves checksums in the process group's store, and compares them with its neighbour's
once they are there. A collective would hang a run whose ranks take different numbers of steps.
"""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from torch import distributed

from dotgrad.producer import internals, ranks
from dotgrad.producer.tensors import is_distributed
from dotgrad.producer.watch.backward import BackwardCall
from dotgrad.producer.watch.rules.rule import Rule, named
from dotgrad.producer.watch.state import RunState

_EVERY = 256  # Steps. Before that, at each power of two.
_LAST_WAIT = timedelta(seconds=5)


class OutOfSync(Rule):
    name = "out-of-sync"

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._store: Any = None  # Until it is known that there are other ranks.
        self._in_ddp: set[str] = set()
        self._ignored: set[str] = set()
        self._replicated: set[str] | None = None
        self._is_stage = False
        self._sent: dict[int, dict[str, Any]] = {}

    def before_backward(self, call: BackwardCall) -> None:
        if self._store is None and self.run.parameters.all and ranks.has_other_ranks():
            self._connect()
        # A stage of a pipeline starts from the gradient that the next stage has sent.
        self._is_stage |= any(output.numel() > 1 for output in call.walk.outputs)
        if (step := call.step.number).bit_count() == 1 or step % _EVERY == 0:
            self._read(step, is_last=False)
        elif self._sent:
            self._receive(is_last=False)

    def at_end(self, *, is_over: bool) -> None:
        if is_over:
            self._read(self.run.steps + 1, is_last=True)

    def _connect(self) -> None:
        self._store, size = internals.default_store(), distributed.get_world_size()
        self._rank, self._other = ranks.rank(), (ranks.rank() + 1) % size
        self._session = self._store.add(f"dotgrad/sessions/{self._rank}", 1)
        for ddp in ranks.ddp_wrappers():
            has_all_ranks = ddp.process_group.size() == size
            for name, tensor in ddp.module.named_parameters():
                is_shared = has_all_ranks and name not in ddp.parameters_to_ignore
                if parameter := self.run.parameters.of(tensor):
                    (self._in_ddp if is_shared else self._ignored).add(parameter.name)

    def _read(self, step: int, *, is_last: bool) -> None:
        if self._store is not None:
            tensors = {
                one.name: tensor
                for one, tensor in self.run.parameters.alive().items()
                if tensor.requires_grad
                and not (is_distributed(tensor) or one.name in self._ignored)
            }
            sums = self.run.readings.checksums(tensors)
            record = {"updates": self.run.updates, "is_stage": self._is_stage, "sums": sums}
            self.run.readings.when_read(partial(self._send, step, record, is_last))

    def _send(self, step: int, record: dict[str, Any], is_last: bool) -> None:
        with suppress(RuntimeError):  # The store is gone with the rank that held it.
            self._store.set(self._key(self._rank, step), json.dumps(record))
            self._sent[step] = record
        self._receive(is_last=is_last)

    def _receive(self, *, is_last: bool) -> None:
        with suppress(RuntimeError):
            for step in [*self._sent]:
                key = self._key(self._other, step)
                if is_last:
                    self._store.wait([key], _LAST_WAIT)
                elif not self._store.check([key]):
                    break
                ours, theirs = self._sent.pop(step), json.loads(self._store.get(key))
                self._store.delete_key(key)
                if ours["updates"] == theirs["updates"]:
                    self._is_stage |= theirs["is_stage"]
                    self._compare(step, ours["sums"], theirs["sums"])

    def _compare(self, step: int, ours: dict[str, float], theirs: dict[str, float]) -> None:
        equal = {name for name in ours if theirs.get(name) == ours[name]}
        differing = [name for name in ours if name in theirs and name not in equal]
        if self._replicated is None:
            # Without DDP, ranks that start apart hold different parts of a model, or other models.
            is_replica = self._in_ddp or not (differing or self._is_stage)
            self._replicated = self._in_ddp | equal if is_replica else set()
        if apart := [name for name in differing if name in self._replicated]:
            self._replicated = set()
            text = f"Ranks {self._rank} and {self._other} " + (
                f"hold different values of {named(apart)}, which DistributedDataParallel should "
                "keep equal. Call the wrapper and not its .module, run the last backward() of each "
                "update outside no_sync(), and give every rank the same learning rate and the same "
                "updates."
                if self._in_ddp.issuperset(apart)
                else f"began with equal values of {named(apart)}, and now hold different ones, so "
                "their gradients are not averaged. Add them to the model before you wrap it in "
                "DistributedDataParallel."
            )
            self.report(step, self.run.last_line, apart, text)

    def _key(self, rank: int, step: int) -> str:
        return f"dotgrad/checksums/{self._session}/{rank}/{step}"
