"""Live models with one known fault each, and healthy ones that invite a false alarm."""

import linecache
import re
import runpy

import pytest

import dotgrad
from tests.support import CORPUS, need_module

torch = need_module("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """Three layers, and a forward that the test supplies."""

    def __init__(self, forward, **extra):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.run = forward
        for name, part in extra.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def findings(model, x=None, **options):
    x = torch.randn(4, 8) if x is None else x
    return dotgrad.check(dotgrad.capture(model, x, grads=True, **options)).findings


def only(model, rule, severity="warning", **options):
    (finding,) = findings(model, **options)
    assert (finding.rule, finding.severity) == (rule, severity)
    return finding


def lines_in(finding):
    """The code on each line of this file that the finding names."""
    numbers = re.findall(r"test_models\.py:(\d+)", finding.text)
    return [linecache.getline(__file__, int(number)) for number in numbers]


def stack(depth, activation, std=None):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), activation()) for _ in range(depth)))
    for layer in model if std else ():
        nn.init.normal_(layer[0].weight, std=std)
    return model


def in_no_grad(h):
    with torch.no_grad():
        return h * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("cut", "spelled"),
    [
        (lambda h: h.detach(), ".detach()"),
        (lambda h: h.detach_(), ".detach_()"),
        (lambda h: h.data, ".data"),
        (lambda h: torch.ones(4, 8) * h.sum().item(), ".item()"),
        (lambda h: torch.ones(4, 8) * float(h.sum()), "float("),
        (lambda h: torch.tensor(h.tolist()), ".tolist()"),
        (lambda h: torch.from_numpy(h.numpy(force=True)), ".numpy("),
        (lambda h: torch.tensor(h), "torch.tensor("),
        (lambda h: F.one_hot(h.argmax(1), 8).float(), "argmax("),
        (in_no_grad, "torch.no_grad()"),
    ],
)
def test_a_cut_is_named_with_its_line(cut, spelled):
    finding = only(Net(lambda net, x: net.c(cut(net.b(net.a(x))))), "detached")
    assert finding.where == "a and b"
    assert spelled in finding.text
    (line,) = lines_in(finding)
    assert spelled.rstrip(")") in line


def test_modules_run_under_no_grad_are_one_finding():
    def forward(net, x):
        with torch.no_grad():
            h = net.a(x)
            h = net.b(h)
        return net.c(h)

    finding = only(Net(forward), "detached")
    assert finding.where == "a and b"
    assert "with torch.no_grad()" in lines_in(finding)[0]


def test_logging_is_not_taken_for_the_cut():
    def forward(net, x):
        h = net.a(x)
        net.mean = h.mean().item()
        y = net.c(net.b(h.detach()))
        net.peak = y.detach().max()
        return y

    (line,) = lines_in(only(Net(forward), "detached"))
    assert "h.detach()" in line


def test_two_cuts_are_two_findings():
    def forward(net, x):
        h = net.a(x).detach()
        return net.c(net.b(h).data)

    assert [(one.rule, one.where) for one in findings(Net(forward))] == [
        ("detached", "a"),
        ("detached", "b"),
    ]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_cut_inside_a_checkpoint(reentrant):
    from torch.utils.checkpoint import checkpoint

    def forward(net, x):
        return checkpoint(lambda h: net.c(h) + net.b(h).detach(), net.a(x), use_reentrant=reentrant)

    finding = only(Net(forward), "detached")
    assert (finding.where, bool(lines_in(finding))) == ("b", not reentrant)
    if reentrant:
        assert dotgrad.check(dotgrad.capture(Net(forward), torch.randn(4, 8))).findings == []


def test_the_advised_option_silences_a_cut_that_is_meant():
    graph = dotgrad.capture(Net(lambda net, x: net.c(net.b(net.a(x)).detach())), torch.randn(4, 8))
    (finding,) = dotgrad.check(graph).findings
    (advised,) = re.findall("--ignore '(.*?)'", finding.text)
    assert dotgrad.check(graph, ignore=advised).findings == []


def test_a_dropped_result_blames_no_line():
    finding = only(Net(lambda net, x: (net.a(x), net.c(net.b(x)))[1]), "detached")
    assert (finding.where, lines_in(finding)) == ("a", [])


def test_unused_and_frozen():
    model = Net(lambda net, x: net.c(net.a(x)))
    model.a.requires_grad_(False)
    assert [one[:3] for one in findings(model)] == [
        ("unused", "warning", "b"),
        ("frozen", "info", "a"),
    ]


def test_one_output_without_a_graph():
    def forward(net, x):
        y = net.c(net.b(net.a(x)))
        return {"scores": y, "metric": y.detach().mean(), "best": y.argmax()}

    assert only(Net(forward), "no-graph", "info").where == "metric"


def test_of_two_consumers_the_one_that_makes_the_nan_is_named():
    def forward(net, x):
        h = net.a(x) * torch.arange(8)
        large = 100 * h.abs()
        return net.c(net.b(large + h.pow(2).sqrt()))

    finding = only(Net(forward), "non-finite", "error")
    assert finding.text.startswith("Sqrt")
    assert "sqrt()" in lines_in(finding)[0]

    def forked(net, x):
        h = (net.a(x) * torch.arange(8)).abs()
        return net.c(net.b(100 * h + h.sqrt() + 100 * h))

    assert only(Net(forked), "non-finite", "error").text.startswith("Sqrt")


def test_a_nan_that_is_masked_is_told_from_one_that_spreads():
    def masked(net, x):
        return net.c(net.b(net.a(x)).relu().sqrt())

    def both(net, x):
        return net.c(net.b((net.a(x) * torch.arange(8)).abs() ** 0.5).relu().sqrt())

    assert "masks it" in only(Net(masked), "non-finite", "info").text
    assert only(Net(both), "non-finite", "error").text.startswith("Pow")


@pytest.mark.parametrize(
    "feature",
    [lambda x: (x - x).square().sqrt(), lambda x: x.relu().sqrt()],
    ids=["bare", "masked"],
)
def test_a_nan_on_the_way_to_the_input_alone_is_no_fault(feature):
    model = Net(lambda net, x: net.c(net.b(net.a(x))) + feature(x))
    assert "No parameter gets it" in only(model, "non-finite", "info").text


def test_a_nan_for_the_input_is_not_blamed_for_that_of_a_parameter():
    def forward(net, x):
        return net.c(net.b((net.a(x) * torch.arange(8)).abs() ** 0.5)) + (x - x).sqrt()

    assert only(Net(forward), "non-finite", "error").text.startswith("Pow")


needs_saved_tensors = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides saved tensors"
)


@needs_saved_tensors
def test_a_nan_of_the_forward_pass_is_traced_there():
    model = Net(lambda net, x: net.c(net.b(net.a(x).log())))
    finding = only(model, "non-finite", "error", loss=lambda y: y.square().mean())
    assert finding.text.startswith("Log (")
    assert "in the forward pass" in finding.text


@needs_saved_tensors
def test_an_overwritten_tensor_is_tied_to_its_op_and_to_the_write():
    def forward(net, x):
        h = net.b(net.a(x)).sigmoid()
        h += 1
        return net.c(h)

    finding = only(Net(forward), "backward-failed", "error")
    saver, writer = lines_in(finding)
    assert ".sigmoid()" in saver
    assert "h += 1" in writer


@pytest.mark.parametrize("depth", [16, 80])
def test_a_deep_sigmoid_stack_is_one_finding_even_where_it_underflows(depth):
    finding = only(stack(depth, nn.Sigmoid), "vanishing")
    assert "Sigmoid ops" in finding.text
    assert depth - 9 <= int(finding.where.split(".")[0]) <= depth - 5


def test_large_weights_explode():
    assert "Linear ops" in only(stack(12, nn.Identity, std=2), "exploding").text


def test_an_unrolled_cell_explodes_through_time():
    def forward(net, x):
        for _ in range(40):
            x = net.b(x) * 4
        return net.c(x)

    only(Net(lambda net, x: forward(net, net.a(x))), "exploding")


def test_a_saturated_gate_is_named():
    finding = only(Net(lambda net, x: net.c((net.b(net.a(x)) - 30).sigmoid())), "vanishing")
    assert "A saturated Sigmoid" in finding.text


def test_a_dead_relu_is_one_finding():
    model = stack(3, nn.ReLU)
    nn.init.constant_(model[1][0].bias, -100)
    nn.init.constant_(model[2][0].bias, 1)
    finding = only(model, "zero")
    assert finding.where == "1.1"
    assert "dead" in finding.text


def test_a_network_of_zeros_is_stuck():
    model = Net(lambda net, x: net.c(net.b(net.a(x)).tanh()))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert "all-zero weight" in only(model, "zero").text


@pytest.mark.parametrize("norm", [nn.LayerNorm(1), nn.GroupNorm(1, 1)], ids=["layer", "group"])
def test_a_norm_of_one_value_passes_nothing_for_good(norm):
    model = nn.Sequential(nn.Linear(8, 1), norm)
    x = torch.ones(4, 8)  # Whole numbers leave no rounding error in place of the zeros.
    nn.init.ones_(model[0].weight)
    nn.init.ones_(model[0].bias)
    assert "by itself" in only(model, "zero", x=x, loss=torch.sum).text


@pytest.mark.parametrize("after", [lambda gate: gate, lambda gate: F.dropout(gate).view(4, 8)])
def test_a_dead_gate_is_one_finding_for_both_factors(after):
    model = Net(lambda net, x: net.c(net.a(x) * after((net.b(x) - 100).relu())))
    finding = only(model, "zero")
    assert finding.where == "ReLU"
    assert ": a and b." in finding.text


def test_a_dead_gate_on_a_living_trunk_is_no_zero_initialisation():
    only(Net(lambda net, x: net.c((h := net.a(x)) + net.b(x) * (h - 100).relu())), "zero")


def test_a_hook_that_zeroes_the_gradient_is_no_zero_initialisation():
    def forward(net, x):
        h = net.a(x)
        h.register_hook(torch.zeros_like)
        return net.c(net.b(h))

    assert "hook" in only(Net(forward), "zero").text


def test_a_function_whose_backward_returns_nothing():
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda _context, x: x * 2)
        backward = staticmethod(lambda _context, _gradient: None)

    finding = only(Net(lambda net, x: net.c(Forgetful.apply(net.b(net.a(x))))), "zero")
    assert finding.where == "Forgetful"


def test_rounding_passes_no_gradient():
    finding = only(Net(lambda net, x: net.c(net.b(net.a(x) * 9).round())), "zero")
    assert "straight-through" in finding.text


TARGET = torch.tensor([0, 1, 2, 3])


@pytest.mark.parametrize(
    ("last", "loss", "faulty"),
    [
        (nn.Softmax(1), lambda y: F.cross_entropy(y, TARGET), True),
        (nn.Softmax(1), lambda y: F.cross_entropy(y.view(2, 2, 8).flatten(0, 1), TARGET), True),
        (nn.Sigmoid(), lambda y: F.binary_cross_entropy_with_logits(y, torch.ones(4, 8)), True),
        (nn.Softmax(1), lambda y: F.cross_entropy(torch.stack([*y]), TARGET), True),
        (nn.Softmax(1), lambda y: F.cross_entropy(torch.cat([y, y.log()], 1), TARGET), False),
        (nn.Softmax(1), lambda y: F.cross_entropy(y * 30, TARGET), False),
        (nn.Softmax(1), lambda y: F.cross_entropy(y @ torch.randn(8, 8), TARGET), False),
        (nn.Sigmoid(), lambda y: F.multilabel_soft_margin_loss(y, torch.ones(4, 8)), True),
        (nn.Sigmoid(), lambda y: F.soft_margin_loss(y, torch.ones(4, 8)), True),
        (nn.Sigmoid(), lambda y: F.binary_cross_entropy(y, torch.ones(4, 8)), False),
        (nn.Sigmoid(), lambda y: F.binary_cross_entropy_with_logits(y.logit(), y), False),
        (nn.Softmax(1), lambda y: F.cross_entropy(y.log(), y), False),
        (nn.Softmax(1), lambda y: F.nll_loss(y.log(), TARGET), False),
        (nn.LogSoftmax(1), lambda y: F.cross_entropy(y, TARGET), False),
    ],
)
def test_double_softmax(last, loss, faulty):
    found = findings(nn.Sequential(nn.Linear(8, 8), last), loss=loss)
    assert [(one.rule, one.where) for one in found] == [("double-softmax", "1")] * faulty


def test_double_softmax_through_steps_and_dropout():
    def forward(net, x):
        return net.drop(torch.stack([net.c(net.b(net.a(row))).softmax(-1) for row in x]))

    model = Net(forward, drop=nn.Dropout(0.1))
    only(model, "double-softmax", loss=lambda y: F.cross_entropy(y, TARGET))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(8, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][-1])


class StochasticDepth(nn.Module):
    def forward(self, x):
        return x * torch.zeros(len(x), 1)


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    return layer


def convolutions(depth, norm):
    layers = ([nn.Conv2d(4, 4, 3, padding=1), norm(4), nn.ReLU()] for _ in range(depth))
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    return nn.Sequential(*(part for layer in layers for part in layer), *pool)


HEALTHY = {
    "biases before BatchNorm": lambda: (convolutions(6, nn.BatchNorm2d), (2, 4, 8, 8)),
    "untrained BatchNorm": lambda: (convolutions(24, nn.BatchNorm2d).eval(), (2, 4, 8, 8)),
    "global pooling of a large map": lambda: (convolutions(4, nn.Identity), (1, 4, 400, 400)),
    "attention with a key bias": lambda: (
        Net(lambda net, x: F.scaled_dot_product_attention(net.a(x), net.b(x), net.c(x))),
        (2, 5, 8),
    ),
    "encoder": lambda: (
        nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(12))),
        (5, 2, 8),
    ),
    "zero head": lambda: (nn.Sequential(stack(2, nn.Tanh), zeroed(nn.Linear(8, 3))), (4, 8)),
    "zero gamma": lambda: (
        Net(lambda net, x: net.c(x + net.n(net.b(net.a(x)))), n=zeroed(nn.BatchNorm1d(8))),
        (4, 8),
    ),
    "zero gate": lambda: (
        Net(lambda net, x: net.c(x + net.b(net.a(x)) * net.g(x)), g=zeroed(nn.Linear(8, 8, False))),
        (4, 8),
    ),
    "scalar gate": lambda: (
        Net(
            lambda net, x: net.c(x + net.gate.tanh() * net.b(net.a(x))),
            gate=nn.Parameter(torch.zeros(1)),
        ),
        (4, 8),
    ),
    "low-rank adapter": lambda: (
        Net(
            lambda net, x: net.c(net.a(x) + 2 * net.up(net.b(x))), up=zeroed(nn.Linear(8, 8, False))
        ),
        (2, 4, 8),
    ),
    "layer scale": lambda: (
        Net(
            lambda net, x: net.c(x + net.scale * net.b(net.a(x))),
            scale=nn.Parameter(torch.full((8,), 1e-7)),
        ),
        (4, 8),
    ),
    "dropped branch": lambda: (
        Net(lambda net, x: net.c(x + net.drop(net.b(net.a(x)))), drop=StochasticDepth()),
        (4, 8),
    ),
    "one RNN step": lambda: (Recurrent(nn.GRU), (1, 2, 8)),
    "long RNN": lambda: (Recurrent(nn.RNN), (80, 2, 8)),
    "long GRU": lambda: (Recurrent(nn.GRU), (80, 2, 8)),
    "long LSTM": lambda: (Recurrent(nn.LSTM), (80, 2, 8)),
}


@pytest.mark.parametrize("loss", [None, lambda y: (y - 1).square().mean()], ids=["random", "mse"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_give_no_warning(name, loss):
    model, shape = HEALTHY[name]()
    found = findings(model, torch.randn(shape), loss=loss)
    assert [one for one in found if one.severity != "info"] == []


class Attending(nn.Module):
    """Reads the first of many tokens, through attention with small weights."""

    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.dropout = dropout  # With any, a CPU spells attention out.
        for layer in self.layers:
            nn.init.normal_(layer.weight, std=0.02)

    def forward(self, x):
        *projections, out, pool, head = self.layers
        parts = (layer(x)[:, None] for layer in projections)
        x = x + out(F.scaled_dot_product_attention(*parts, dropout_p=self.dropout)[:, 0])
        return head(pool(x[:, 0]).tanh())


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("tokens", [8, 256])
def test_fresh_queries_and_keys_have_not_vanished(tokens, dropout):
    x = torch.randn(4, tokens, 16)
    assert findings(Attending(dropout), x, loss=lambda y: F.cross_entropy(y, TARGET)) == []


def test_saturated_attention_has_vanished():
    def forward(net, x):
        scores = net.a(x) @ net.b(x).T + 40 * torch.eye(4)
        return scores.softmax(-1) @ net.c(x)

    assert "A saturated Softmax" in findings(Net(forward))[0].text


def test_fading_through_time_is_mentioned():
    finding = only(Recurrent(nn.RNN), "vanishing", "info", x=torch.randn(100, 2, 8))
    assert "of the 100 steps" in finding.text


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["ResidualCNN", "Transformer", "UnrolledRNN", "UNet"])
def test_the_corpus_is_healthy(name, training):
    file = {"ResidualCNN": "residual_cnn", "UnrolledRNN": "unrolled_rnn"}.get(name, name.lower())
    namespace = runpy.run_path(str(CORPUS / f"{file}.py"))
    graph = dotgrad.capture(
        namespace[name]().train(training), *namespace["example_inputs"], grads=True
    )
    result = dotgrad.check(graph)
    assert (result.fails(), result.skipped) == (False, [])


@pytest.mark.parametrize("divisor", [4, 0.5, torch.tensor(4)])
def test_a_division_by_the_batch_size_is_not_blamed_for_a_nan_target(divisor):
    def loss(y):
        return (torch.full_like(y, torch.nan) - y).sum() / divisor

    finding = only(nn.Linear(8, 8), "non-finite", "error", loss=loss)
    assert "the data that goes into Sub" in finding.text
