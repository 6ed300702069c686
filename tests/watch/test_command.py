import json
import math
import signal
import sys

import networkx
import pytest

import dotgrad
from dotgrad.model.run import Series
from tests.producer.test_distributed import run_two_ranks
from tests.support import ROOT, cli

SCRIPT = """\
import os, sys, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for step in range(1, 13):
        optimizer.zero_grad()
        out = model(torch.randn(5, 4)).square() * (str(step) not in sys.argv[1:])
        out.sqrt().sum().backward()
        optimizer.step()
        {each_step}
{handler}:
    print("saved")
print("finished")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(each_step="pass", handler="except ImportError"):
        (tmp_path / "train.py").write_text(SCRIPT.format(each_step=each_step, handler=handler))
        return "train.py"

    return write


def test_a_script_that_never_trains_is_an_error(tmp_path):
    (tmp_path / "idle.py").write_text("print('done')")
    result = cli("watch", tmp_path / "idle.py")
    assert result.exit_code == 2
    assert "error: no backward call was seen" in result.stderr


def test_a_clean_run_says_how_many_steps_were_seen(script):
    result = cli("watch", script())
    assert (result.exit_code, result.stdout) == (0, "finished\n")
    assert "no findings in 12 steps" in result.stderr
    result = cli("watch", "--steps", 5, "-m", "train")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "no findings in 5 steps; the run was watched no further" in result.stderr
    assert cli("record", "-o", "step.json", "-m", "train").exit_code == 0
    assert "the other steps were not seen" in cli("check", "step.json").stdout


@pytest.mark.parametrize("name", ["run.json", "run.dot"])
def test_the_stored_run_gives_the_same_findings(script, name, tmp_path):
    result = cli("watch", "-o", name, script(), 10)
    assert (result.exit_code, result.stdout) == (1, "finished\n")
    assert result.stderr.count("error[non-finite] Sqrt, step 10 (train.py:8)") == 1
    checked = cli("check", name, "-f", "json")
    (finding,) = json.loads(checked.stdout)["findings"]
    assert (checked.exit_code, finding["step"], finding["source"]) == (1, 10, "train.py:8")
    assert cli("check", name, "--ignore", "non-finite").exit_code == 0
    data = json.loads(cli("convert", name, "-f", "json").stdout)
    graph = networkx.node_link_graph(data, edges="edges")
    assert (data["version"], graph.nodes[finding["nodes"][0]]["op"]) == (2, "SqrtBackward0")
    assert data["graph"]["run"]["gradients"]["0"][9] == [10, None]


def test_the_script_is_stopped_only_on_request(script):
    result = cli("watch", script(), 10)
    assert (result.exit_code, result.stdout) == (1, "finished\n")
    result = cli("watch", "--stop-on", "error", script("print(step)"), 3)
    assert (result.exit_code, result.stdout) == (1, "1\n2\n")
    assert "1 error in 3 steps; the run was stopped at a finding" in result.stderr
    result = cli("watch", "--steps", 2, "--continue", script(), 10)
    assert (result.exit_code, result.stdout) == (0, "finished\n")


def test_another_exception_keeps_its_traceback_and_leaves_the_file(script):
    result = cli("watch", "-o", "run.json", script("assert step < 2, 'own /data/net.pt'"))
    assert result.exit_code == 2
    assert 'train.py", line 10, in <module>' in result.stderr
    assert "dotgrad/" not in result.stderr
    run = dotgrad.read("run.json").run
    assert (run.script, run.ending) == ("train.py", "ended in AssertionError")
    assert (run.error, run.error_source) == ("AssertionError: own net.pt", "train.py:10")


def test_sigterm_leaves_the_file(script, monkeypatch):
    ends = []
    monkeypatch.setattr(
        signal, "raise_signal", lambda number: ends.append(dotgrad.read("run.json").run)
    )
    cli("watch", "-o", "run.json", script("if step == 7: os.kill(os.getpid(), 15)"))
    assert [(run.steps, run.ending) for run in ends] == [(7, "was ended by SIGTERM")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.py"], "no such script"),
        (["-m", "gone"], "no such module"),
        (["-o", "run.svg", "train.py"], ".json, .dot or .html"),
        (["-o", "gone/run.json", "train.py"], "folder does not exist"),
        (["--ignore", "gone", "train.py"], "no rule 'gone'"),
    ],
)
def test_trouble_is_told_before_the_script_runs(script, arguments, message):
    script()
    result = cli("watch", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_thinning_keeps_the_ends_of_the_range_and_what_is_not_finite():
    values = {step: math.sin(step) for step in range(1, 20_001)} | {77: -5, 9_001: math.nan}
    points = Series(values.items()).points
    assert len(points) <= 256
    assert {(77, -5), (9_001, math.inf)} <= set(points)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks(tmp_path):
    run_two_ranks(tmp_path, ROOT / "tests/watch/two_ranks.py")
    for rank in "01":
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == {
            "ddp": [],
            "ddp_with_own_parameters": [],
            "fsdp": [],
            "fsdp1": [],
            "pipeline": [],
            "fsdp_never_cleared": ["stale-gradient"],
            "past_the_wrapper": ["out-of-sync"],
            "unused": ["backward-failed"],
        }
