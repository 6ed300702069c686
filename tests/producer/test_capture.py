import dataclasses
import inspect
import re
import runpy
import subprocess
import sys
import threading
from collections import Counter, UserDict
from types import SimpleNamespace

import pytest

import dotgrad
from dotgrad.model.ops import label
from tests.support import CORPUS, ROOT, need_module

torch = need_module("torch")
nn, F = torch.nn, torch.nn.functional
checkpoint = need_module("torch.utils.checkpoint").checkpoint

MODELS = {
    "residual_cnn": "ResidualCNN",
    "transformer": "Transformer",
    "unrolled_rnn": "UnrolledRNN",
    "unet": "UNet",
}
X = torch.randn(2, 4)


class Net(nn.Module):
    """Two layers, and whatever forward a test needs."""

    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body

    def forward(self, x):
        return self.body(self, x)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Tagged(torch.Tensor):
    pass


def in_place_on_a_view(net, x):
    y = net.a(x)
    y[:, :2].relu_()
    y += net.b(x)
    return y


@torch.no_grad()
def encode(net, x):
    return net.a(x)


def in_no_grad(net, x):
    with torch.no_grad():
        return net.a(x)


BODIES = {
    "in-place": in_place_on_a_view,
    "function": lambda net, x: net.b(Double.apply(net.a(x))),
    "subclass": lambda net, x: net.b(net.a(x.as_subclass(Tagged)).sin()),
    "reused": lambda net, x: net.a(net.b(net.a(x))),
    "twice": lambda net, x: (y := net.a(x)) * y,
    "reentrant": lambda net, x: checkpoint(net.b, net.a(x), use_reentrant=True),
    "several": lambda net, x: (*net.a(x).chunk(2), net.b(x)),
}


def corpus_model(name):
    namespace = runpy.run_path(str(CORPUS / f"{name}.py"))
    return namespace[MODELS[name]](), namespace["example_inputs"]


def ops(graph):
    return [node for node in graph.nodes if node.kind == "op"]


def placed(graph):
    return [(node.op, node.module) for node in ops(graph) if node.op != "TBackward0"]


def statuses(graph):
    return {node.name: node.status for node in graph.nodes if node.status}


def expressions(labels, inputs):
    """Each op as the whole expression that it computes. Inputs must precede consumers."""
    known = {}
    for node, text in labels.items():
        known[node] = hash((text, *(known[source] for source in inputs[node])))
    return Counter(known.values())


def torchviz_expressions(output, model):
    from graphlib import TopologicalSorter

    dot = need_module("torchviz").make_dot(output, params=dict(model.named_parameters())).source
    labels = dict(re.findall(r"^\t(\d+) \[label=(\w+)\]", dot, re.MULTILINE))
    leaves = dict(re.findall(r'^\t(\d+) \[label="(.*)\n.*lightblue', dot, re.MULTILINE))
    inputs = {node: [] for node in labels}
    for source, target in re.findall(r"^\t(\d+) -> (\d+)$", dot, re.MULTILINE):
        if source in leaves:
            labels[target] = leaves[source]
        elif target in labels:
            inputs[target].append(source)
    order = TopologicalSorter(inputs).static_order()
    return expressions({node: labels[node] for node in order}, inputs)


@pytest.mark.parametrize("case", [*MODELS, *BODIES])
def test_ops_and_wiring_equal_torchviz(case):
    model, inputs = corpus_model(case) if case in MODELS else (Net(BODIES[case]), [X])
    expected = torchviz_expressions(model(*inputs), model)
    assert len(expected) > 4
    for graph in (dotgrad.capture(model, *inputs), dotgrad.from_tensor(model(*inputs), model)):
        graph.validate()
        used = {source for sources in graph.inputs for source in sources}
        labels = {at: graph.nodes[at].op or graph.nodes[at].name for at in sorted(used)}
        assert expressions(labels, graph.inputs) == expected


def test_an_op_knows_its_module_line_layout_and_attributes():
    line = inspect.currentframe().f_lineno + 1
    graph = dotgrad.capture(Net(lambda net, x: (x + net.a(x)).softmax(-1)), X)
    assert placed(graph) == [
        ("AddmmBackward0", "a"),
        ("AddBackward0", ""),
        ("SoftmaxBackward0", ""),
    ]
    last = ops(graph)[-1]
    assert (last.shape, last.dtype, last.device) == ((2, 4), "float32", "cpu")
    assert last.attrs == (("dim", "-1"),)
    assert {node.source.split("/")[-1] for node in ops(graph)} == {f"test_capture.py:{line}"}
    assert not last.source.startswith("/")
    assert graph.classes == {"": "Net", "a": "Linear", "b": "Linear"}


