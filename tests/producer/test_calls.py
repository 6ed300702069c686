"""What an export's recorded calls hold, and what they must never hold."""

import copy
import ctypes
import io
import math
import random
import runpy

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dotgrad
from dotgrad.model.calls import call_graph
from dotgrad.model.node import DATA
from tests.support import ROOT

X = torch.linspace(-1, 1, 24).view(2, 3, 4)


class Net(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.fc, self.factor = function, nn.Linear(4, 4), math.pi
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x, *others):
        return self.function(self, self.fc(x), *others)


def calls(function, *others, x=X, **buffers):
    graph = call_graph(dotgrad.capture(Net(function, **buffers), x, *others)).graph
    return [node for node in graph.nodes if node.op][1:]


def constant(tensor):
    (call,) = calls(lambda net, h: h.sum() * net.held, held=tensor)[1:]
    return call.arguments.get("other") or dict(call.constants)["other"]


def test_a_call_has_its_arguments_by_name_and_keeps_its_defaults_apart():
    (call,) = calls(lambda _, h: h.topk(2, -2, False).values)
    assert (call.op, dict(call.attrs)) == ("aten::topk", {"k": "2", "dim": "1", "largest": "False"})
    assert dict(call.defaults) == {"sorted": "True"}


def test_a_function_written_in_python_is_one_call():
    assert [call.op for call in calls(lambda _, h: functional.normalize(h))] == ["aten::normalize"]


@pytest.mark.parametrize("format", ["json", "dot"])
def test_calls_are_stored_whole(format):
    def function(net, h):
        first, second = h.split([1, 3], -1)
        with torch.no_grad():
            scale = first.abs().masked_fill(net.mask, 1)
        return {"a": second * scale * torch.arange(3), "b": first}

    graph = dotgrad.capture(Net(function, mask=torch.tensor([[True], [False], [True]])), X)
    assert dotgrad.read(io.BytesIO(dotgrad.render(graph, format))) == graph
    assert dotgrad.read(dotgrad.to_networkx(graph)) == graph


OFFSETS = torch.arange(5) - torch.arange(5)[:, None]


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (OFFSETS <= 0, "causal"),
        (OFFSETS > 0, "not causal"),
        ((OFFSETS <= 0).float().repeat(2, 1, 1, 1), "causal"),
        ((OFFSETS <= 0) & (OFFSETS > -3), "causal, window 3"),
        (OFFSETS.abs() <= 1, "window ±1"),
        (OFFSETS <= 1, "up to diagonal 1"),
        (torch.full((5, 5), -math.inf).triu(1), "causal, added"),
        (torch.full((5, 5), torch.finfo().min).triu(1).expand(3, 5, 5), "causal, added"),
    ],
)
def test_a_mask_is_said_in_words(tensor, words):
    assert constant(tensor).mask == words


def test_a_constant_is_its_number_or_its_sketch():
    assert constant(torch.full((2, 3), 0.1)) == "0.1"
    slopes = constant((OFFSETS * 0.5).masked_fill(OFFSETS > 0, -math.inf))
    assert (slopes.mask, slopes.buffers) == ("causal, added", ("held",))
    assert slopes.sketch[0] == pytest.approx((OFFSETS * 0.5).tril().norm().item())


def test_on_meta_a_constant_is_the_calls_that_built_it():
    def graph(base):
        with torch.device("meta"):
            return dotgrad.capture(Net(lambda _, h: h * base ** torch.arange(4)), X.to("meta"))

    assert dotgrad.diff(graph(2), graph(2)).equal
    assert not dotgrad.diff(graph(2), graph(3)).equal


def updated(net, h):
    net.held.mul_(0.9).add_(h.detach().mean((0, 1)))
    return h - net.held


def replaced(net, h):
    result, net.held = h - net.held, h.detach().mean((0, 1))
    return result


def stepped(net, h):
    net.held += 1
    return h * net.held.sum().item() * 1.5


def counted(net, h):
    result = h * net.held
    net.held += 1
    return result


