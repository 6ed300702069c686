"""A script does under `record --continue` what it does alone."""

import contextlib
import io
import random
import runpy
import warnings

import pytest

import dotgrad
from tests.support import cli, need_module

torch = need_module("torch")

SETUP = """
import contextlib, random, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

class Call(nn.Module):
    def __init__(self, how, *layers):
        super().__init__()
        self.how, self.layers = how, nn.Sequential(*layers)
    def forward(self, x):
        return self.how(self.layers, x)

def block():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(0.2))

def saving(reentrant):
    return lambda layers, x: checkpoint(layers, x, use_reentrant=reentrant)

def report(*models):
    for model in models:
        print([None if p.grad is None else p.grad.tolist() for p in model.parameters()])
        print([b.tolist() for b in model.buffers()], random.random(), torch.rand(1).item())

torch.manual_seed(0)
random.seed(0)
"""
LAYERS = [
    "block()",
    "nn.BatchNorm1d(4)",
    "nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))",
    "Call(saving(False), block(), nn.BatchNorm1d(4))",
    "Call(saving(True), block())",
    "Call(lambda layers, x: x + layers(layers(x)), block())",
    "Call(lambda layers, x: layers(x) if random.random() < 0.5 else x, block())",
    "Call(lambda layers, x: x + layers(x).detach(), block())",
    "nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))",
]
CONTEXTS = [
    "contextlib.nullcontext()",
    "torch.device('cpu')",
    "torch.autograd.graph.save_on_cpu()",
    "torch.overrides.BaseTorchFunctionMode()",
]
BACKWARDS = [
    "loss.backward()",
    "torch.autograd.backward(tensors=[loss], grad_tensors=[torch.tensor(2.0)])",
    "loss.backward(retain_graph=True); (loss * 3).backward()",
]
LOOP = """
model = nn.Sequential(nn.Linear(4, 4), {layers})
model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
with {outer}:
    for step in range({steps}):
        with {inner}:
            loss = (model(torch.randn(5, 4)) - 1).square().mean()
            {backward}
        if step % {accumulated} == 0:
            optimizer.step()
            report(model)
            optimizer.zero_grad()
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs a script alone and recorded, asserts that both print the same, and gives the graph."""
    monkeypatch.chdir(tmp_path)

    def run(text, *options):
        (tmp_path / "train.py").write_text(SETUP + text)
        with contextlib.redirect_stdout(io.StringIO()) as alone:
            runpy.run_path("train.py", run_name="__main__")
        result = cli("record", "--continue", "-o", "out.json", *options, "train.py")
        assert result.exit_code == 0, result.stderr
        assert result.stdout == alone.getvalue() != ""
        assert not torch.overrides._get_current_function_mode_stack()
        return dotgrad.read("out.json")

    yield run
    torch._dynamo.reset()


@pytest.mark.parametrize("seed", range(24))
def test_a_recorded_script_prints_the_same_gradients(compare, seed):
    choose = random.Random(seed)
    step = choose.choice([1, 2, 3, 18])  # The last starts tracing in the middle of the script.
    text = LOOP.format(
        layers=", ".join(choose.sample(LAYERS, 3)),
        steps=step + 2,
        outer=choose.choice(CONTEXTS),
        inner=choose.choice(CONTEXTS),
        backward=choose.choice(BACKWARDS),
        accumulated=choose.choice([1, 2]),
    )
    graph = compare(text, "--step", step, *["--grads"] * (seed % 3 > 0))
    assert graph.facts.error is None
    assert all(node.module is not None for node in graph.nodes if node.op)
    # Of the modules that run once, none is taken to run again because a checkpoint repeats it.
    assert {node.call for node in graph.nodes if node.module == "0"} == {None}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_frozen_transformer_keeps_its_fast_path(compare):
    script = """
teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
student, x = block(), torch.randn(2, 3, 4)
with torch.no_grad():
    target = teacher(x, src_key_padding_mask=torch.tensor([[0, 0, 1], [0, 0, 0]]).bool())
F.mse_loss(student(x), target).backward()
report(student)
"""
    graph = compare(script)
    assert {node.status for node in graph.nodes if "teacher" in (node.name or "")} == {"detached"}


