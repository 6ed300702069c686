"""Exports hold what needs no gradient too: inputs, frozen layers, masks, indices and cuts."""

import json
import runpy
import weakref

import networkx as nx
import pytest

import dotgrad
from dotgrad.base.collector import collector_paused
from dotgrad.model import ops
from dotgrad.view.build import view_of
from tests.support import CORPUS, need_module

torch = need_module("torch")
nn, F = torch.nn, torch.nn.functional
StorageWeakRef = need_module("torch.multiprocessing.reductions").StorageWeakRef

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
SEES_INSIDE = hasattr(torch.overrides, "redispatch_function")
sees_indexing = pytest.mark.skipif(torch.__version__ < "2.2", reason="modes miss `x[0]` here")


class Net(nn.Module):
    def __init__(self, function, frozen=""):
        super().__init__()
        self.function = function
        for name in "abc":
            self.add_module(name, nn.Linear(4, 4).requires_grad_(name not in frozen))

    def forward(self, x, **others):
        return self.function(self, x, **others)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(()))

    def forward(self, **given):
        return self.function(self.weight, **given)


def flow(graph):
    return nx.MultiDiGraph([(edge.source, edge.target) for edge in graph.edges()])


def behind(graph, output=0):
    """The names of the tensors that an output depends on."""
    nodes = nx.ancestors(flow(graph), graph.outputs[output])
    return {graph.nodes[node].name for node in nodes} - {None}


def forward_ops(graph):
    return [node for node in graph.nodes if node.kind == "forward"]


def cuts(graph):
    view = view_of(dotgrad.collapse(graph))
    return [(one.source.title, one.label, one.target.title) for one in view.arrows() if one.label]


def layer_types(graph):
    stored = json.loads(dotgrad.render(dotgrad.collapse(graph), "json"))
    return sorted((layer["name"] or "", layer["type"]) for layer in stored["layers"])


def through_view(a, b, c):
    out = torch.zeros(2, 3, 4)
    out[0].copy_(a)
    out[1, :, :2].add_(b[:, :2])
    return out


def earlier_view(a, b, c):
    whole = a * 1
    row = whole[0]
    whole.mul_(b)
    return row


def other_row(a, b, c):
    whole = a * 1
    row = whole[0]
    whole[1] = b[0]
    return row


def other_columns(a, b, c):
    whole = a * 1
    left, right = whole[:, :2], whole[:, 2:]
    left.mul_(b[:, :2])
    return right


def read_before_write(a, b, c):
    whole = a * 1
    early = whole.exp() * 1
    whole += b
    return early


def overwritten(a, b, c):
    return (a * 1).copy_(b)


def assigned(a, b, c):
    whole = a * 1
    whole[torch.tensor([0])] = c[0]
    return whole


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x, factor)
        return x * factor.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


FLOWS = [
    *(through_view, earlier_view, other_row, other_columns, read_before_write, overwritten),
    assigned,
    lambda a, b, c: torch.zeros_like(a) + b.type_as(c) + c.new_ones(4),
    lambda a, b, c: a.view_as(b).to(c),
    lambda a, b, c: torch.cat([a, c]).softmax(0),
    lambda a, b, c: F.linear(a, b, c[:, 0]),
    lambda a, b, c: F.scaled_dot_product_attention(a[None], b[None], c[None]),
    lambda a, b, c: torch.einsum("ij,kj->ik", a, c),
    lambda a, b, c: F.layer_norm(a, (4,), b[0]),
    lambda a, b, c: Scale.apply(a * 2, b),
]


@sees_indexing
@pytest.mark.parametrize("trained", ["", "a", "b", "abc"])
@pytest.mark.parametrize("function", FLOWS)
def test_an_output_depends_on_the_inputs_that_change_it(function, trained):
    torch.manual_seed(0)
    values = {name: torch.randn(3, 4) for name in "abc"}
    result = function(**values)
    telling = {
        name for name in values if not function(**values | {name: -values[name]}).equal(result)
    }
    given = {name: one.clone().requires_grad_(name in trained) for name, one in values.items()}
    graph = dotgrad.capture(Call(lambda weight, **given: function(**given) * weight), kwargs=given)
    # A write to a tensor with a gradient is a node of autograd's behind all views of that tensor.
    assert telling <= behind(graph) - {"weight"} <= (set(values) if trained else telling)
    assert nx.is_directed_acyclic_graph(flow(graph))
    assert not graph.caveats


