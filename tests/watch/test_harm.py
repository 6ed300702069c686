"""A watched run is the run that it would have been."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import dotgrad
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


def test_compiled_code_stays_compiled_and_is_compiled_once():
    graphs, calls = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *inputs: (calls.append(None), graph(*inputs))[1]

    torch._dynamo.reset()
    model = torch.compile(runs.mlp(), backend=backend)
    with dotgrad.watch() as run:
        runs.train(model, lambda step: runs.cross_entropy(model))
    assert (len(graphs), len(calls)) == (1, 10)
    assert any("compiled code" in caveat for caveat in run.caveats)


def test_compiled_code_may_switch_modes_without_a_graph_break():
    torch._dynamo.reset()
    model = runs.mlp(8, 3, nn.Dropout())

    @torch.compile(backend="eager", fullgraph=True)
    def loss(x):
        model.eval()
        target = model(x).detach()
        model.train()
        return (model(x) - target).square().mean()

    with dotgrad.watch() as run:
        runs.train(model, lambda step: loss(runs.data()[0]), 3)
    assert (run.run.steps, run.run.ending, model.training) == (3, None, True)


def test_a_nan_is_found_behind_a_compiled_optimizer():
    torch._dynamo.reset()
    model = runs.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with dotgrad.watch() as run:
        runs.train(
            model,
            lambda step: (model(runs.data()[0]).abs() * (step != 5)).sqrt().sum(),
            7,
            optimizer,
        )
    assert [(one.severity, one.where, one.step) for one in run.run.findings] == [
        ("error", "Sqrt", 5)
    ]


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


@pytest.mark.parametrize(
    "broken",
    [
        "capture.trace.Trace._note_use",  # After a torch call.
        "capture.cuts.CutDetector.before",  # Before one.
        "capture.flow.DataFlow.enter",  # In a module's hook.
        "watch.parameters.Parameters.register",
        "measure.meter.GradientMeter._before",  # In the backward pass.
        "measure.non_finite.NanFinder.keep_wiring",
        "watch.session.Update",
        "watch.rules.Erased.on_step",
        "watch.rules.NoGradient.review",
    ],
)
def test_a_bug_of_dotgrad_ends_the_watching_and_not_the_training(broken, monkeypatch, caplog):
    alone = state_after(healthy.cnn, monkeypatch)
    monkeypatch.setattr(f"dotgrad.producer.{broken}", None)
    with dotgrad.watch() as run:
        watched = state_after(healthy.cnn, monkeypatch)
    assert all(map(torch.equal, watched, alone))
    (message,) = caplog.messages
    assert "dotgrad has a bug" in message
    assert "was not watched to its end" in dotgrad.check(run).summary


def test_the_scripts_own_errors_pass_as_they_are(caplog):
    def fail(_gradient):
        raise KeyError("own")

    with dotgrad.watch():
        model = runs.mlp()
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(2, 5))
        with model[0].bias.register_hook(fail), pytest.raises(KeyError, match="own"):
            runs.cross_entropy(model).backward()
        runs.train(model, lambda step: runs.cross_entropy(model))
    assert caplog.messages == []


def test_what_the_script_replaces_is_freed_at_once():
    """Also in the traced steps, and without the garbage collector."""
    model, freed = nn.Linear(8, 3), []
    gc.disable()
    try:
        with dotgrad.watch():
            for _ in range(4):
                kept = torch.ones(3)
                runs.cross_entropy(model).backward()
                old = weakref.ref(kept)
                del kept
                freed.append(old() is None)
    finally:
        gc.enable()
    assert freed == [True] * 4


def test_a_parameter_that_is_replaced_is_not_taken_for_its_successor():
    model = runs.mlp()
    with dotgrad.watch() as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        runs.train(model, lambda step: runs.cross_entropy(model), 3, optimizer)
        model[2].weight = nn.Parameter(torch.randn(3, 16))
        runs.train(model, lambda step: runs.cross_entropy(model), 6, optimizer)
    assert [(one.rule, one.where) for one in run.run.findings] == [("not-optimized", "2.weight")]
    assert len(run.run.gradients["2"]) == 9


def test_a_new_parameter_in_an_old_ones_place_is_no_update_of_it():
    model = runs.mlp()
    with dotgrad.watch() as run:
        optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
        runs.train(model, lambda step: runs.cross_entropy(model), 8, optimizer)
        model[2].weight = nn.Parameter(torch.randn(3, 16))
    (finding,) = [one for one in run.run.findings if one.rule == "not-optimized"]
    assert "2.weight" in finding.text


def test_the_scripts_own_count_of_flops_is_unchanged():
    def flops():
        model = runs.mlp(8, 3, nn.Softmax(1))
        with FlopCounterMode(display=False) as counter:
            runs.train(model, lambda step: runs.cross_entropy(model), 3)
        return counter.get_total_flops()

    with dotgrad.watch():
        watched = flops()
    assert watched == flops()


def test_a_dispatch_mode_sees_only_the_scripts_own_ops():
    def ops():
        model, seen = runs.mlp(), []

        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(func)
                return func(*args, **kwargs or {})

        with Log():
            runs.train(model, lambda step: runs.cross_entropy(model).sqrt(), 5)
        return seen

    with dotgrad.watch():
        watched = ops()
    assert watched == ops()


@pytest.mark.parametrize("without_values", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_backward_pass_without_values_is_no_step(without_values, caplog):
    with dotgrad.watch() as run:
        with without_values():
            runs.mlp()(torch.ones(2, 8)).sum().backward()
        model = runs.mlp()
        runs.train(model, lambda step: runs.cross_entropy(model), 3)
    assert (run.run.steps, run.run.ending, run.run.findings, caplog.messages) == (3, None, [], [])
