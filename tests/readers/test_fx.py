"""Printed fx graphs, against the graphs that printed them."""

import io
import json
import logging
import operator
import subprocess

import pytest

import dotgrad
from dotgrad.layers import layers_of
from dotgrad.model import ops
from tests.nets import parse
from tests.readers.samples import SAMPLES
from tests.support import need_module

torch = need_module("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)) + x)


class Net(nn.Module):
    def __init__(self, blocks=3):
        super().__init__()
        self.body, self.head = nn.Sequential(*(Block() for _ in range(blocks))), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))


X = torch.ones(2, 4, 3, 3)


def compiled_log():
    """What `TORCH_LOGS=aot_graphs` writes, through torch's own formatter."""
    from functorch.compile import aot_module, nop

    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    handler.setFormatter(torch._logging._internal.TorchLogsFormatter())
    torch._logging.set_logs(aot_graphs=True)
    logging.getLogger("torch._functorch").addHandler(handler)
    for logger in torch._logging._internal.log_registry.get_artifact_log_qnames():
        logging.getLogger(logger).addHandler(handler)
    try:
        aot_module(Net().eval(), nop)(X).sum().backward()
    finally:
        for logger in logging.root.manager.loggerDict.values():
            getattr(logger, "removeHandler", id)(handler)
        torch._logging.set_logs()
    return stream.getvalue()


@pytest.fixture(scope="module")
def texts():
    traced, exported = torch.fx.symbolic_trace(Net()), torch.export.export(Net(), (X,))
    return {
        "traced graph": str(traced.graph),
        "traced code": traced.print_readable(print_output=False),
        "traced module": str(traced),
        "exported graph": str(exported.graph),
        "exported code": exported.graph_module.print_readable(print_output=False, colored=True),
        "exported program": str(exported),
        "exported module": exported.module().print_readable(print_output=False),
        "log": compiled_log(),
    }


def repeats(graph):
    blocks = json.loads(dotgrad.render(dotgrad.collapse(graph), "json"))["blocks"]
    return [len(block["instances"]) for block in blocks]


def test_every_form_folds_into_the_models_blocks(texts):
    assert {name: repeats(parse(text)) for name, text in texts.items()} == {
        name: [3] for name in texts
    }


@pytest.mark.parametrize("form", ["traced module", "exported graph", "exported program", "log"])
def test_the_layers_are_the_models(texts, form):
    types = [layer.type for layer in layers_of(parse(texts[form]))]
    assert types == ["Conv", "BatchNorm", "Add", "ReLU"] * 3 + ["Mean", "Linear"]


@pytest.mark.parametrize("form", ["exported code", "exported program", "exported module"])
def test_parameters_are_named_leaves(texts, form):
    leaves = {node.name: node.shape for node in parse(texts[form]).nodes if node.kind == "leaf"}
    assert leaves == {name: tuple(each.shape) for name, each in Net().named_parameters()}


class Rotated(nn.Linear):
    def forward(self, x):
        angles = torch.arange(4.0)
        x = super().forward(x)
        return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()


def test_constants_do_not_hide_a_layer():
    graph = parse(str(torch.export.export(Rotated(4, 4), (torch.ones(2, 4),))))
    assert sorted(layer.type for layer in layers_of(graph)) == ["Linear", "RoPE", "Table"]


def test_a_log_has_a_forward_and_a_backward_graph(texts):
    forward, backward = dotgrad.read_all(io.StringIO(texts["log"]))
    assert dotgrad.info([forward, backward]).graphs[1].backward_of == 1
    assert forward.parameter_count() == sum(each.numel() for each in Net().parameters())
    assert [forward.nodes[output].shape for output in forward.outputs] == [(2, 2)]
    assert [node.name for node in backward.nodes if node.kind == "value"] == ["tangents_1"]
    assert max(repeats(backward)) > 1


def test_without_the_backward_graph_use_tells_the_parameters(texts):
    forward = parse(texts["log"].partition("Backward graph")[0])
    assert forward.parameter_count() == sum(each.numel() for each in Net().parameters())
    assert "guessed from their use" in forward.caveats[0]


def awkward(x, y):
    first, second = (x @ y.T).chunk(2, dim=-1)
    z = torch.cat([-first, second[:, None, 0] ** 2], dim=1).view(x.size(0), -1)
    z = torch.nn.functional.gelu(z / x.shape[1], approximate="tanh")
    return {"a": 1 - z, "b": torch.einsum("x,y->xy", z[0], y.sum(0))}


