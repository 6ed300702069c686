"""The other processes of a distributed script."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import timedelta

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from dotgrad.producer import internals
from dotgrad.producer.interpreter import live_objects


def rank() -> int:
    return distributed.get_rank() if _is_distributed() else int(os.environ.get("RANK", "0"))


def has_other_ranks() -> bool:
    return _is_distributed() and distributed.get_world_size() > 1


def ddp_wrappers() -> list[DistributedDataParallel]:
    """Return every fully built DDP wrapper. This searches the heap."""
    wrappers = live_objects(DistributedDataParallel) if _is_distributed() else []
    return [one for one in wrappers if "reducer" in vars(one)]


def wait_for_other_ranks(seconds: float = 30) -> None:
    """Wait until every rank has written its file, since a rank that ends may kill the others.

    This goes through the store. A barrier is a collective, and would be paired with whichever
    collective another rank is waiting in.
    """
    if has_other_ranks():
        store = internals.default_store()
        keys = [f"dotgrad/written/{one}" for one in range(distributed.get_world_size())]
        with suppress(RuntimeError):
            store.set(keys[rank()], "")
            store.wait(keys, timedelta(seconds=seconds))


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
