import io

import pytest

import dotgrad
from tests.nets import parse
from tests.support import need_module

torch = need_module("torch")


def norms(depth=3, gain=1.0):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 8) for _ in range(depth)]
    for layer in layers:
        layer.weight.data *= gain
    model = torch.nn.Sequential(*layers)
    model(torch.randn(4, 8)).backward(torch.randn(4, 8))
    return {name: each.grad.norm() for name, each in model.named_parameters()}


def rows(template, values):
    lines = (template.format(name=name, norm=norm, x=norm.item()) for name, norm in values.items())
    return "\n".join(lines) + "\n"


def read_norms(graph):
    return {node.name: node.grad.norm for node in graph.nodes if node.kind == "leaf"}


@pytest.mark.parametrize(
    ("heading", "template"),
    [
        ("", "{name}: grad_norm={x:.4e}"),
        ("", "{name} grad norm: {norm!r}"),
        ("", "Layer: {name} | Gradient Norm: {x}"),
        ("", "Gradient norm for {name}: {x}"),
        ("", "grad_norm/{name} {x}"),
        ("", "{name:20} shape=(8, 8) weight_norm=1.50 grad_norm={x} lr=0.1"),
        ("", "Parameter: {name}, grad.norm() = {x}, total grad norm: 9"),
        ("", "'grad_2.0_norm/{name}_step': {norm!r},"),
        ("Gradient norms:\n", "  {name}: {x}"),
        ("name,weight_norm,grad_norm\n", "{name},1.5,{x}"),
        ("| parameter | grad norm |\n|---|---|\n", "| {name} | {x} |"),
    ],
)
def test_the_usual_spellings(heading, template):
    values = norms()
    graph = parse(heading + rows(template, values))
    expected = {name: norm.item() for name, norm in values.items()}
    assert read_norms(graph) == pytest.approx(expected, abs=1e-3)
    assert graph.facts.records == ("0", "1", "2")


@pytest.mark.parametrize(
    ("gain", "rules"), [(1, []), (0.01, ["vanishing"]), (1e20, ["non-finite"])]
)
@pytest.mark.parametrize("order", [list, reversed])
def test_check_judges_the_norms_in_either_order(gain, rules, order):
    values = dict(order(norms(6, gain).items()))
    findings = dotgrad.check(parse(rows("{name}: grad_norm={x}", values))).findings
    assert [finding.rule for finding in findings] == rules


@pytest.mark.parametrize(
    ("between", "titles"),
    [("Epoch 1, step {}\n", "epoch 1, step {}"), ("loss 0.{} grad_norm 3\n", "backward pass {}")],
)
def test_each_step_is_a_graph(between, titles):
    text = "".join(between.format(n) + rows("{name} grad_norm {x}", norms()) for n in (1, 2))
    graphs = dotgrad.read_all(io.StringIO(text))
    assert [graph.title for graph in graphs] == [titles.format(n) for n in (1, 2)]
    assert [len(read_norms(graph)) for graph in graphs] == [6, 6]


def test_a_gradient_of_none_is_said():
    graph = parse("a.weight: grad_norm=None\nb.weight: grad_norm=1")
    assert graph.caveats[-1].endswith("None: a.weight")


def test_a_decimal_comma_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="decimal point") as error:
        parse("a.weight: grad_norm=1\nb.weight: grad_norm=0,25")
    assert error.value.line == 2


@pytest.mark.parametrize(
    "text",
    [
        "{'loss': 2.1, 'grad_norm': 1.5, 'epoch': 0.1}\n" * 3,
        "step 1 | loss: 2.5 | grad norm: 0.5\nstep 2 | loss: 2.4 | grad norm: 0.4",
        "Weight norms:\nfc1.weight: 0.5\nfc2.weight: 0.4",
    ],
)
def test_other_norms_are_not_read(text):
    with pytest.raises(dotgrad.DotgradError, match="no graph was recognised"):
        parse(text)