@pytest.mark.parametrize("function", [updated, replaced, counted, stepped])
def test_a_buffer_that_the_pass_changes_is_data(function):
    model = Net(function, held=torch.zeros(4))
    before = dotgrad.capture(model, X)
    model(X)
    assert dotgrad.render(dotgrad.capture(model, X), "json") == dotgrad.render(before, "json")


def test_what_is_drawn_is_no_constant():
    def graph(seed):
        model = Net(lambda _, h: h * (torch.rand(4) > 0.5) + torch.empty(4).normal_())
        torch.manual_seed(seed)
        return dotgrad.render(dotgrad.capture(model, X), "json")

    assert graph(1) == graph(2)


class Divide(nn.Module):
    def forward(self, h, number):
        return h / number


class Largest(nn.Module):
    def forward(self, x):
        return x.max().item()


def kept(net, h, x, _):
    net.factor = x.max().item()
    return h * net.factor


@pytest.mark.parametrize(
    "function",
    [
        lambda net, h, x, n: h / x.max().item(),
        lambda net, h, x, n: h * (1 / (x.max().item() + 1e-6)),
        lambda net, h, x, n: h.clamp(max=math.sqrt(float(x.max()))),
        lambda net, h, x, n: h * torch.tensor(x.flatten().tolist()[-4:]),
        lambda net, h, x, n: h * torch.full((4,), float(x.numpy().max())),
        lambda net, h, x, n: h + torch.arange(9000.0)[:, None][x.max().long()],
        lambda net, h, x, n: h.sum().expand(9000)[x.max().long()],
        lambda net, h, x, n: Divide()(h, x.max().item() * 3),
        lambda net, h, x, n: h / Largest()(x),
        lambda net, h, x, n: h ** n["rate"],
        lambda net, h, x, n: h * torch.as_tensor(n["values"]),
        lambda net, h, x, n: h.sum().expand(9000)[n["ids"]],
        lambda net, h, x, n: h * torch.tensor([n["ids"][0] % 2, 1, 0, 1]),
        kept,
    ],
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_no_output_depends_on_the_data(function, is_frozen):
    def export(size):
        numbers = {"rate": size / 7, "values": numpy.arange(4.0) * size, "ids": [size, size + 5]}
        model = Net(function).requires_grad_(not is_frozen)
        return dotgrad.render(dotgrad.capture(model, X, X * size, numbers), "json")

    assert export(4321) == export(5678)


def test_the_models_own_numbers_stay_beside_data():
    found = calls(lambda net, h: h / h.max().item() * 0.125 * net.factor / math.sqrt(h.shape[1]))
    numbers = [call.arguments["other"] for call in found]
    assert numbers == [DATA, "0.125", str(math.pi), str(math.sqrt(3))]


class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)


def test_tensors_are_found_in_objects_going_in_and_coming_out():
    model = Net(lambda _, h, batch: (h, Holder(scores=h[batch.inner.rows], same=h)))
    graph = dotgrad.capture(model, X, Holder(inner=Holder(rows=torch.tensor([1]))))
    assert {node.name for node in graph.nodes if node.role == "input"} == {"x", "input1.inner.rows"}
    outputs = [(graph.nodes[at].name, graph.nodes[at].aliases) for at in graph.outputs]
    assert outputs == [("0", ("1.same",)), ("1.scores", ())]
    assert not graph.caveats


def filled(_, h):
    result = torch.FloatTensor(2, 3, 4)
    result[:] = h
    return result


@pytest.mark.parametrize("function", [filled, lambda net, h: torch.vmap(net.fc, 1)(h.detach())])
def test_no_input_is_invented(function):
    graph = dotgrad.capture(Net(function), X)
    assert [node.name for node in graph.nodes if node.role == "input"] == ["x"]
    assert not graph.caveats
    found = call_graph(graph).graph
    reached = {*found.outputs}
    for node in reversed(range(len(found.nodes))):
        reached.update(found.inputs[node] if node in reached else ())
    assert "x" in {found.nodes[node].name for node in reached}


