"""Rankings, against torch's own count of what it saves, and times."""

import json

import pytest

import dotgrad
from dotgrad.model.node import Time
from dotgrad.view.measures import scale_of
from tests.accelerator import on_device
from tests.nets import parse, residual_cnn
from tests.support import cli, need_module

torch = need_module("torch")
nn, checkpoint = torch.nn, need_module("torch.utils.checkpoint").checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Model(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(300, 16), nn.Linear(16, 300)
        self.layers, self.checkpointed = nn.ModuleList(Block() for _ in range(3)), checkpointed

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return nn.functional.cross_entropy(self.head(x), tokens)


TOKENS = torch.arange(100)


def saved_by_torch(model):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(TOKENS)
    assert loss.requires_grad
    resident = {parameter.data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in resident)


@pytest.fixture(scope="module")
def graph():
    return dotgrad.capture(Model(), TOKENS)


@pytest.mark.parametrize("per", ["layer", "module", "line", "op"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_rows_add_up_to_what_torch_saves(per, checkpointed):
    model = Model(checkpointed)
    ranking = dotgrad.top(dotgrad.capture(model, TOKENS), per=per)
    assert ranking.total == sum(row.value for row in ranking.rows) == saved_by_torch(model)
    assert [row.value for row in ranking.rows] == sorted(row.value for row in ranking.rows)[::-1]


@pytest.mark.parametrize("per", ["layer", "module"])
def test_repeats_are_one_row_and_the_loss_has_a_name(graph, per):
    first, *rest = dotgrad.top(graph, per=per).rows
    assert first.where.startswith("CrossEntropy at ")
    assert first.value == 100 * 300 * 4 + 4
    assert ("layers.*.act ×3", 3 * 100 * 64 * 4) in [(row.label, row.value) for row in rest]


def test_parameters_are_ranked_in_a_torchviz_file_too():
    graph = residual_cnn([3])
    ranking = dotgrad.top(graph, by="params")
    assert (ranking.total, ranking.unit) == (graph.parameter_count(), "parameters")
    assert [row.label for row in ranking.rows[:2]] == ["layer1.*.conv1 ×3", "layer1.*.conv2 ×3"]


def test_every_format_says_what_is_left_out(graph):
    text = dotgrad.render(graph, "json")
    whole, two = (
        json.loads(cli("top", "-", "-f", "json", *n, stdin=text).stdout) for n in ([], ["-n", 2])
    )
    assert (whole["unit"], two["rows"]) == ("bytes", whole["rows"][:2])
    assert sum(row["share"] for row in whole["rows"]) == pytest.approx(1)
    assert two["left_out"]["value"] == sum(row["value"] for row in whole["rows"][2:])
    for format in ("text", "markdown"):
        table = cli("top", "-", "-n", 2, "-f", format, stdin=text).stdout
        assert f"{len(whole['rows']) - 2} more rows" in table
        assert "optimizer state" in table


@pytest.mark.parametrize(("by", "advice"), [("time", "--time"), ("saved", "dotgrad export")])
def test_a_missing_measure_says_how_to_record_it(by, advice):
    result = cli("top", "-", "--by", by, stdin=dotgrad.render(residual_cnn([1]), "json"))
    assert (result.exit_code, advice in result.stderr) == (2, True)


def test_diff_notes_what_checkpointing_saves(graph):
    result = dotgrad.diff(graph, dotgrad.capture(Model(checkpointed=True), TOKENS))
    (note,) = [note for note in result.notes if "saved memory" in note]
    assert result.equal
    assert "layers.0–2.act (−76.8 kB)" in note
    assert not dotgrad.diff(graph, graph).notes


def test_a_scalar_does_not_stretch_the_scale(graph):
    assert min(filter(None, (node.saved_bytes for node in graph.nodes))) < 1000
    scale = scale_of(graph, "saved")
    assert scale.low == 100 * 16 * 4
    assert scale.shade(8) == scale.shade(scale.low) != scale.shade(2 * scale.low)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@pytest.mark.parametrize("grads", [False, True])
def test_each_op_is_timed_and_times_are_no_difference(graph, grads):
    model = Model()
    timed = dotgrad.capture(model, TOKENS, time=True, grads=grads)
    products = [node.time for node in timed.nodes if node.op == "AddmmBackward0"]
    assert len(products) == 7
    assert all(time.forward > 0 and time.backward > 0 for time in products)
    assert any(node.grad for node in timed.nodes) == grads
    assert all(parameter.grad is None for parameter in model.parameters())
    assert parse(dotgrad.render(timed, "dot")) == timed
    assert dotgrad.diff(graph, timed, strict=True).equal
    assert dotgrad.render(dotgrad.collapse(timed), "dot") == dotgrad.render(
        dotgrad.collapse(graph), "dot"
    )


def test_a_custom_function_has_the_time_of_its_calls():
    weight = torch.ones(3, requires_grad=True)
    timed = dotgrad.capture(lambda: Doubled.apply(weight.exp()), time=True)
    (time,) = [node.time for node in timed.nodes if node.op == "DoubledBackward"]
    assert min(time) > 0


def test_times_are_ranked():
    graph = residual_cnn([2])
    graph.nodes[:] = [
        node._replace(time=Time(0.001, 0.002)) if node.op == "ConvolutionBackward0" else node
        for node in graph.nodes
    ]
    (row,) = dotgrad.top(graph, by="time", per="op").rows
    assert (row.label, row.value) == ("Conv ×5", pytest.approx(0.015))
    assert "12 ms" in dotgrad.render(dotgrad.collapse(graph), "text", color_by="time").decode()


def test_meta_cannot_be_timed():
    with pytest.raises(dotgrad.DotgradError, match="meta cannot be timed"):
        dotgrad.capture(Model().to("meta"), TOKENS.to("meta"), time=True)


def test_record_times_a_step_and_leaves_its_gradients(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "net = torch.nn.Linear(4, 1)\n"
        "net(torch.ones(3, 4)).sum().backward()\n"
        "assert net.bias.grad == 3\n"
    )
    result = cli("record", "--time", "--continue", "-o", tmp_path / "a.json", tmp_path / "train.py")
    graph = dotgrad.read(tmp_path / "a.json")
    assert result.exit_code == 0
    assert all(min(node.time) > 0 for node in graph.nodes if node.op == "AddmmBackward0")
    assert "first step" in dotgrad.top(graph, by="time").notes[-1]


@on_device
def test_an_accelerator_is_timed_by_its_own_clock_and_the_cpu_beside_it_is_not(sim):
    def tanh_times(device):
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device), torch.ones(3, 4).to(device)
        graph = dotgrad.capture(model, x, time=True)
        return next(node.time for node in graph.nodes if node.op == "TanhBackward0")

    assert tanh_times("sim") == (0.001, 0.001)  # One kernel in each pass.
    waits = sim.counters.waits
    assert min(tanh_times("cpu")) > 0
    assert sim.counters.waits == waits


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_is_timed_by_events():
    graph = dotgrad.capture(Model().cuda(), TOKENS.cuda(), time=True)
    assert all(min(node.time) > 0 for node in graph.nodes if node.op == "AddmmBackward0")


def test_frozen_layers_are_timed_too():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 2))
    ranking = dotgrad.top(dotgrad.capture(model, torch.ones(3, 4), time=True), by="time")
    assert {(row.types, row.repeats) for row in ranking.rows} == {(("Linear",), 2), (("Tanh",), 1)}