SPELLINGS = [
    *(lambda x: x[0], lambda x: x[:, 1:], lambda x: x[None], lambda x: x[[0, 2]]),
    *(lambda x: x.double(), lambda x: x.to(torch.float16), lambda x: x.T, lambda x: x.mT),
    *(lambda x: 1 - x, lambda x: 2 * x, lambda x: x / 3, lambda x: x**2, lambda x: -x),
    *(lambda x: x.square(), lambda x: x.clip(max=1), lambda x: x.flatten(), lambda x: x @ x.T),
    *(lambda x: x.chunk(2, 1)[1], lambda x: x.narrow(0, 1, 2), lambda x: x.t().contiguous()),
    *(lambda x: x.exp().relu_(), lambda x: x.softmax(-1), lambda x: x.mean(1, keepdim=True)),
    *(lambda x: torch.einsum("ij,kj->ik", x, x), lambda x: torch.concat([x, x], dim=1)),
    *(lambda x: F.gelu(x, approximate="tanh"), lambda x: F.leaky_relu(x, 0.2)),
    *(lambda x: F.pad(x, (1, 1)), lambda x: F.layer_norm(x, (4,), eps=0.25)),
    *(lambda x: x.masked_fill(X > 0, -2.0), lambda x: x.transpose(0, 1)),
    lambda x: F.max_pool2d(x[None], 2, stride=1),
]


@sees_indexing
@pytest.mark.parametrize("function", SPELLINGS)
def test_a_forward_node_reads_as_autograds_node_for_the_same_call(function):
    def last_op(x):
        graph = dotgrad.capture(Call(lambda weight, x: (function(x), weight * 1)), kwargs={"x": x})
        found = nx.ancestors(flow(graph), graph.outputs[0])
        nodes = [graph.nodes[node] for node in sorted(found) if graph.nodes[node].op]
        return ([node for node in nodes if not ops.is_move(node.op)] or nodes)[-1]

    ours, theirs = last_op(X), last_op(X.clone().requires_grad_())
    assert (ours.kind, theirs.kind) == ("forward", "op")
    assert (ops.label(ours.op), ours.dtype) == (ops.label(theirs.op), theirs.dtype)
    assert ours.shape == function(X).shape
    own = {"chunks", "length", "equation", "mode"}  # Of calls that autograd spells otherwise.
    assert {one for one in ours.attrs if one[0] not in own} <= set(theirs.attrs) or not SEES_INSIDE


def test_a_call_that_changes_nothing_makes_no_node():
    def function(net, x):
        x = F.dropout(x.contiguous().float().to("cpu"), 0.5, training=False)
        return net.a(F.dropout(x, 0.0, inplace=True))

    graph = dotgrad.capture(Net(function), X)
    assert not forward_ops(graph)
    assert graph.facts.idle_ops == 0


@pytest.mark.parametrize("x", [X, X[None], X[0]])
def test_a_frozen_weight_fills_the_empty_slot_of_its_product(x):
    graph = dotgrad.capture(Net(lambda net, x: net.b(net.a(x)), frozen="b"), x)
    places = {
        graph.nodes[link.source].name: (graph.nodes[link.target].op, link.slot)
        for link in graph.links
    }
    assert places["b.weight"] == ("AddmmBackward0", 2)
    assert places["b.bias"] == ("AddmmBackward0", 0)
    assert places["x"] == ("AddmmBackward0", 1)
    assert [node.kind for node in graph.nodes if node.module == "b" and node.name] == ["value"] * 2


def test_inputs_and_buffers_have_their_names():
    def function(net, x, batch):
        net.state = net.state + batch["tokens"]
        return net.norm(net.a(x * net.table + net.state))

    model = Net(function)
    model.norm, model.state = nn.BatchNorm1d(4), torch.zeros(4)
    model.register_buffer("table", torch.ones(4))
    batch = {"tokens": torch.arange(4), "spare": torch.ones(2)}
    for run in (model, lambda x, batch: model(x, batch=batch)):
        graph = dotgrad.capture(run, X, kwargs={"batch": batch})
        assert {one.name: (one.role, one.dtype) for one in graph.nodes if one.kind == "value"} == {
            "x": ("input", "float32"),
            "batch.tokens": ("input", "int64"),
            "batch.spare": ("input", "float32"),
            "table": ("buffer", "float32"),
            "state": ("buffer", "float32"),
        }
        assert (len(forward_ops(graph)), graph.facts.idle_ops) == (3, 0)


def without_gradients(net, x):
    with torch.no_grad():
        hidden = net.a(x).relu()
    return net.b(hidden)


@sees_indexing
@pytest.mark.parametrize(
    ("function", "cut", "words"),
    [
        (lambda net, x: net.b(net.a(x).relu().detach()), ("ReLU", "detach", "Linear"), ".detach()"),
        (without_gradients, ("ReLU", "no_grad", "Linear"), "no_grad()"),
        (lambda net, x: net.b(x[net.a(x).argmax(0)]), ("Linear", "argmax", "Argmax"), "argmax()"),
        (lambda net, x: net.b(x[net.a(x).topk(2, 0)[1]]), ("Topk", "topk", "Index"), "topk()"),
    ],
)
def test_a_cut_is_a_marked_edge_and_check_names_it(function, cut, words):
    graph = dotgrad.capture(Net(function, frozen="c"), X)
    assert cuts(graph) == [cut]
    assert behind(graph) == {"x", "a.weight", "a.bias", "b.weight", "b.bias"}
    (finding,) = dotgrad.check(graph, ignore="frozen").findings
    assert (finding.rule, finding.where) == ("detached", "a")
    assert words in finding.text


