"""The other processes of a distributed script."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import timedelta

from torch import distributed

from dotgrad.producer import internals


def rank() -> int:
    return distributed.get_rank() if _is_distributed() else int(os.environ.get("RANK", "0"))


def has_other_ranks() -> bool:
    return _is_distributed() and distributed.get_world_size() > 1


def wait_for_other_ranks(seconds: float = 30) -> None:
    """Wait until every rank has written its file, since one that ends can take the others along.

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