def test_edges_have_true_slots_and_results():
    graph = dotgrad.capture(Net(lambda net, x: x[:1] - net.a(x).chunk(2)[1]), X)
    edges = [edge for edge in graph.edges() if graph.nodes[edge.target].op == "SubBackward0"]
    assert [(one.kind, one.slot, one.result) for one in edges] == [
        ("data", 1, 1),
        ("forward", 0, 0),
    ]


def test_saved_memory_counts_each_storage_once_and_no_parameter():
    graph = dotgrad.capture(Net(lambda net, x: net.b(net.a(x).relu())), X)
    sizes = [node.saved_bytes for node in ops(graph) if node.op != "TBackward0"]
    readable = hasattr(torch._C._autograd.SavedTensor, "data")
    assert sizes == ([32, 32, 0] if readable else [None] * 3)


def test_calls_of_a_reused_module_are_numbered():
    graph = dotgrad.capture(Net(BODIES["reused"]), X)
    calls = [(node.module, node.call) for node in ops(graph) if node.op == "AddmmBackward0"]
    assert calls == [("a", 0), ("b", None), ("a", 1)]


def test_a_custom_function_belongs_to_the_line_that_applies_it():
    function = ops(dotgrad.capture(Net(BODIES["function"]), X))[2]
    assert (function.op, function.module) == ("DoubleBackward", "")
    assert function.source.endswith(f":{BODIES['function'].__code__.co_firstlineno}")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (lambda net, x: net.a(x).to(net.b.weight.dtype), "unused"),
        (lambda net, x: net.a(net.b(x).detach()), "detached"),
        (lambda net, x: net.a(torch.no_grad()(net.b)(x)), "detached"),
        (lambda net, x: net.a(F.linear(x, net.b.weight, net.b.bias).data), "detached"),
        (BODIES["reentrant"], "hidden"),
        (lambda net, x: net.a(checkpoint(net.b, x, use_reentrant=True)), "detached"),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_unreached_parameters_say_why(body, status):
    model = Net(body)
    assert statuses(dotgrad.capture(model, X)) == {"b.weight": status, "b.bias": status}
    assert statuses(dotgrad.from_tensor(model(X), model)) == {}
    model(X).sum().backward()
    assert (model.b.weight.grad is not None) == (status == "hidden")


def test_tied_and_frozen_parameters_count_once():
    model = Net(BODIES["reused"])
    model.b.weight = model.a.weight
    model.b.bias.requires_grad_(False)
    graph = dotgrad.capture(model, X)
    nodes = {node.name: node for node in graph.nodes}
    assert nodes["a.weight"].aliases == ("b.weight",)
    assert (nodes["b.bias"].kind, nodes["b.bias"].status) == ("value", "frozen")
    assert graph.parameter_count() == sum(one.numel() for one in model.parameters())


def test_a_plain_checkpoint_equals_eager_and_is_not_run_again():
    runs = []

    def segment(net, x):
        runs.append(1)
        return net.b(net.a(x).sin())

    saved = dotgrad.capture(Net(lambda net, x: checkpoint(segment, net, x, use_reentrant=False)), X)
    assert len(runs) == 1
    assert placed(saved) == placed(dotgrad.capture(Net(segment), X))


