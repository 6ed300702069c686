"""Whether the ranks of a distributed run still hold equal parameters.

Each rank leaves checksums in the process group's store, and compares them with its neighbour's
once they are there. A collective would hang a run whose ranks take different numbers of steps.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from dotgrad.model.run import Symptom
from dotgrad.producer.interpreter import live_objects
from dotgrad.producer.tensors import is_distributed
from dotgrad.producer.watch.parameters import Ledger
from dotgrad.producer.watch.readings import Readings

_EVERY = 256  # Steps. Before that, at each power of two.
_LAST_WAIT = timedelta(seconds=5)


class Replicas:
    """Make this only if there are other ranks."""

    def __init__(self, ledger: Ledger, readings: Readings) -> None:
        self._ledger, self._readings = ledger, readings
        self._store = distributed.distributed_c10d._get_default_store()
        self._rank, size = distributed.get_rank(), distributed.get_world_size()
        self._other = (self._rank + 1) % size
        self._session = self._store.add(f"dotgrad/sessions/{self._rank}", 1)
        wrappers = [one for one in live_objects(DistributedDataParallel) if "reducer" in vars(one)]
        whole = [one for one in wrappers if one.process_group.size() == size]
        held = (ledger.of(tensor) for one in whole for tensor in one.parameters())
        self._in_ddp = {parameter.name for parameter in held if parameter}
        self._replicated: set[str] | None = None
        self._unsent: dict[int, dict[str, Any]] = {}
        self._sent: dict[int, dict[str, Any]] = {}

    def before_step(self, step: int, *, is_last: bool = False) -> None:
        if is_last or step & (step - 1) == 0 or step % _EVERY == 0:
            sums: dict[str, float] = {}
            self._unsent[step] = {"updates": self._ledger.updates, "sums": sums}
            for parameter in self._ledger.all:
                if (tensor := parameter.get()) is not None and not is_distributed(tensor):
                    self._readings.checksum(tensor, partial(sums.__setitem__, parameter.name))

    def symptoms(self, line: str | None, *, is_last: bool = False) -> Iterator[Symptom]:
        """Call this after the readings have been fetched."""
        with suppress(RuntimeError):  # The store is gone with the rank that held it.
            for step, record in self._unsent.items():
                self._store.set(self._key(self._rank, step), json.dumps(record))
            self._sent, self._unsent = self._sent | self._unsent, {}
            for step in [*self._sent]:
                key = self._key(self._other, step)
                if is_last and not self._store.check([key]):
                    self._store.wait([key], _LAST_WAIT)
                elif not self._store.check([key]):
                    break
                ours, theirs = self._sent.pop(step), json.loads(self._store.get(key))
                self._store.delete_key(key)
                if ours["updates"] == theirs["updates"]:
                    yield from self._compared(step, ours["sums"], theirs["sums"], line)

    def _compared(
        self, step: int, ours: dict[str, float], theirs: dict[str, float], line: str | None
    ) -> Iterator[Symptom]:
        equal = {name for name in ours if theirs.get(name) == ours[name]}
        differing = [name for name in ours if name in theirs and name not in equal]
        if self._replicated is None:
            # Without DDP, ranks that start apart hold different parts of a model, or other models.
            is_replica = self._in_ddp or not differing
            self._replicated = self._in_ddp | equal if is_replica else set()
        if apart := tuple(name for name in differing if name in self._replicated):
            self._replicated = set()
            cause = "apart-in-ddp" if self._in_ddp.issuperset(apart) else "apart"
            yield Symptom(cause, step, apart, line, {"ranks": f"{self._rank} and {self._other}"})

    def _key(self, rank: int, step: int) -> str:
        return f"dotgrad/checksums/{self._session}/{rank}/{step}"