def test_both_printouts_have_the_wiring_of_the_live_graph():
    traced = torch.fx.symbolic_trace(awkward)
    listing, code = parse(str(traced.graph)), parse(traced.print_readable(print_output=False))
    assert [node.op for node in listing.nodes] == [node.op for node in code.nodes]
    assert listing.inputs == code.inputs
    assert not listing.caveats + code.caveats

    def live(node):
        name = getattr(node.target, "__name__", node.target)
        if name in ("size", "getattr") and "T" not in node.args:
            return None
        inputs = list(filter(None, map(live, node.all_input_nodes)))
        if node.target is operator.getitem and (not inputs or node.args[0].target == "chunk"):
            return "".join(inputs)
        return f"{'T' if name == 'getattr' else name}({', '.join(inputs)})"

    def printed(index):
        node = code.nodes[index]
        name = node.name or (node.op or "").partition("::")[2]
        return f"{name}({', '.join(map(printed, code.inputs[index]))})"

    *_, output = traced.graph.nodes
    expected = [f"({live(node)})" for node in output.all_input_nodes]
    assert list(map(printed, code.outputs)) == expected


def test_a_write_in_place_is_followed():
    def overwrite(x):
        y = x.sin()
        y.relu_()
        return y

    graph = parse(str(torch.fx.symbolic_trace(overwrite).graph))
    assert [ops.label(node.op) for node in graph.nodes if node.op] == ["Sin", "ReLU"]


def test_an_attribute_that_may_be_a_buffer_is_named_in_a_caveat():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("scale", torch.ones(4))

        def forward(self, x):
            return super().forward(x) * self.scale + torch.tensor([1.0])

    module = torch.export.export(Scaled(), (torch.ones(2, 4),)).module()
    graph = parse(module.print_readable(print_output=False))
    assert {node.name for node in graph.nodes if node.kind == "leaf"} == {"weight", "bias", "scale"}
    assert graph.caveats[0].endswith("may be buffers: scale")


def test_shapes_and_lines():
    nodes = [(node.op, node.shape, node.source) for node in parse(SAMPLES["fx code"]).nodes]
    assert nodes[2:4] == [("aten::mul", (2, 3), "net.py:7"), ("aten::mean", (), "net.py:7")]


def test_diff_finds_a_changed_constant_and_an_added_block(texts):
    def traced(model):
        return parse(str(torch.fx.symbolic_trace(model)))

    assert dotgrad.diff(parse(texts["traced module"]), traced(Net())).equal
    assert not dotgrad.diff(traced(Net()), traced(Net(4))).equal
    assert not dotgrad.diff(traced(lambda x: x * 2), traced(lambda x: x * 3)).equal


def test_check_finds_a_double_softmax():
    def loss(x, y):
        return torch.nn.functional.cross_entropy(x.softmax(1), y)

    checkup = dotgrad.check(parse(str(torch.fx.symbolic_trace(loss).graph)))
    assert [finding.rule for finding in checkup.findings] == ["double-softmax"]


def test_an_excerpt_says_what_is_missing():
    lines = SAMPLES["fx code"].splitlines()
    assert "stops before" in parse("\n".join(lines[:-1])).caveats[-1]
    assert "nothing defines mul" in parse("\n".join(lines[-2:])).caveats[0]


def test_nothing_is_executed(tmp_path):
    call = f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()"
    parse(SAMPLES["fx code"].replace("(x, p_w)", f"(x, {call})"))
    assert not list(tmp_path.iterdir())


def test_a_persons_source_code_is_no_graph():
    with pytest.raises(dotgrad.DotgradError, match="no graph was recognised"):
        parse("def forward(self, x):\n    y = self.fc(x)\n    z = None\n    return y")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.value_projection, self.gate_projection = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        gate = torch.sigmoid(self.gate_projection(x)).flatten(start_dim=2).view(x.shape)
        both = torch.cat([self.value_projection(x) * gate, nn.functional.relu(x)[:, :2]], dim=1)
        return nn.functional.interpolate(nn.functional.max_pool2d(both, 2), 3, mode="nearest") - 1


def both_ways():
    return torch.fx.symbolic_trace(Gated()), torch.export.export(Gated(), (X,)).graph_module


@pytest.mark.parametrize("width", [40, 88])
def test_code_that_a_formatter_has_wrapped(width):
    for module in both_ways():
        text = module.print_readable(print_output=False)
        command = [
            need_module("ruff").find_ruff_bin(),
            "format",
            "--isolated",
            f"--line-length={width}",
            "-",
        ]
        formatted = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
        graph, expected = parse(formatted.stdout), parse(text)
        assert (graph.inputs, graph.caveats) == (expected.inputs, expected.caveats)
        assert dotgrad.diff(graph, expected).equal


def test_print_tabular_gives_what_the_listing_does():
    for module in both_ways():
        rows = [("opcode", "name", "target", "args", "kwargs"), ("-" * 9,) * 5]
        rows += [(n.op, n.name, n.target, n.args, n.kwargs) for n in module.graph.nodes]
        graph = parse("\n".join("  ".join(f"{cell!s:20}" for cell in row) for row in rows))
        expected = parse(str(module.graph))
        assert (graph.inputs, graph.caveats) == (expected.inputs, expected.caveats)
        assert [ops.label(node.op or "") for node in graph.nodes] == [
            ops.label(node.op or "") for node in expected.nodes
        ]
        assert dotgrad.diff(graph, expected).equal