def test_a_compiled_model_equals_the_plain_one():
    model = Net(BODIES["reused"])
    assert dotgrad.capture(torch.compile(model, backend="aot_eager"), X) == dotgrad.capture(
        model, X
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_checkpoint_wrapper_stays_out_of_names(reentrant):
    wrappers = need_module("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
    model = Net(lambda net, x: net.b(net.a(x)))
    plain = dotgrad.capture(model, X)
    kinds = wrappers.CheckpointImpl
    model.b = wrappers.checkpoint_wrapper(
        model.b, kinds.REENTRANT if reentrant else kinds.NO_REENTRANT
    )
    graph = dotgrad.capture(model, X)
    assert graph.classes == plain.classes
    assert {node.name for node in graph.nodes} == {None, "x", *model.state_dict()}
    assert [module for _, module in placed(graph)] == ["a", "b"]


@pytest.mark.parametrize(
    "name", ["checkpoint-wrapper", "input-gradients", "object-output", "transforms"]
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_baseline_of_the_first_release_is_still_equal(name):
    folder = ROOT / "tests" / "producer" / "baselines"
    model = runpy.run_path(str(folder / "models.py"))[name.replace("-", "_")]()
    old, new = (
        dotgrad.read(folder / f"{name}.json"),
        dotgrad.capture(model, torch.ones(2, 3).long()),
    )
    assert old.nodes != new.nodes
    assert dotgrad.diff(old, new).equal
    assert dotgrad.diff(new, old, strict=True).equal


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_activation_that_needs_a_gradient_is_no_parameter(reentrant):
    model = Net(lambda net, x: checkpoint(net.b, net.a(x), use_reentrant=reentrant) * net.gain)
    model.gain = torch.ones(1, requires_grad=True)
    model.a.requires_grad_(False).register_forward_hook(lambda _, __, y: y.requires_grad_())
    ids = torch.ones(2, 4, dtype=torch.int64)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    measured = dotgrad.capture(model, ids, grads=True)
    assert not any("not measured" in caveat for caveat in measured.caveats)
    function = dotgrad.capture(lambda: model(ids))
    for graph in (measured, function, dotgrad.from_tensor(model(ids), model)):
        assert graph.parameter_count() == 20 + 20 + 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_shows_its_ops_under_its_own_path():
    model = Net(lambda net, x: net.b(net.a(x)))
    model.b = torch.jit.script(nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.Sigmoid()))
    graph = dotgrad.capture(model, X)
    assert placed(graph)[-2:] == [("TanhBackward0", "b"), ("SigmoidBackward0", "b")]
    assert graph.classes["b.0"] == "BatchNorm1d"
    assert statuses(graph) == {}
    assert "TorchScript" in graph.caveats[0]
    assert model.b.state_dict()["0.num_batches_tracked"] == 0


def test_autocast_shows_its_casts():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        graph = dotgrad.capture(Net(lambda net, x: net.a(x)), X)
    assert placed(graph).count(("ToCopyBackward0", "a")) == 2
    assert ops(graph)[-1].dtype == "bfloat16"


def test_second_order():
    graph = dotgrad.capture(Net(lambda net, x: net.a(x).tanh()), X, order=2)
    assert "TanhBackwardBackward0" in {node.op for node in graph.nodes}
    assert [graph.nodes[at].name for at in graph.outputs] == [None, "gradient of x"]
    assert [node.name for node in graph.nodes if node.role == "input"] == ["x"]
    assert not X.requires_grad


def test_outputs_in_containers_are_named():
    Result = dataclasses.make_dataclass("Result", ["logits", "extra"])
    model = Net(lambda net, x: Result(net.a(x), {"states": [net.b(x), None, x]}))
    graph = dotgrad.capture(model, kwargs={"x": X})
    names = [graph.nodes[at].name for at in graph.outputs]
    assert names == ["logits", "extra.states.0", "extra.states.2"]


Batch = dataclasses.make_dataclass("Batch", ["x"], frozen=True)


@pytest.mark.parametrize("holder", [Batch, SimpleNamespace, UserDict])
def test_inputs_in_containers_are_measured(holder):
    def opened(batch):
        return batch["x"] if holder is UserDict else batch.x

    batch = holder(x=[holder(x=X)])
    graph = dotgrad.capture(Net(lambda net, x: net.a(opened(opened(x)[0]))), batch, grads=True)
    assert [node.name for node in graph.nodes if node.role == "input"] == ["x.x.0.x"]
    assert not graph.caveats
    assert opened(opened(batch)[0]) is X


def test_inputs_that_cannot_be_measured_are_named():
    class Sample:
        def __init__(self):
            self.x = X

    graph = dotgrad.capture(Net(lambda net, x: net.a(x.x)), Sample(), grads=True)
    assert "inside Sample are not measured" in graph.caveats[-1]


def test_a_function_of_modules_finds_its_model():
    model, criterion = Net(lambda net, x: net.a(x)), nn.MSELoss()
    graph = dotgrad.capture(lambda x: criterion(model(x), x), X)
    assert placed(graph) == [("AddmmBackward0", "a"), ("MseLossBackward0", "criterion")]


def test_ops_of_other_threads_are_not_misplaced():
    def body(net, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(net.b(x)))
        thread.start()
        thread.join()
        return net.a(x) + results[0]

    graph = dotgrad.capture(Net(body), X)
    assert {node.module for node in ops(graph)} == {None}
    assert "threads" in graph.caveats[0]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Net(lambda net, x: net.a(x).argmax()), "argmax"),
        (Net(lambda net, x: net.a(x).detach()), r"detach\(\) at .*test_capture.py:\d+"),
        (Net(lambda net, x: torch.no_grad()(net.a)(x)), "no_grad"),
        (Net(lambda net, x: torch.distributions.Normal(net.a(x), 1).sample()), r"by sample\(\), "),
        (Net(lambda net, x: encode(net, x)), r"by encode\(\), which runs under torch.no_grad"),
        (Net(in_no_grad), r"by torch.no_grad\(\) at"),
        (Net(lambda net, x: torch.inference_mode()(net.a)(x)), "inference_mode"),
        (Net(lambda net, x: net.a(x)).requires_grad_(False), "frozen"),
    ],
)
def test_an_output_without_a_graph_names_the_cause(model, cause):
    graph = dotgrad.capture(model, X)
    assert re.search(f"No output needs a gradient: .*{cause}", graph.caveats[0])
    assert graph.kind_counts()["forward"]
    assert not graph.kind_counts()["op"]
    with pytest.raises(dotgrad.DotgradError, match=cause):
        dotgrad.capture(model, X, time=True)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    def meddle(net, x):
        net.a.weight.data.clamp_(0, 0.01)
        net.a.bias.data = torch.zeros(4)
        net.a(x).sum().backward()
        net.b.register_forward_hook(lambda *_: None)
        y = net.norm(F.dropout(net.a(x))) + net.table(torch.tensor([0, 1]))
        net.eval()
        return y[99] if fails else y

    model = Net(meddle)
    model.norm, model.table = nn.BatchNorm1d(4), nn.Embedding(2, 4, max_norm=0.01)
    model.a.weight.grad = torch.ones(4, 4)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    random = torch.get_rng_state()
    if fails:
        with pytest.raises(IndexError):
            dotgrad.capture(model, X)
    else:
        dotgrad.capture(model, X)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert model.a.weight.grad.eq(1).all()
    assert model.a.bias.grad is None
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert not nn.modules.module._global_forward_hooks
    assert not torch.overrides.has_torch_function((X,))
    assert torch.get_rng_state().equal(random)


