import io
import random
import warnings
from itertools import pairwise

import pytest

import dotgrad
from dotgrad.readers.hook_log import GRAD_INPUT
from tests.nets import parse
from tests.readers.wrappings import WRAPPINGS
from tests.support import need_module, shared

LOG = """\
Sequential(
  (0): Linear(in_features=6, out_features=2, bias=True)
  (1): Softmax()
)
Inside Sequential backward
grad_input size: torch.Size([4, 2])
grad_output size: torch.Size([4, 2])
grad_input norm: tensor(1.00000e-09 *
       2.5000, device='cuda:0')
Inside Tanh backward
Inside class:Tanh
grad_input size: torch.Size([4, 6])
grad_input norm: nan"""


def input_gradients(graph):
    return [node.grad for node in graph.nodes if GRAD_INPUT in node.attrs]


def read_all(text):
    return dotgrad.read_all(io.StringIO(text))


def test_records_are_chained_last_first():
    graph = parse(LOG + "\nprint('grad_input norm:', grad_input[0].norm())\nValueError: no")
    value, tanh, linear, softmax = graph.nodes
    assert [tanh.module, linear.module] == ["Tanh_1", "Sequential_2.0"]
    assert (value.grad.norm, value.grad.finite, value.shape) == (None, False, (4, 6))
    assert (linear.grad.norm, softmax.grad.norm, softmax.grad.shape) == (2.5e-9, None, (4, 2))
    assert graph.facts.strings() == {
        "records": "Tanh_1 Sequential_2",
        "legacy_hook": "Sequential_2 takes 6 features, but its grad_input is 4×2",
        "error": "ValueError: no",
    }
    assert [edge[:2] for edge in graph.edges() if edge.inferred] == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("name", WRAPPINGS)
def test_wrapped_text_gives_the_same_graph(name):
    assert parse(WRAPPINGS[name](LOG)) == parse(LOG)


def print_sizes(name, module, by_input, by_output):
    return (
        f"{module}\nInside {type(module).__name__} backward\n"
        f"grad_input size: {by_input[0].size()}\ngrad_output size: {by_output[0].size()}\n"
        f"grad_input norm: {by_input[0].norm()!r}\n"
    )


def print_tensors(name, module, by_input, by_output):
    return f"module: {module}\ngrad_input: {by_input}\ngrad_output: {by_output}\n"


def print_one_line(name, module, by_input, by_output):
    gradient = by_input[0]
    return f"{name} | grad_in norm: {gradient.norm():e} | grad_in shape: {tuple(gradient.shape)}\n"


