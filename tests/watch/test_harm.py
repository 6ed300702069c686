"""A watched run is the run that it would have been."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dotgrad
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.watch.parameters import Ledger
from dotgrad.producer.watch.sentry import Sentry
from tests.watch import healthy, runs


def state_after(function, monkeypatch):
    made, initialise = [], nn.Module.__init__
    with monkeypatch.context() as patch:
        patch.setattr(nn.Module, "__init__", lambda self: (initialise(self), made.append(self))[0])
        torch.manual_seed(0)
        function()
    return [torch.get_rng_state(), *(one for each in made for one in each.state_dict().values())]


@pytest.mark.parametrize(
    "function",
    [
        healthy.wgan,
        healthy.truncated_backpropagation,
        healthy.cnn,
        healthy.checkpoints,
        healthy.loss_scaler,
    ],
)
def test_weights_and_random_numbers_are_bit_identical(function, monkeypatch):
    with dotgrad.watch():
        watched = state_after(function, monkeypatch)
    pairs = zip(watched, state_after(function, monkeypatch), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize(("name", "expected"), [("other", 7), ("inductor", 10)])
def test_compiled_code_runs_compiled_after_the_traced_steps(name, expected):
    """Inductor's code does so throughout, since its results differ from torch's own kernels'."""
    calls = []

    def backend(graph, _inputs):
        return lambda *inputs: (calls.append(None), graph(*inputs))[1]

    backend.__name__ = name
    torch._dynamo.reset()
    model = torch.compile(runs.mlp(), backend=backend)
    with dotgrad.watch() as run:
        runs.train(model, lambda step: runs.cross_entropy(model))
    assert len(calls) == expected
    assert any("Inductor" in caveat for caveat in run.caveats) == (name == "inductor")


def test_an_untraced_step_reads_from_the_device_once(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads.extend([func] * ("_local_scalar_dense" in str(func)))
            return func(*args, **(kwargs or {}))

    model = runs.mlp(8, 3, nn.LayerNorm(16))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with dotgrad.watch():
        runs.train(model, lambda step: runs.cross_entropy(model), 4, optimizer)
        with monkeypatch.context() as patch, Counting():
            patch.setattr(torch.Tensor, "tolist", lambda one: (reads.append(one), tolist(one))[1])
            runs.train(model, lambda step: runs.cross_entropy(model), 5, optimizer)
    assert len(reads) == 5


def test_the_users_hooks_run_as_often_as_ever():
    model, calls = runs.mlp(8, 3, nn.Softmax(1)), []

    def note(_module, _inputs, output):
        calls.append("forward")
        output.register_hook(lambda _: calls.append("backward"))

    model[0].register_forward_hook(note)
    with dotgrad.watch():
        runs.train(model, lambda step: runs.cross_entropy(model))
    assert calls == ["forward", "backward"] * 10


def test_no_model_is_kept_alive_and_nothing_stays_patched():
    before = torch.Tensor.backward, torch.autograd.backward, torch.compile
    with dotgrad.watch():
        model = runs.mlp()
        runs.train(model, lambda step, model=model: runs.cross_entropy(model))
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.zeros(16)))
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None
    assert before == (torch.Tensor.backward, torch.autograd.backward, torch.compile)


def test_a_fault_of_dotgrad_lets_the_run_finish_and_is_no_all_clear(monkeypatch):
    monkeypatch.setattr(Ledger, "after_step", None)
    model, steps = runs.mlp(), []
    with pytest.raises(dotgrad.DotgradError, match="not watched from step 1"), dotgrad.watch():
        runs.train(model, lambda step: (steps.append(step), runs.cross_entropy(model))[1])
    assert len(steps) == 10


def test_hooks_work_on_another_thread():
    """A GPU's backward pass runs on a thread of its own."""
    loss = torch.zeros(3, requires_grad=True).sqrt().sum()
    sentry = Sentry(AutogradGraph([loss]))
    thread = threading.Thread(target=loss.backward)
    with sentry.hooked():
        thread.start()
        thread.join()
    assert not sentry.is_overflow()
