import cProfile
import linecache
import math
import pstats
import runpy
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dotgrad
from dotgrad.producer.watch.judge import RunJudge
from tests.support import SHARED, shared
from tests.watch import faulty, healthy, language, runs, twins

pytestmark = pytest.mark.filterwarnings("ignore")  # torch warns of some of the faults.


def cases_in(module):
    return [(one, *one.expected) for one in vars(module).values() if hasattr(one, "expected")]


def watched(function, **options):
    torch.manual_seed(0)
    with suppress(RuntimeError), dotgrad.watch(**options) as run:
        function()
    return run


def assert_reports(run, rule, words):
    found = [one for one in dotgrad.check(run).findings if one.severity != "info"]
    assert [one.rule for one in found] == ([rule] if rule else [])
    assert rule or run.run.ending is None
    for finding in found:
        told = f"{finding.where}{finding.when} {finding.text}"
        assert None not in (finding.source, finding.step)
        assert [word for word in words if word not in told] == []


@pytest.mark.parametrize(
    "case",
    [*cases_in(faulty), *cases_in(healthy), *language.CASES, *twins.CASES],
    ids=lambda case: case[0].__name__,
)
def test_each_fault_is_named_once_and_healthy_runs_are_quiet(case):
    function, rule, words = case
    assert_reports(watched(function), rule, words)


@pytest.mark.parametrize(
    "name",
    sorted(
        f"{folder}/{path.name}"
        for folder in ("scripts", "cases/training")
        for path in SHARED.glob(f"{folder}/*.py")
    ),
)
def test_third_party_scripts(name):
    path = shared(name)
    code = path.read_text(encoding="utf-8")
    if "peft" in code and not find_spec("peft"):
        pytest.skip("needs peft")
    rule, *words = code.splitlines()[0].split()[2:]
    run = watched(lambda: runpy.run_path(str(path), run_name="__main__"))
    assert_reports(run, None if rule == "nothing" else rule.split("|")[0], words)


def test_a_finding_that_later_steps_disprove_is_withdrawn(capsys):
    def two_phases():
        model = torch.nn.ModuleList([runs.mlp(8, 8), runs.mlp()])

        def loss_at(step):
            hidden = model[0](runs.data()[0])
            return model[1](hidden if step > 130 else hidden.detach()).square().mean()

        runs.train(model, loss_at, 133)

    run = watched(two_phases)
    assert "warning[detached]" in capsys.readouterr().err
    assert dotgrad.check(run).findings == []
    assert "disproved 1" in run.caveats[-1]


def test_the_block_runs_to_its_end_unless_a_stop_is_asked_for():
    whole = watched(faulty.root_of_zero)
    assert (whole.run.steps, len(whole.run.findings), whole.run.ending) == (10, 1, None)
    message = r"error\[non-finite\] Sqrt, step 9"
    with pytest.raises(dotgrad.DotgradError, match=message), dotgrad.watch(stop_on="error") as run:
        faulty.root_of_zero()
    assert run.run.steps == runs.LATE
    ignored = dotgrad.check(watched(faulty.root_of_zero, stop_on="info", ignore="non-finite"))
    assert ignored.summary.startswith("no findings in 10 steps; 1 ignored")


def test_a_stop_on_errors_passes_over_warnings():
    assert watched(faulty.never_cleared, stop_on="error").run.steps == 5
    with (
        pytest.raises(dotgrad.DotgradError, match="stale"),
        dotgrad.watch(stop_on="warning") as run,
    ):
        faulty.never_cleared()
    assert run.run.steps == 3


