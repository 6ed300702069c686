"""Stored statistics against those of torch's own gradients."""

import base64
import copy
import io
import json
import math

import pytest
from PIL import Image

import dotgrad
from tests.accelerator import on_device
from tests.support import CORPUS, cli, need_module, shared

torch = need_module("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_describes(stored, gradient, rel=1e-5):
    values = gradient.detach().to_dense().double()
    assert stored.shape == tuple(values.shape)
    assert stored.finite
    expected = [
        values.norm(),
        values.square().mean().sqrt(),
        values.abs().max(),
        (values == 0).double().mean(),
    ]
    found = [stored.norm, stored.rms, stored.max_abs, stored.zero_share]
    assert found == pytest.approx([one.item() for one in expected], rel=rel, abs=0)


def by_name(graph):
    return {node.name: node.grad for node in graph.nodes if node.kind == "leaf"}


def loss_of(output):
    return output.float().sin().sum()


def assert_leaves_agree(model, x, loss=loss_of, reference=None):
    stored = by_name(dotgrad.capture(model, x, grads=True, loss=loss))
    reference = reference or copy.deepcopy(model)
    leaves = dict(reference.named_parameters())
    if x.is_floating_point():
        x = leaves["input"] = x.clone().requires_grad_()
    assert stored.keys() == leaves.keys()
    gradients = torch.autograd.grad(loss(reference(x)), [*leaves.values()])
    for name, gradient in zip(leaves, gradients, strict=True):
        assert_describes(stored[name], gradient)


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6))


def test_ops_beside_an_in_place_relu():
    model, x = mlp(), torch.randn(5, 6)
    before = model[0](x)
    after = before.relu()
    last = model[2](after)
    expected = torch.autograd.grad(loss_of(last), [before, after, last])
    graph = dotgrad.capture(model, x, grads=True, loss=loss_of)
    ops = {node.module: node for node in graph.nodes if node.op not in (None, "TBackward0")}
    for module, gradient in zip("012", expected, strict=True):
        assert_describes(ops[module].grad, gradient)
    assert 0 < ops["0"].grad.zero_share < 1
    assert all(node.grad for node in graph.nodes)


def test_shared_weights_get_the_sum_of_their_uses():
    layer = nn.Linear(6, 6)
    assert_leaves_agree(nn.Sequential(layer, nn.Tanh(), layer), torch.randn(5, 6))