compiles = pytest.mark.skipif(
    not hasattr(torch.compiler, "set_stance"), reason="this torch has no compiled control flow"
)


def rules(graph):
    return [finding.rule for finding in dotgrad.check(graph).findings]


@compiles
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_ops_that_compile_themselves_keep_their_gradients(compare):
    script = """
from torch.nn.attention.flex_attention import flex_attention

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.left = nn.Parameter(torch.randn(4, 4)), nn.Linear(16, 16)
    def forward(self, x):
        h = flex_attention(x, x, x, score_mod=lambda s, b, h, i, j: s + self.bias[i, j])
        return torch.cond(h.sum() > -99, lambda h: self.left(h), lambda h: h * 2, (h,))

net = Net()
net(torch.randn(1, 1, 4, 16)).square().sum().backward()
report(net)
"""
    graph = compare(script, "--grads")
    assert rules(graph) == []
    assert all(node.grad.norm > 0 for node in graph.nodes if node.is_parameter)
    (caveat,) = graph.caveats
    line = (SETUP + script).splitlines().index(script.splitlines()[8]) + 1
    assert "shown as one op" in caveat
    assert f"FlexAttentionAutogradOpBackward at train.py:{line}" in caveat
    assert f"CondAutogradOpBackward at train.py:{line + 1}" in caveat


@compiles
def test_a_checkpoint_is_run_again_as_it_first_ran(compare):
    """Each loss is made a step before its backward call, so both ends of the trace cut a graph."""
    script = """
inner = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Tanh()), backend="aot_eager")
model = nn.Sequential(nn.Linear(4, 4), Call(saving(False), inner))
losses = [model(torch.randn(5, 4)).sum()]
for step in range(19):
    losses.append(model(torch.randn(5, 4)).sum())
    losses.pop(0).backward()
report(model)
"""
    graph = compare(script, "--step", 17, "--grads")
    assert rules(graph) == []
    assert "SigmoidBackward0" in {node.op for node in graph.nodes}


@compiles
def test_compiled_code_runs_outside_the_traced_steps(tmp_path, monkeypatch):
    script = """
@torch.compile(backend="eager")
def step(x):
    model(x + int(torch.compiler.is_compiling())).sum().backward()

model = nn.Linear(1, 1)
for _ in range(20):
    step(torch.zeros(1))
    print(int(model.weight.grad), end="")
    model.zero_grad()
"""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SETUP + script)
    result = cli("record", "--continue", "--step", 18, "-o", "out.json", "train.py")
    assert result.stdout == "11" + "0" * 16 + "11", result.stderr


@compiles
def test_a_stance_that_the_script_sets_stays(compare):
    script = """
torch.compiler.set_stance("eager_on_recompile")
block()(torch.ones(4)).sum().backward()
print(torch._dynamo.eval_frame._stance.stance)
torch.compiler.set_stance("default")
"""
    compare(script)


@compiles
def test_from_tensor_declines_a_graph_with_donated_buffers():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4))
    compiled, x = torch.compile(model, backend="aot_eager"), torch.randn(3, 4)
    compiled(x).sum().backward()
    first = model[0].weight.grad.clone()
    loss = compiled(x).sum()
    assert "one op" in dotgrad.from_tensor(loss, model).caveats[0]
    with pytest.raises(dotgrad.DotgradError, match="donated"):
        dotgrad.from_tensor(loss, model, grads=True)
    loss.backward()
    assert model[0].weight.grad.equal(2 * first)


def test_warnings_point_where_they_do_without_dotgrad(tmp_path, monkeypatch):
    script = """
x = torch.randn(3, 4, requires_grad=True)
for _ in range(2):
    F.softmax(x)
    F.softmax(x)
    F.mse_loss(x, x[0])
    torch.tensor(x)
    (x * 2).grad
    nn.Dropout2d()(x)
x.sum().backward()
"""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "train.py"
    path.write_text(SETUP + script)
    places = []
    for run in (lambda: runpy.run_path(str(path)), lambda: cli("record", "-o", "out.dot", path)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            run()
        places.append([(one.filename, one.lineno) for one in caught if one.category is UserWarning])
    assert places[0] == places[1]
    assert [filename for filename, _ in places[1]].count(str(path)) >= 4
