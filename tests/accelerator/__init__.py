"""Runs tests on the simulated accelerator of `sim.py`.

@on_device
def test_something(sim):
    torch.ones(3, device="sim").sum().item()
    assert sim.counters.waits == 1
"""

import functools
import importlib
import inspect
import multiprocessing
import sys

import pytest

from tests.support import need_module, need_program


def on_device(test):
    """Run the test in a new process, and pass it the module `sim` as its first argument."""

    @functools.wraps(test)
    def run(**arguments):
        if sys.platform != "linux":
            pytest.skip("the simulated accelerator is built for Linux only")
        if need_module("torch").__version__ < "2.10":
            pytest.skip("the simulated accelerator needs torch 2.10")
        need_program("g++")
        return in_new_process(test.__module__, test.__name__, **arguments)

    parameters = [*inspect.signature(test).parameters.values()]
    run.__signature__ = inspect.Signature(parameters[1:])
    return run


def in_new_process(module, name, /, **arguments):
    """Processes are forked from one that has imported torch, and has done nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "tests.accelerator.sim"])
    with context.Pool(1) as pool:
        return pool.apply_async(_call, (module, name, arguments)).get(timeout=300)


def _call(module, name, arguments):
    test = getattr(importlib.import_module(module), name).__wrapped__
    return test(importlib.import_module("tests.accelerator.sim"), **arguments)