def test_sparse_gradients_with_repeated_rows():
    assert_leaves_agree(nn.Sequential(nn.Embedding(50, 4, sparse=True)), torch.tensor([3, 3, 7]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    """The squares of these gradients would overflow float16."""
    if dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch cannot multiply float16 matrices on a CPU")
    x = torch.randn(5, 6, dtype=dtype)
    assert_leaves_agree(mlp().to(dtype), x, lambda output: loss_of(output) * 2000)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_gradients_whose_squares_leave_float32(scale):
    assert_leaves_agree(mlp(), torch.randn(5, 6), lambda output: loss_of(output) * scale)


@pytest.mark.parametrize("traced", [True, False])
def test_a_loss_scalers_factor_is_divided_out(traced):
    model, x = mlp(), torch.randn(5, 6, requires_grad=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=4096)

    def loss(output):
        return scaler.scale(loss_of(output)) / 4 + scaler.scale(output.sum())

    if traced:
        graph = dotgrad.capture(model, x, grads=True, loss=loss)
    else:
        graph = dotgrad.from_tensor(loss(model(x)), model, grads=True)
    (loss_of(model(x)) / 4 + model(x).sum()).backward()
    for name, parameter in model.named_parameters():
        assert_describes(by_name(graph)[name], parameter.grad)
    assert graph.nodes[graph.outputs[0]].grad.norm == 1
    assert dotgrad.read(io.BytesIO(dotgrad.render(graph, "dot"))).facts.loss_scale == 4096


@pytest.mark.parametrize("factor", [1e-9, 1, 1e7])
def test_thresholds_mean_the_same_under_a_loss_scaler(factor):
    model, x = nn.Sequential(mlp(), nn.Linear(6, 6)), torch.randn(5, 6)
    verdicts = []
    for scale in (lambda loss: loss, torch.amp.GradScaler("cpu").scale):
        loss = lambda y, scale=scale: scale(loss_of(y * factor))  # noqa: E731
        findings = dotgrad.check(dotgrad.capture(model, x, grads=True, loss=loss)).findings
        verdicts.append([(one.rule, one.severity, one.where) for one in findings])
    assert verdicts[0] == verdicts[1]
    assert bool(verdicts[0]) == (factor != 1)


@pytest.mark.parametrize(
    ("loss", "scale", "severity"),
    [
        (lambda y: (y.float() - 10).square().mean(), 2**16, "info"),
        (lambda y: (y / (y.abs() * 0 + 0.01)).float().sum(), 2**12, "info"),
        (lambda y: (y * 0).sqrt().float().sum(), 2**12, "error"),
        (lambda y: (y.float() * 0).sqrt().sum(), 2**16, "error"),
        (lambda y: (y * math.nan).float().sum() * y.float().sum(), 2**16, "error"),
        (lambda y: y.float().sum() * 1e6, 1, "error"),
    ],
)
def test_only_an_overflow_that_the_scaler_will_mend_is_info(loss, scale, severity):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    x = torch.randn(5, 6).half()
    graph = dotgrad.capture(mlp().half(), x, grads=True, loss=lambda y: scaler.scale(loss(y)))
    found = [(one.rule, one.severity) for one in dotgrad.check(graph).findings]
    assert found == [("non-finite", severity)]


def test_nested_tensors():
    x = torch.nested.nested_tensor([torch.randn(4, 6), torch.randn(2, 6)], layout=torch.jagged)
    graph = dotgrad.capture(lambda x: x * 3, x, grads=True)
    cotangent = graph.nodes[graph.outputs[0]].grad
    assert by_name(graph)["x"].norm == pytest.approx(3 * cotangent.norm)
    assert cotangent.norm == pytest.approx(cotangent.rms * 6)


def test_an_op_with_several_results_is_measured_over_all():
    x = torch.randn(2, 6)
    graph = dotgrad.capture(lambda x: sum(x.chunk(3, 1)).sum() * 2, x, grads=True)
    (split,) = [node.grad for node in graph.nodes if "Split" in (node.op or "")]
    assert (split.rms, split.shape) == (2, None)
    assert split.norm == pytest.approx(2 * math.sqrt(12))


class Checkpointed(nn.Module):
    def __init__(self, reentrant, stem=True):
        super().__init__()
        self.stem = nn.Linear(6, 6) if stem else nn.Identity()
        self.block = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, 2)
        self.reentrant = reentrant

    def forward(self, input):
        from torch.utils.checkpoint import checkpoint

        x = self.stem(input)
        for _ in range(2):
            plain = self.reentrant is None
            x = self.block(x) if plain else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_parameters_are_measured_and_not_unused(reentrant):
    model, x = Checkpointed(reentrant).eval(), torch.randn(5, 6)
    eager = copy.deepcopy(model)
    eager.reentrant = None
    assert_leaves_agree(model, x, reference=eager)
    assert dotgrad.check(dotgrad.capture(model, x, grads=True)).findings == []
    assert dotgrad.check(dotgrad.from_tensor(model(x), model, grads=True)).findings == []
    assert not dotgrad.check(dotgrad.from_tensor(model(x), model)).fails()


@pytest.mark.parametrize(("dead", "severity"), [(False, "info"), (True, "warning")])
def test_a_zero_initialised_adapter_in_a_reentrant_checkpoint_is_no_fault(dead, severity):
    class Adapter(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = Checkpointed(True).requires_grad_(False)
    model.stem.register_forward_hook(lambda _, __, y: y.detach().requires_grad_())
    model.block = Adapter(nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False))
    for layer in model.block[0 if dead else 1 :]:
        nn.init.zeros_(layer.weight)
    graph = dotgrad.capture(model, torch.randn(5, 6), grads=True)
    findings = dotgrad.check(graph, ignore="frozen").findings
    assert {(one.rule, one.severity) for one in findings} == {("zero", severity)}


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_measuring_the_input_does_not_hide_a_checkpoint_that_trains_nothing():
    graph = dotgrad.capture(Checkpointed(True, stem=False), torch.randn(5, 6), grads=True)
    (finding,) = dotgrad.check(graph).findings
    assert (finding.rule, finding.where) == ("detached", "block")


@pytest.mark.parametrize("reentrant", [None, True])
def test_measuring_leaves_no_trace(reentrant):
    model, x = Checkpointed(reentrant), torch.randn(5, 6, requires_grad=True)
    model.head.weight.grad = earlier = torch.ones(2, 6)
    steps = []
    model.stem.weight.register_post_accumulate_grad_hook(steps.append)
    state = copy.deepcopy(model.state_dict())
    dotgrad.capture(model, x, grads=True)
    assert (steps, x.grad, model.stem.weight.grad, model.block[1].bias.grad) == ([], *[None] * 3)
    assert model.head.weight.grad is earlier
    assert earlier.eq(1).all()
    assert all(torch.equal(state[key], value) for key, value in model.state_dict().items())
    assert not any(one._backward_hooks for one in (x, *model.parameters()))
    model(x).sum().backward()
    assert len(steps) == 1


def test_from_tensor_leaves_the_graph_usable():
    model = mlp()
    loss = loss_of(model(torch.randn(5, 6)))
    stored = by_name(dotgrad.from_tensor(loss, model, grads=True))
    loss.backward()
    for name, parameter in model.named_parameters():
        assert_describes(stored[name], parameter.grad)


def test_the_cotangent_is_seeded_and_gets_through_a_softmax():
    model, x = nn.Sequential(nn.Linear(6, 4), nn.Softmax(1)), torch.randn(5, 6)
    first, second = (dotgrad.capture(model, x, grads=True) for _ in range(2))
    assert first == second
    assert by_name(first)["0.weight"].rms > 0.01


def test_an_output_called_loss_is_the_loss():
    model, x = mlp(), torch.randn(5, 6)
    graph = dotgrad.capture(lambda x: {"loss": loss_of(y := model(x)), "logits": y}, x, grads=True)
    assert_describes(by_name(graph)["2.bias"], model(x).cos().sum(0))


def test_an_input_may_be_written_in_place():
    x = torch.tensor([1.0, -2.0, 3.0])
    graph = dotgrad.capture(lambda x: x.mul_(3).sum(), x, grads=True)
    assert_describes(by_name(graph)["x"], torch.full((3,), 3.0))


def test_an_input_that_must_not_need_a_gradient_is_left_out_and_says_so():
    need_module("numpy")
    model = mlp()
    graph = dotgrad.capture(
        lambda x: model(torch.from_numpy(x.numpy())), torch.randn(5, 6), grads=True
    )
    assert by_name(graph)["0.weight"].rms > 0
    assert "inputs are not measured" in graph.caveats[-1]


@on_device
def test_statistics_come_back_in_one_transfer(sim):
    def waits(grads):
        before = sim.counters.waits
        dotgrad.capture(model, torch.ones(5, 6).to("sim"), grads=grads)
        return sim.counters.waits - before

    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(10))).to("sim")
    assert waits(True) == waits(False) + 1