def test_work_that_reaches_no_output_is_counted():
    def function(net, x):
        hidden = net.a(x)
        net.log = hidden.detach().abs().mean()
        return hidden

    graph = dotgrad.capture(Net(function), X)
    assert (forward_ops(graph), graph.facts.idle_ops) == ([], 3)


def test_a_tensor_from_numpy_is_said_to_be_unexplained():
    pytest.importorskip("numpy")
    graph = dotgrad.capture(Net(lambda net, x: net.a(torch.from_numpy(x.numpy() * 2))), X)
    assert "No torch call leads from x to an output" in graph.caveats[0]
    assert "1 tensor, drawn as input to a. Data is not followed through NumPy" in graph.caveats[1]


def test_scalars_are_attributes_and_differ_in_a_diff():
    def export(scale, rate):
        def function(net, x):
            return F.dropout(F.layer_norm(net.a(x) * scale, (4,), eps=0.5), rate)

        return dotgrad.capture(Net(function), X)

    graph = export(0.25, 0.1)
    found = {pair for node in graph.nodes for pair in node.attrs}
    assert found >= {("other", "0.25"), ("eps", "0.5"), ("p", "0.1")}
    assert ("", "Dropout") in layer_types(graph)
    assert len(dotgrad.diff(graph, export(0.5, 0.2)).changes) == 2


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1)
    return nn.Sequential(nn.Linear(4, 4), layer, nn.GRU(4, 4)), X[None]


def convolutions():
    layers = [nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2)), X[None, None]


def decoder():
    namespace = runpy.run_path(str(CORPUS / "decoder.py"))
    return namespace["Decoder"](), *namespace["example_inputs"]


@pytest.mark.parametrize("build", [encoder, convolutions, decoder])
def test_frozen_layers_are_the_layers_that_they_are_when_trained(build):
    if build is encoder and not SEES_INSIDE:
        pytest.skip("this torch runs multi_head_attention_forward as one call")
    model, x = build()
    trained = dotgrad.capture(model, x)
    for parameter in [*model.parameters()][:-1]:
        parameter.requires_grad_(False)
    frozen = dotgrad.capture(model, x)
    assert layer_types(frozen) == layer_types(trained)
    assert behind(frozen) == behind(trained)


def test_it_works_on_meta():
    model = Net(lambda net, x: net.b(net.a(x)), frozen="a").to("meta")
    graph = dotgrad.capture(model, X.to("meta"))
    assert behind(graph) == {"x", "a.weight", "a.bias", "b.weight", "b.bias"}


@pytest.mark.parametrize("frozen", [0, 2, -1])
@pytest.mark.parametrize("build", [encoder, convolutions])
def test_measuring_changes_no_structure(build, frozen):
    model, x = build()
    for parameter in [*model.parameters()][:frozen]:
        parameter.requires_grad_(False)
    plain, measured = dotgrad.capture(model, x), dotgrad.capture(model, x, grads=True)
    assert dotgrad.diff(plain, measured).changes == []
    assert dotgrad.diff(measured, plain).changes == []


def test_no_tensor_lives_longer_or_is_kept_from_swapping():
    def function(net, x):
        hidden = net.a(x)
        gone = weakref.ref(hidden)
        hidden = hidden.relu()
        assert gone() is None
        assert not weakref.getweakrefs(hidden)
        return net.b(hidden)

    assert len(forward_ops(dotgrad.capture(Net(function, frozen="a"), X))) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_script_module_is_one_op():
    model = Net(lambda net, x: net.b(net.a(x.exp())), frozen="a")
    model.a = torch.jit.script(model.a)
    assert behind(dotgrad.capture(model, X)) == {"x", "a.weight", "a.bias", "b.weight", "b.bias"}


def test_trainable_parameters_that_never_run_are_named():
    model = Net(lambda net, x: net.b(net.a(x)), frozen="ab")
    assert "needs a gradient, such as c.weight" in dotgrad.capture(model, X).caveats[0]


@pytest.mark.parametrize("grads", [False, True])
def test_activations_are_freed_without_the_cycle_collector(grads):
    def function(net, x):
        hidden = net.a(x).tanh()
        storages.append(StorageWeakRef(hidden.untyped_storage()))
        return net.b(hidden)

    storages = []
    with collector_paused():
        dotgrad.capture(Net(function, frozen="a"), X, grads=grads)
        assert [storage.expired() for storage in storages] == [True]
