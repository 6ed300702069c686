import pytest

import dotgrad
from tests.support import ROOT, cli, need_module

torch = need_module("torch")

MODEL = """
import os, sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = (nn.Linear(4, 4) for _ in range(3))
    def forward(self, x, right=False):
        return self.right(self.body(x)).tanh() if right else self.left(self.body(x))

x = torch.randn(2, 4)
"""
TRAIN = """
if __name__ == "__main__":
    net, criterion = Net(), nn.MSELoss()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(int(sys.argv[2])):
        with torch.no_grad():
            net(x, right=True)
        try:
            criterion(net(x, right=step == 19), x).backward()
        except Exception:
            pass
        optimizer.step()
        print("step", step)
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *options, steps=3):
        (tmp_path / "train.py").write_text(MODEL + text)
        return cli("record", "-o", "out.json", *options, "train.py", "--steps", steps)

    return run


def modules(graph):
    return [node.module for node in graph.nodes if node.op not in (None, "TBackward0")]


def unused(graph):
    return {node.module for node in graph.nodes if node.status == "unused"}


def test_records_the_first_loss_and_stops(record):
    backward = torch.Tensor.backward
    result = record(TRAIN)
    assert (result.exit_code, result.stdout) == (0, ""), result.stderr
    graph = dotgrad.read("out.json")
    assert modules(graph) == ["body", "left", "criterion"]
    assert unused(graph) == {"right"}
    assert {node.call for node in graph.nodes} == {None}
    assert torch.Tensor.backward is backward


def test_a_later_step_and_going_on(record):
    result = record(TRAIN, "--step", 20, "--continue", steps=22)
    assert result.stdout.endswith("step 21\n")
    graph = dotgrad.read("out.json")
    assert modules(graph) == ["body", "right", "", "criterion"]
    assert unused(graph) == {"left"}


def test_several_models_and_loose_tensors_take_their_variables_names(record, tmp_path):
    script = """
maker, judge, scale = Net(), torch.compile(Net()), torch.ones(1, requires_grad=True)
fake = maker(x)
judge(fake.detach()).sum().backward()
os.chdir("..")
torch.autograd.backward([(judge(fake) * scale).sum()])
"""
    assert record(script, "--step", 2).exit_code == 0
    graph = dotgrad.read(tmp_path / "out.json")
    assert modules(graph)[:4] == ["maker.body", "maker.left", "judge.body", "judge.left"]
    assert "scale" in {node.name for node in graph.nodes}


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("sum(p.norm().item() for p in net.parameters()), loss.item()", "unused"),
        ("torch.stack([(p**2).sum() for p in net.parameters()]).sum().detach()", "unused"),
        ("[p.abs().max() > 1 for p in net.parameters()]", "unused"),
        ("nn.functional.linear(x, net.right.weight, net.right.bias).sum().item()", "detached"),
        ("net.right(x).detach()", "detached"),
    ],
)
def test_logging_a_parameter_is_no_use_of_it(record, line, status):
    record(f"net = Net()\nloss = net(x).sum()\n{line}\nloss.backward()")
    graph = dotgrad.read("out.json")
    assert {(node.module, node.status) for node in graph.nodes if node.status} == {
        ("right", status)
    }


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("images = x.requires_grad_(); loss = net(images).sum()", 60),
        ("loss = net(x).sum() + x.clone().requires_grad_().sum()", 60),
        ("w = [torch.ones(3, requires_grad=True)]; loss = net(x).sum() * w[0].sum()", 63),
        ("z = x.clone().requires_grad_(); sgd = torch.optim.SGD([z], 1); loss = net(z).sum()", 68),
    ],
)
def test_a_plain_leaf_is_a_parameter_only_if_something_keeps_it_as_one(record, line, count):
    record(f"net = Net()\n{line}\nloss.backward()")
    assert dotgrad.read("out.json").parameter_count() == count


def test_a_model_that_is_called_only_in_parts(record):
    record("net = Net()\nnet.left(net.body(x)).sum().backward()")
    graph = dotgrad.read("out.json")
    assert (graph.title, modules(graph), unused(graph)) == ("Net", ["body", "left", ""], {"right"})


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("", [], "ended after 0 backward calls"),
        (TRAIN, ["--step", 9], "ended after 3 backward calls; lower --step"),
        ("sys.exit(4)", [], "status 4"),
        ("1 / 0", [], "line 13, in <module>"),
        ("Net()(x).detach().sum().backward()", [], "no grad_fn"),
        (TRAIN, ["-o", "missing/out.json"], "does not exist"),
    ],
)
def test_trouble_names_its_cause(record, script, options, message):
    result = record(script, *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_ranks_may_not_share_a_file(record, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "put {rank} in its name" in record(TRAIN).stderr


CUT_OFF = """
scorer, head, teacher = nn.Linear(4, 1), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
state = torch.zeros(4)
for step in range(3):
    batch = torch.stack([row * 2 for row in torch.randn(8, 4)])
    keep = scorer(input=batch).squeeze(1).topk(3).indices
    state = head(batch[keep] + state.detach())
    (state - teacher(batch)[:3]).mul(0.5).sum().backward()
"""


def test_a_step_has_its_own_flow_and_the_modules_that_are_cut_off(record):
    record(CUT_OFF, "--step", 3)
    graph = dotgrad.read("out.json")
    assert sorted(node.op for node in graph.nodes if node.kind == "forward") == [
        f"aten::{op}" for op in ("add", "index", "linear", "linear", "slice", "squeeze", "topk")
    ]
    inputs = [node for node in graph.nodes if node.role == "input"]
    assert {node.name: node.shape for node in inputs} == {"input": (8, 4), None: (3, 4)}
    (finding,) = dotgrad.check(graph, ignore="frozen").findings
    assert (finding.rule, finding.where) == ("detached", "scorer")
    assert "topk(), of which only the indices are used" in finding.text
    released = dotgrad.read(ROOT / "tests" / "producer" / "baselines" / "cut-off.json")
    assert dotgrad.diff(released, graph).changes == dotgrad.diff(graph, released).changes == []
