"""What watching costs an accelerator, and what it still finds there."""

import gc
import logging
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dotgrad
from tests.accelerator import on_device
from tests.watch import faulty, healthy, language, runs
from tests.watch.test_findings import assert_reports, watched


class Block(nn.Module):
    """Its norm is written by hand, so it has ops whose derivative can be infinite."""

    def __init__(self, width, reentrant):
        super().__init__()
        self.gain, self.reentrant = nn.Parameter(torch.ones(width)), reentrant
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, h):
        normed = h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gain
        return h + (
            checkpoint(self.mlp, normed, use_reentrant=True) if self.reentrant else self.mlp(normed)
        )


def steps_of(width=16, depth=4, batch=4, words=16, dtype=torch.float32, reentrant=False):
    """Trains a language model, and yields after each step."""
    torch.manual_seed(0)
    blocks = [Block(width, reentrant) for _ in range(depth)]
    model = nn.Sequential(nn.Embedding(words, width), *blocks, nn.Linear(width, words))
    optimizer = torch.optim.SGD(model.to("sim", dtype).parameters(), 0.1, foreach=True)
    while True:
        text = torch.randint(words, (batch, 9)).to("sim")
        F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def take(steps, count):
    for _ in range(count):
        next(steps)


@on_device
def test_a_steady_step_adds_few_kernels_and_waits(sim):
    def cost():
        steps = steps_of()
        take(steps, 20)
        sim.counters.kernels = sim.counters.waits = 0
        take(steps, 60)
        return sim.counters.kernels, sim.counters.waits

    plain_kernels, plain_waits = cost()
    with dotgrad.watch() as run:
        kernels, waits = cost()
    assert kernels <= 1.05 * plain_kernels
    assert 0 < waits - plain_waits <= 6
    assert [len(points) for points in run.run.losses.values()] == [80]


@pytest.mark.parametrize(
    "sizes",
    [
        {"width": 128, "depth": 1, "words": 2048},
        {"width": 32, "depth": 1, "batch": 64, "words": 1024, "dtype": torch.bfloat16},
        {"width": 128, "depth": 4, "batch": 32, "reentrant": True},
        {"width": 64, "depth": 2, "batch": 256},
    ],
    ids=["weights", "logits", "checkpoints", "activations"],
)
@on_device
def test_the_peak_of_memory_stays(sim, sizes):
    def peak():
        gc.collect()
        sim.counters.peak_bytes = sim.counters.bytes
        take(steps_of(**sizes), 5)
        return sim.counters.peak_bytes

    gc.disable()  # Whatever a cycle holds then counts.
    plain = peak()
    with dotgrad.watch() as run:
        assert peak() <= 1.03 * plain
    assert run.run.ending is None


@pytest.mark.parametrize("warm_up", [0, 1, 11])
@on_device
def test_a_captured_step_gets_no_kernel_and_no_wait(sim, warm_up):
    def captured_kernels():
        steps = steps_of()
        take(steps, warm_up)
        sim.counters.kernels = 0
        with sim.graph_capture():
            take(steps, 1)
        return sim.counters.kernels

    plain = captured_kernels()
    with dotgrad.watch() as run:
        assert captured_kernels() == plain
    assert (run.run.findings, run.run.ending) == ([], None)
    assert "captured" in run.caveats[-1]


@on_device
def test_backward_stays_on_the_devices_thread(sim):
    threads = set()
    with dotgrad.watch():
        x = torch.ones(3, device="sim", requires_grad=True)
        x.register_hook(lambda _: threads.add(threading.current_thread()))
        (slope,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("step", [1, 7])
@on_device
def test_a_failed_kernel_is_the_scripts_error(sim, step):
    with (
        mock.patch.object(logging.getLogger("dotgrad"), "error") as say,
        dotgrad.watch() as run,
    ):
        steps = steps_of()
        take(steps, step - 1)
        sim.counters.has_failed = True
        take(steps, 20)
    ((message,),) = [call.args for call in say.call_args_list]
    assert "the script's work on the device has failed" in message
    assert "a kernel failed an assertion" in message
    assert run.run.findings == []


@on_device
def test_findings_are_those_of_the_cpu_though_the_numbers_come_later(sim):
    torch.set_default_device("sim")
    for case in (
        faulty.nan_data,
        faulty.nan_target,
        faulty.root_of_zero,
        faulty.masked_row,
        faulty.zero_over_zero,
        faulty.nan_from_a_hook,
        faulty.nan_in_a_micro_batch,
        faulty.nan_that_is_skipped_only_the_first_time,
        faulty.nan_that_an_optimizer_takes_inside_backward,
        faulty.every_step_is_skipped,
        faulty.never_cleared,
        faulty.zeroed_before_the_step,
        faulty.rate_of_zero,
        faulty.head_replaced_after_the_optimizer,
        faulty.left_in_evaluation_mode,
        faulty.softmax_over_the_batch,
        *(case[0] for case in language.CASES[:3]),
        healthy.wgan,
        healthy.by_hand,
        healthy.master_weights,
        healthy.nan_that_is_mended_in_every_step,
        healthy.optimizer_in_backward,
    ):
        gc.collect()  # Earlier models would take the memory that the probe needs.
        try:
            assert_reports(watched(case), *case.expected)
        except AssertionError as error:
            raise AssertionError(case.__name__) from error


@on_device
def test_a_gradient_whose_square_overflows_is_still_finite(sim):
    with dotgrad.watch() as run:
        weight = nn.Parameter(torch.ones(4, device="sim"))
        for step in range(1, 13):
            weight.grad = None
            (weight * (1e25 if step == runs.LATE else 1)).sum().backward()
            weight.data -= 1
    assert run.run.findings == []
    (sizes,) = run.run.gradients.values()
    assert 1e24 < dict(sizes)[runs.LATE] <= 1e25


@on_device
def test_a_stop_comes_at_the_step_of_the_finding(sim):
    torch.set_default_device("sim")
    with pytest.raises(dotgrad.DotgradError), dotgrad.watch(stop_on="error") as run:
        faulty.root_of_zero()
    assert run.run.steps == runs.LATE


@on_device
def test_the_history_is_that_of_the_cpu(sim):
    def history(device):
        torch.manual_seed(0)
        model, rate = runs.mlp().to(device), torch.tensor(0.1, device=device)
        with dotgrad.watch() as run:
            optimizer = torch.optim.SGD(model.parameters(), rate)
            runs.train(model, lambda step: -model(runs.data()[0].to(device)).mean(), 15, optimizer)
        series = (*run.run.losses.values(), *run.run.gradients.values())
        return [number for points in series for point in points for number in point]

    assert history("sim") == pytest.approx(history("cpu"), rel=1e-3)


@on_device
def test_measured_gradients_are_those_of_the_cpu(sim):
    model, x = runs.mlp(), runs.data()[0]
    graphs = [
        dotgrad.capture(model.to(device), x.to(device), grads=True) for device in ("cpu", "sim")
    ]
    on_cpu, on_sim = (
        [number for node in graph.nodes if node.grad for number in (node.grad.norm, *node.grad[3:])]
        for graph in graphs
    )
    assert on_sim == pytest.approx(on_cpu, rel=1e-5)