@pytest.mark.parametrize(
    ("bad_loss", "where", "words"),
    [
        (lambda out: (out * 0).sqrt().sum(), "Sqrt", "skipped the update"),
        (lambda out: -(out - 99).log().mean(), "Log", "reached no .grad"),
        (lambda out: F.cross_entropy(out, torch.full((12,), -100)), "NLLLoss", "all ignored"),
        (
            lambda out: out.masked_fill(out < 99, -math.inf).softmax(1).nan_to_num().sum(),
            "Softmax",
            "row",
        ),
    ],
)
def test_a_nan_that_reaches_no_weight_is_info_with_a_count(bad_loss, where, words):
    def train():
        model = runs.mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, 21):
            optimizer.zero_grad()
            out = model(runs.data()[0])
            (bad_loss(out) if step in (2, 14, 15) else out.square().mean()).backward()
            if all(one.grad.isfinite().all() for one in model.parameters()):
                optimizer.step()

    (finding,) = watched(train).run.findings
    assert (finding.severity, finding.where, finding.step) == ("info", where, 2)
    assert "In 3 of 20 steps" in finding.text
    assert words in finding.text


@pytest.mark.parametrize(
    "function",
    [
        healthy.loss_scaler,
        healthy.fused_optimizer_that_skips_by_itself,
        healthy.kernel_that_overwrites_what_it_saved,
        healthy.master_weights,
    ],
)
def test_these_tricks_are_not_even_info(function):
    assert watched(function).run.findings == []


def test_graphs_that_differ_only_in_length_are_measured_twice(monkeypatch):
    measured = []
    monkeypatch.setattr(RunJudge, "add_graph", lambda _, step: measured.append(step.number))
    watched(healthy.episodes_of_any_length)
    assert measured == [1, 2]


def test_a_model_that_trains_rarely_is_followed_too():
    assert "g.0" in watched(healthy.wgan).run.gradients


def test_old_torch_is_refused_before_anything_runs(monkeypatch):
    monkeypatch.setattr(torch._C._autograd, "SavedTensor", object)
    with pytest.raises(dotgrad.DotgradError, match=r"2\.10 or later"), dotgrad.watch():
        pytest.fail("the block ran")
    with pytest.raises(dotgrad.DotgradError, match=r"2\.10 or later"):
        dotgrad.capture(runs.mlp(), runs.data()[0], grads=True)


def test_a_block_without_a_backward_call_is_no_all_clear():
    with pytest.raises(dotgrad.DotgradError, match="no backward call"), dotgrad.watch():
        runs.mlp()(runs.data()[0])


@pytest.mark.parametrize(
    ("model", "loss", "rule"),
    [
        (runs.mlp(8, 1), lambda out: (out - torch.ones(12)).square().mean(), "broadcast"),
        (runs.mlp(), lambda out: out.mean() + out.detach().square().mean(), "constant-term"),
        (runs.mlp(8, 3, torch.nn.Softmax(0)), None, "batch-mixing"),
    ],
)
def test_rules_that_need_one_graph_work_on_an_export(model, loss, rule):
    graph = dotgrad.capture(model, runs.data()[0], grads=True, loss=loss)
    assert rule in [one.rule for one in dotgrad.check(graph).findings if one.severity != "info"]


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"mask": 2}, "target-leak"),
        ({"mask": 2, "wrap": partial(checkpoint, use_reentrant=False)}, "target-leak"),
        ({"mask": 2, "wrap": partial(checkpoint, use_reentrant=True)}, "target-leak"),
        ({"wrap": partial(checkpoint, use_reentrant=True)}, None),
    ],
)
def test_an_export_checks_what_a_script_cannot_have_probed(options, rule):
    model, text = language.Decoder(**options), language.text()

    def loss(scores):
        return language.entropy(scores, text[:, 1:])

    run = watched(lambda: runs.train(model, lambda step: loss(model(text[:, :-1])), 2))
    reasons = [skip.reason for skip in run.run.skipped if "target-leak" in skip.rules]
    assert ["export FILE.py:Decoder --grads" in one for one in reasons] == [True] * (
        "wrap" in options
    )
    checkup = dotgrad.check(dotgrad.capture(model, text[:, :-1], grads=True, loss=loss))
    assert [one.rule for one in checkup.findings] == [rule] * bool(rule)
    assert checkup.skipped == []


def test_labels_that_could_not_be_probed_are_listed_as_not_checked():
    model, text = language.Decoder(wrap=partial(checkpoint, use_reentrant=False)), language.text()
    run = watched(lambda: runs.train(model, lambda step: language.entropy(model(text), text), 2))
    assert any("label-shift" in skip.rules for skip in run.run.skipped)