def test_numpy_is_blamed_only_where_it_was_used():
    (caveat,) = dotgrad.capture(Net(lambda _, h: h * torch.Tensor([h.max().item()])), X).caveats
    assert "NumPy" not in caveat


@pytest.mark.parametrize(
    "function",
    [
        lambda net, h: h * torch.Tensor([net.factor]),
        lambda net, h: h * torch.from_numpy(numpy.arange(4) * net.factor),
        lambda net, h: h * net.held.item(),
    ],
)
def test_a_constant_is_seen_however_it_is_made(function):
    def export(factor):
        model = Net(function, held=torch.tensor(factor))
        model.factor = factor
        return dotgrad.capture(model, X)

    assert dotgrad.diff(export(2.5), export(2.5)).equal
    assert not dotgrad.diff(export(2.5), export(3.5)).equal
    assert not export(2.5).caveats


def drawn_mask():
    return numpy.random.rand(3, 4) > 0.5


@pytest.mark.parametrize(
    "function",
    [
        lambda _, h: h * random.random(),
        lambda _, h: h * torch.tensor(drawn_mask()),
        lambda _, h: h * torch.from_numpy(drawn_mask()),
    ],
)
def test_what_python_draws_is_no_constant(function):
    def export(seed):
        random.seed(seed)
        numpy.random.seed(seed)
        return dotgrad.render(dotgrad.capture(Net(function), X), "json")

    assert export(1) == export(2)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.full_like(x, math.nan)
        doubled = (x * 2).contiguous()
        ctypes.memmove(result.data_ptr(), doubled.data_ptr(), doubled.numel() * 4)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def test_a_kernel_that_writes_through_a_pointer_is_sketched_when_it_is_done():
    model = Net(lambda _, h: Doubled.apply(h).sin())
    graph = dotgrad.capture(model, X, values=True)
    (node,) = [each for each in graph.nodes if each.op == "DoubledBackward"]
    assert node.values[0] == pytest.approx(2 * model.fc(X).norm().item())


def test_a_large_weight_equals_its_copy_however_it_lies_in_memory():
    model = nn.Embedding(20_000, 500)
    steps = model.weight.detach().round().clamp(-1, 1) * 0.02
    model.weight.data = torch.stack([steps, steps], -1)[..., 0]
    graphs = [
        dotgrad.capture(x, torch.tensor([1]), values=True) for x in (model, copy.deepcopy(model))
    ]
    assert dotgrad.diff(*graphs).equal
    (weight,) = [node for node in graphs[0].nodes if node.role == "parameter"]
    assert weight.values[0] == pytest.approx(steps.double().norm().item(), rel=1e-5)


def test_a_tensor_of_one_value_is_that_number():
    spellings = (lambda _, h: torch.full((4,), 0.1) * h, lambda _, h: h * 0.1)
    assert dotgrad.diff(*(dotgrad.capture(Net(each), X) for each in spellings)).equal


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.factor, None


def test_a_function_that_returns_its_argument_is_a_call():
    apply = Reversed.apply
    (call,) = calls(lambda _, h: apply(h, 0.5))
    assert (call.op, call.attrs) == ("ReversedBackward", (("factor", "0.5"),))


def test_a_torch_function_in_a_reentrant_checkpoint_is_a_call():
    found = calls(lambda _, h: checkpoint(torch.sin, h, use_reentrant=True))
    assert [call.op for call in found] == ["aten::sin", "CheckpointFunctionBackward"]


def test_data_that_a_function_closes_over_is_data():
    def export(x):
        model = Net(lambda _, h, x: h / x.max().item())
        return dotgrad.render(dotgrad.capture(lambda: model(X, x * 2)), "json")

    assert export(X * 4321) == export(X * 5678)