def test_lazy_modules_are_initialised():
    graph = dotgrad.capture(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), X)
    assert graph.parameter_count() == 4 * 3 + 3 + 3 + 3


def test_a_lazy_module_keeps_nothing_of_the_probe():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    dotgrad.capture(model, X + 5, grads=True)
    assert [type(each) for each in model] == [nn.LazyLinear, nn.LazyBatchNorm1d]
    assert all(each.has_uninitialized_params() for each in model)
    twin = nn.Sequential(nn.Linear(7, 4), nn.BatchNorm1d(4))
    model.load_state_dict(twin.state_dict())
    x = torch.randn(3, 7)
    assert torch.equal(model(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not model[1]._forward_pre_hooks


def test_flags_in_closures_are_put_back_and_logs_stay():
    is_first, flags, log = True, {"warm": False}, []

    def function(net, x):
        nonlocal is_first
        is_first, flags["warm"] = False, True
        log.append(1)
        return net.a(x)

    dotgrad.capture(Net(function), X)
    assert (is_first, flags, log) == (True, {"warm": False}, [1])


@pytest.mark.parametrize("held", [lambda one: nn.Parameter(one, requires_grad=False), torch.clone])
def test_statistics_outside_buffers_are_restored(held):
    model = Net(lambda net, x: F.batch_norm(net.a(x), net.mean, net.var, training=True))
    model.mean, model.var = held(torch.zeros(4)), held(torch.ones(4))
    dotgrad.capture(model, X)
    assert (model.mean.tolist(), model.var.tolist()) == ([0] * 4, [1] * 4)


def test_a_large_parameter_is_restored():
    model = nn.Embedding(5000, 4, max_norm=0.01)
    before = model.weight.clone()
    dotgrad.capture(model, torch.tensor([0, 1]))
    assert model.weight.equal(before)


def test_from_tensor_works_after_backward_and_with_a_dict():
    w = torch.ones(3, requires_grad=True)
    loss = Double.apply(w.sin()).sum()
    loss.backward()
    graph = dotgrad.from_tensor(loss, {"w": w})
    assert [node.op or node.name for node in graph.nodes] == [
        "w",
        "SinBackward0",
        "DoubleBackward",
        "SumBackward0",
        None,
    ]


def test_a_deep_graph_is_freed_without_a_crash():
    program = f"""
import runpy, torch, dotgrad
from dotgrad.producer.capture.walk import AutogradGraph
model = runpy.run_path({str(CORPUS / "unrolled_rnn.py")!r})["UnrolledRNN"]()
model.cell = torch.nn.RNNCell(8, 32)
graph = dotgrad.capture(model, torch.randn(1, 7000, 8))
y = torch.ones(1, requires_grad=True)
for step in range(50_000):
    middle, y = y, y + 1
AutogradGraph([y])
del y, middle
print(1 + max(node.call or 0 for node in graph.nodes))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "7000\n"), done.stderr


def test_fake_cuda_tensors_keep_their_device():
    from torch._subclasses import FakeTensorMode

    if not torch.backends.cuda.is_built():
        pytest.skip("autograd takes fake CUDA tensors only in a CUDA build of torch")
    with FakeTensorMode(), torch.device("cuda"):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        graph = dotgrad.capture(model, torch.randn(2, 3, 8, 8))
    assert {node.device for node in graph.nodes} == {"cuda:0"}
    assert [label(node.op) for node in ops(graph)] == ["Conv", "BatchNorm"]


def test_an_output_without_a_tensor_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="holds no tensor"):
        dotgrad.capture(Net(lambda net, x: 3), X)