def test_a_model_that_is_frozen_only_in_turn_is_not_called_frozen():
    def train():
        models = nn.ModuleList([runs.mlp(8, 8), runs.mlp()])

        def loss_at(step):
            models[1].requires_grad_(step % 2 == 0)
            return models[1](models[0](runs.data()[0])).square().mean()

        runs.train(models, loss_at)

    assert watched(train).run.findings == []


def test_only_the_experts_of_a_router_may_go_unused():
    def train():
        model = nn.ModuleList([runs.mlp(), runs.mlp()])
        runs.train(
            model, lambda step: model[0](runs.data()[0])[torch.arange(3), torch.arange(3)].sum()
        )

    assert [(one.rule, one.severity) for one in watched(train).run.findings] == [
        ("unused", "warning")
    ]
    assert [(one.rule, one.severity) for one in watched(healthy.sparse_experts).run.findings] == [
        ("unused", "info")
    ]


@pytest.mark.parametrize("size", [0.5, 1e25])
def test_the_history_has_the_true_values_without_a_scalers_factor(size):
    def train():
        model, scaler = nn.ModuleList([nn.Linear(2, 1, bias=False)]), torch.amp.GradScaler("cpu")
        nn.init.constant_(model[0].weight, 1.5)
        runs.train(
            model,
            lambda step: scaler.scale(model[0](torch.tensor([size, size]))),
            4,
            torch.optim.SGD(model.parameters(), 0),
        )

    run = watched(train).run
    (losses,), (gradients,) = run.losses.values(), run.gradients.values()
    assert losses == [(step, pytest.approx(3 * size)) for step in range(1, 5)]
    assert gradients == [(step, pytest.approx(size)) for step in range(1, 5)]


def test_new_models_in_every_step_are_traced_ever_more_rarely(monkeypatch):
    measured, models = [], []
    monkeypatch.setattr(RunJudge, "add_graph", lambda _, step: measured.append(step.number))
    with dotgrad.watch():
        for _ in range(80):
            models.append(nn.Linear(8, 3))
            runs.cross_entropy(models[-1]).backward()
    assert 0 < len([step for step in measured if step > 40]) <= 7


def code_of(finding):
    return linecache.getline(__file__, int(finding.source.rpartition(":")[2])).strip()


def test_eval_mode_names_the_call_that_ran_on_this_model():
    class Net(torch.nn.Sequential):
        def train(self, mode=True):
            return super().train(mode)

    def script():
        model, teacher = Net(runs.mlp(8, 3, torch.nn.Dropout())), runs.mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(2):
            runs.train(model, lambda step: runs.cross_entropy(model), 4, optimizer)
            if epoch:
                model.train(False)
            torch.nn.ModuleList([model]).train()
            model.eval()
            teacher.eval()

    before = torch.nn.Module.train
    (finding,) = watched(script).run.findings
    assert (finding.rule, code_of(finding)) == ("eval-mode", "model.eval()")
    assert torch.nn.Module.train is before


def test_growing_graph_names_the_op_that_keeps_the_graphs():
    def script():
        model, total = runs.mlp(), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(20):
            optimizer.zero_grad()
            loss = runs.cross_entropy(model)
            total = loss + total
            loss.backward()
            optimizer.step()
        total = total / 20

    (finding,) = watched(script).run.findings
    assert (finding.rule, code_of(finding)) == ("growing-graph", "total = loss + total")


def test_constant_terms_take_work_in_proportion_to_their_number():
    def calls_for(count):
        def loss(out):
            total, hidden = out.mean(), out
            for _ in range(count):
                hidden = hidden.tanh()
                total = total + hidden.detach().mean()
            return total

        graph, profile = dotgrad.capture(runs.mlp(), runs.data()[0], loss=loss), cProfile.Profile()
        assert [one.rule for one in profile.runcall(dotgrad.check, graph).findings] == [
            "constant-term"
        ]
        return pstats.Stats(profile).total_calls

    assert calls_for(400) < 5 * calls_for(100)