def test_on_meta_fused_attention_saves_what_a_kernel_saves():
    def saved(device):
        with torch.device(device):
            model = Net(lambda _, h: functional.scaled_dot_product_attention(h, h.sin(), h.cos()))
            graph = dotgrad.capture(model, torch.ones(1, 2, 500, 4))
        return sum(node.saved_bytes or 0 for node in graph.nodes)

    assert saved("meta") == pytest.approx(saved("cpu"), rel=0.25)


@pytest.mark.parametrize(
    "tensor",
    [
        (OFFSETS <= 0) & (OFFSETS != -2),
        (OFFSETS <= 0).index_put((torch.tensor(3), torch.tensor(1)), torch.tensor(False)),
        torch.stack([OFFSETS <= 0, OFFSETS >= 0, OFFSETS <= 0]),
    ],
)
def test_a_mask_that_is_nearly_causal_is_not_called_so(tensor):
    assert "pattern" in constant(tensor).mask


def test_a_copy_that_stops_the_gradient_is_a_call():
    (call, _) = calls(lambda _, h: torch.no_grad()(torch.clone)(h) + h)
    assert call.op == "aten::clone"


def test_attention_drops_nothing_in_evaluation():
    def rate(model):
        (call,) = [x.node for x in dotgrad.capture(model, X, X, X).calls if x.node.op]
        return call.arguments["dropout_p"]

    model = nn.MultiheadAttention(4, 2, dropout=0.25)
    assert (rate(model), rate(model.eval())) == ("0.25", "0")


def test_the_buffers_of_a_frozen_norm_are_no_constants():
    def export(value):
        held = {name: torch.arange(4.0) + value for name in ("running_mean", "bias")}
        model = Net(lambda net, h: h - net.running_mean + net.bias, **held)
        return dotgrad.render(dotgrad.capture(model, X), "json")

    assert export(1) == export(2)


@pytest.mark.parametrize("format", ["json", "dot"])
def test_a_stored_export_with_calls_is_still_compared_by_them(format):
    model = runpy.run_path(str(ROOT / "tests/producer/baselines/models.py"))["WithConstants"]
    stored = dotgrad.read(ROOT / f"tests/frozen/calls-2.{format}")

    def changes(**settings):
        export = dotgrad.capture(model(**settings), torch.ones(2, 3).long())
        return " ".join(change.text for change in dotgrad.diff(stored, export).changes)

    assert changes() == ""
    assert "table has other values" in changes(base=50.0)
    assert "window 2 → 1" in changes(window=1)


def test_a_lazy_model_has_the_graph_that_it_has_once_it_ran():
    model = nn.Sequential(nn.LazyConv1d(2, 1), nn.LazyBatchNorm1d())
    lazy = dotgrad.capture(model, X)
    model(X)
    later = dotgrad.capture(model, X)
    assert (lazy.nodes, lazy.calls) == (later.nodes, later.calls)


def test_a_helper_that_builds_a_module_on_the_way_is_one_invocation():
    def scaled(h, weights):
        h = h.sin()
        for weight in weights[:2]:  # The slice is a new module, which registers its parameters.
            h = h * weight
        return h

    model = Net(lambda net, h: scaled(h, net.weights))
    model.weights = nn.ParameterList(torch.ones(4) for _ in range(3))
    helpers = [one for one in dotgrad.capture(model, X).invocations if not one.is_module]
    assert [(one.name, len(one.ops)) for one in helpers] == [("scaled", 3)]


@pytest.mark.parametrize("values", [False, True])
def test_values_are_computed_without_tf32(values, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    seen = []
    model = Net(lambda _, h: seen.append(torch.backends.cudnn.allow_tf32) or h)
    dotgrad.capture(model, X, values=values)
    assert (seen, torch.backends.cudnn.allow_tf32) == ([not values], True)


def test_an_op_under_vmap_has_one_edge_for_each_input():
    graph = dotgrad.capture(Net(lambda _, h: torch.vmap(torch.sin)(h)), X)
    (sin,) = [at for at, node in enumerate(graph.nodes) if node.op == "SinBackward0"]
    assert [edge.kind for edge in graph.edges() if edge.target == sin] == ["data"]
