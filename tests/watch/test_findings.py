import runpy
from contextlib import suppress
from importlib.util import find_spec

import pytest
import torch

import dotgrad
from tests.support import SHARED, shared
from tests.watch import faulty, healthy, runs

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
    "case", [*cases_in(faulty), *cases_in(healthy)], ids=lambda case: case[0].__name__
)
def test_each_fault_is_named_once_and_healthy_runs_are_quiet(case):
    function, rule, words = case
    assert_reports(watched(function), rule, words)


@pytest.mark.parametrize("name", sorted(path.name for path in SHARED.glob("scripts/*.py")))
def test_third_party_scripts(name):
    path = shared(f"scripts/{name}")
    code = path.read_text(encoding="utf-8")
    if "peft" in code and not find_spec("peft"):
        pytest.skip("needs peft")
    rule, *words = code.splitlines()[0].split()[2:]
    run = watched(lambda: runpy.run_path(str(path), run_name="__main__"))
    assert_reports(run, None if rule == "nothing" else rule, words)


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


def test_an_error_ends_the_block_unless_it_is_ignored_or_the_run_kept_going():
    assert watched(faulty.root_of_zero).run.steps == runs.LATE
    kept = watched(faulty.root_of_zero, keep_running=True)
    assert (kept.run.steps, len(kept.run.findings)) == (10, 1)
    ignored = dotgrad.check(watched(faulty.root_of_zero, ignore="non-finite"))
    assert ignored.summary.startswith("no findings in 10 steps; 1 ignored")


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