def pixels(text):
    image = Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"])
    return torch.tensor(list(image.tobytes())).view(image.height, image.width)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_saliency_map_is_bright_where_the_first_sample_matters(channels_last):
    def model(image, other):
        image = image.permute(0, 3, 1, 2) if channels_last else image
        return image[0, 1, :96, 192:].sum() + image[1, :, 96:].sum() + other.sum()

    image = torch.rand(2, 192, 384, 3) if channels_last else torch.rand(2, 3, 192, 384)
    facts = dotgrad.capture(model, image, torch.rand(2, 9), grads=True).facts
    expected = torch.zeros(48, 96, dtype=torch.int64)
    expected[:24, 48:] = 255
    assert torch.equal(pixels(facts.saliency["image"]), expected)
    assert "other" not in facts.saliency


MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
    def forward(self, x):
        return x * self.scale

def objective(output):
    return 5 * output.sum()

example_inputs = torch.ones(2, 3)
"""
TRAIN = """
net = Net()
for step in (1, 2):
    (step * objective(net(example_inputs))).backward()
print(net.scale.grad.tolist())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODEL)
    (tmp_path / "train.py").write_text(MODEL + TRAIN)
    return tmp_path


@pytest.mark.parametrize(
    ("loss", "file"),
    [("objective", "g.npz"), ("5 * output.sum()", "g.npy"), ("lambda y: y.sum() * 5", "g.pt")],
)
def test_export_saves_the_input_gradient_of_the_loss(folder, loss, file):
    numpy = need_module("numpy")
    result = cli("export", "net.py", "-f", "json", "--loss", loss, "--save-grads", file)
    nodes = {node.get("name"): node for node in json.loads(result.stdout)["nodes"]}
    assert nodes["scale"]["grad"]["rms"] == 10
    saved = torch.load(file) if file == "g.pt" else numpy.load(file)
    assert (saved if file == "g.npy" else saved["x"]).tolist() == [[5, 10, 15]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grads", "--device", "meta"], "meta"),
        (["--loss", "output +"], "not a Python expression"),
        (["--loss", "missing"], "NameError"),
        (["--loss", "output.sum().item()"], "is a float"),
        (["--save-grads", "g.png"], ".npz"),
        (["--input", "2,3:int64", "--save-grads", "g.npz"], "no floating-point input"),
    ],
)
def test_export_refuses_with_the_cause(folder, options, message):
    result = cli("export", "net.py", *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_record_measures_one_step_and_changes_no_gradient(folder):
    result = cli("record", "--grads", "--step", 2, "--continue", "-o", "out.dot", "train.py")
    assert result.stdout == "[30.0, 30.0, 30.0]\n"
    assert_describes(by_name(dotgrad.read("out.dot"))["scale"], torch.full((3,), 20.0))


def test_record_saves_input_gradients(folder):
    assert cli("record", "--save-grads", "g.pt", "-o", "out.dot", "train.py").exit_code == 0
    assert torch.load("g.pt")["x"].tolist() == [[5, 10, 15]] * 2


def test_record_saves_unscaled_input_gradients(folder):
    text = "torch.amp.GradScaler('cpu').scale(objective(Net()(example_inputs))).backward()"
    (folder / "train.py").write_text(MODEL + text)
    assert cli("record", "--save-grads", "g.pt", "-o", "out.dot", "train.py").exit_code == 0
    assert torch.load("g.pt")["x"].tolist() == [[5, 10, 15]] * 2


def test_record_ties_a_second_backward_to_its_op(folder):
    text = "net, h = Net(), example_inputs\nwhile True:\n    h = net(h)\n    h.sum().backward()\n"
    (folder / "train.py").write_text(MODEL + text)
    assert cli("record", "--grads", "--step", 2, "-o", "out.dot", "train.py").exit_code == 0
    graph = dotgrad.read("out.dot")
    (finding,) = dotgrad.check(graph).findings
    assert finding.rule == "backward-failed"
    assert "a second time" in finding.text
    assert graph.nodes[finding.nodes[0]][:2] == ("op", "MulBackward0")
    assert graph.nodes[finding.nodes[0]].call == 0


def test_a_measured_graph_reads_back_whole():
    text = cli("export", CORPUS / "regressor.py", "--grads").stdout
    graph = dotgrad.read(io.StringIO(text))
    assert by_name(graph)["image"].shape == (1, 3, 64, 128)
    assert dotgrad.read(io.BytesIO(dotgrad.render(graph, "json"))) == graph


def test_the_input_gradient_that_a_legacy_hook_would_not_give():
    source = shared("samples/input-gradient-question.txt")
    result = cli("export", source, "--arg", 1, "--input", "1,3,180,360", "--grads")
    assert by_name(dotgrad.read(io.StringIO(result.stdout)))["x"].shape == (1, 3, 180, 360)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_gradients_agree():
    assert_leaves_agree(mlp().cuda(), torch.randn(5, 6, device="cuda"))
