"""The simulated accelerator counts what it claims to."""

import threading

import pytest

from tests.accelerator import on_device
from tests.support import need_module

torch = need_module("torch")


@on_device
def test_memory_kernels_and_waits_are_counted(sim):
    counters = sim.counters
    values = torch.ones(1000, device="sim")
    doubled = values.view(10, 100).t() * 2
    assert (counters.bytes, counters.kernels, counters.waits) == (8000, 2, 0)
    torch._foreach_mul_([values, doubled], 3)
    assert counters.kernels == 3
    del values
    assert doubled.sum().item() == 6000
    assert (counters.bytes, counters.peak_bytes, counters.waits) == (4000, 8000, 1)


@on_device
def test_backward_has_its_own_thread_and_the_gradients_of_the_cpu(sim):
    model, x, threads = torch.nn.Linear(4, 3), torch.randn(5, 4), []
    (expected,) = torch.autograd.grad(model(x).softmax(1)[:, 0].sum(), model.weight)
    model.to("sim").weight.register_hook(lambda _: threads.append(threading.current_thread()))
    model(x.to("sim")).softmax(1)[:, 0].sum().backward()
    assert torch.allclose(model.weight.grad.cpu(), expected)
    assert threads != [threading.current_thread()]


@on_device
def test_a_wait_fails_under_capture_and_after_an_error(sim):
    value = torch.ones((), device="sim")
    with pytest.raises(RuntimeError, match="capture"), sim.graph_capture():
        value.item()
    sim.counters.has_failed = True
    with pytest.raises(RuntimeError, match="assertion"):
        value.cpu()