def logged(seed, printer, register="register_full_backward_hook", steps=1):
    """A log, and the true gradients by each layer's input in the last step."""
    torch = need_module("torch")
    nn = torch.nn
    torch.manual_seed(seed)
    widths = random.Random(seed).sample(range(2, 12), 4)
    pairs = pairwise(widths)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in pairs))
    lines = []
    for at, block in enumerate(model):
        getattr(block, register)(lambda *call, at=at: lines.append(printer(f"net.{at}", *call)))
    for _ in range(steps):
        x = torch.randn(3, widths[0], requires_grad=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model(x).square().sum().backward()
    values = [x]
    for block in model:
        for layer in block:
            values.append(layer(values[-1]))
    return "".join(lines), torch.autograd.grad(values[-1].square().sum(), values[:-1])


def assert_match(gradients, truths):
    assert [gradient.shape for gradient in gradients] == [tuple(truth.shape) for truth in truths]
    norms = [truth.norm().item() for truth in truths]
    assert [gradient.norm for gradient in gradients] == pytest.approx(norms, abs=5e-4)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("printer", [print_sizes, print_tensors, print_one_line])
def test_full_hooks_give_the_gradient_by_each_modules_input(printer, seed):
    text, truths = logged(seed, printer, steps=1 + seed % 3)
    graphs = read_all(text)
    assert len(graphs) == 1 + seed % 3
    assert_match(input_gradients(graphs[-1]), truths[::2])
    assert graphs[-1].facts.legacy_hook is None


@pytest.mark.parametrize("seed", range(6))
def test_legacy_hooks_give_the_gradient_by_the_result_of_the_layer_before_the_last(seed):
    text, truths = logged(seed, print_sizes, "register_backward_hook")
    graph = parse(text)
    assert_match([node.grad for node in graph.nodes if node.op == "Linear"], truths[1::2])
    assert graph.facts.legacy_hook


@pytest.mark.parametrize("start", ["Inside Conv2d backward\n", "conv1 | "])
def test_the_printed_model_before_a_log_is_no_record(start):
    record = f"{start}grad_output norm: 2"
    assert parse(f"Net(\n(a): ReLU()\n(b): Tanh()\n)\ntraining\n{record}") == parse(record)


@pytest.mark.parametrize("norm", ["tensor(1.00000e-10 *", "1,5e-3"])
def test_a_norm_that_cannot_be_read_is_refused(norm):
    with pytest.raises(dotgrad.DotgradError, match="cannot read the norm") as error:
        parse(f"grad_output size: (2,)\ngrad_output norm: {norm}")
    assert error.value.line == 2


def test_a_bias_gradient_stays_out_of_the_chain():
    graph = parse(
        "Linear(in_features=5, out_features=5)\ngrad_output size: (8, 5)\ngrad_input size: (5,)"
    )
    assert graph.facts.legacy_hook
    assert [node.shape for node in graph.nodes] == [(5,), (8, 5)]


def test_a_forward_record_can_show_a_legacy_hook():
    graph = parse(
        "Inside Block forward\ninput size: (1, 3)\noutput size: (1, 9)\n"
        "Inside Block backward\ngrad_input size: (1, 9)\ngrad_output size: (1, 9)"
    )
    assert graph.facts.legacy_hook == "Block_1 takes 1×3, but its grad_input is 1×9"


def test_like_records_are_steps_only_where_the_log_shows_it():
    record = "Inside ReLU backward\ngrad_input norm: 1\n"
    (stack,) = read_all(record * 4)
    assert "several steps" in stack.caveats[-1]
    for between in ("step {}\n", "Inside ReLU forward\noutput norm: {}\n"):
        graphs = read_all("".join(between.format(step) + record * 2 for step in range(3)))
        assert [graph.kind_counts()["op"] for graph in graphs] == [2, 2, 2]


@pytest.mark.parametrize(
    ("value", "norm", "shape"),
    [
        ("(tensor([[3., 0.],\n [0., -4.]]), None)", 5, (2, 2)),
        ("(tensor(-2.),)", 2, ()),
        ("tensor(1.00000e-02 *\n [ 3.0000,  4.0000])", 0.05, (2,)),
        ("tensor([[1., ..., 2.],\n [3., ..., 4.]])", None, (2, None)),
    ],
)
def test_printed_tensors(value, norm, shape):
    gradient = parse(f"grad_output: {value}").nodes[0].grad
    assert (gradient.norm, gradient.shape) == (norm and pytest.approx(norm), shape)


def test_the_cnn3d_sample():
    graph = dotgrad.read(shared("samples/hook-log-cnn3d.txt"))
    norms = [gradient.norm for gradient in input_gradients(graph)]
    assert norms == [3.1152e-12, 8.4753e-12, 1.4033e-11, 1.3390e-10]
    assert len(graph.facts.records) == 4
    assert (len(graph.nodes), graph.nodes[-1].op) == (17, "Softmax")
    assert graph.facts.legacy_hook


def test_published_logs():
    tutorial = dotgrad.read(shared("wild/hook-logs/tutorial-hooks-markdown.txt"))
    assert [node.shape for node in tutorial.nodes] == [(1, 10, 12, 12), (1, 20, 8, 8)]
    assert tutorial.facts.legacy_hook is None
    raw = dotgrad.read(shared("wild/hook-logs/full-backward-hook.txt"))
    assert [node.grad.norm for node in raw.nodes] == pytest.approx([1.10027, 2**0.5], rel=1e-5)
