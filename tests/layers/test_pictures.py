"""What a picture of layers says, and that a fold hides nothing without saying so."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.layers import layers_of
from dotgrad.model import ops
from dotgrad.model.hierarchy import blocks_in
from dotgrad.view.build import view_of
from tests.large_nets import decoder
from tests.nets import Net, parse, residual_cnn
from tests.support import cli, graphviz, need_module, shared
from tests.test_collapse import exported, runs


def boxes(graph, **options):
    return view_of(dotgrad.collapse(graph, **options)).boxes()


def run_box(graph):
    return next(box for box in boxes(graph) if box.block and len(box.block.instances) > 1)


def changed(graph, nodes, **fields):
    edited = [
        node._replace(**fields) if at in nodes else node for at, node in enumerate(graph.nodes)
    ]
    return replace(graph, nodes=edited)


def users(graph, prefix):
    """The ops whose parameters have names that start so."""
    leaves = {at for at, node in enumerate(graph.nodes) if (node.name or "").startswith(prefix)}
    return {op for op, sources in enumerate(graph.inputs) if leaves.intersection(sources)}


def test_a_decoder_is_drawn_as_a_person_would():
    view = view_of(dotgrad.collapse(decoder(4)))
    spine, body = view.panels
    assert " ".join(box.title for box in spine.boxes()) == (
        "Embedding model.layers.0–3 ×4 RMSNorm Linear output"
    )
    frames = {frame.title: [box.title for box in frame.boxes()] for frame in body.contents[2::3]}
    assert frames == {
        "attn": ["Linear", "RoPE", "Linear", "RoPE", "Linear", "Attention", "Linear"],
        "mlp": ["Linear", "SiLU", "Linear", "Mul", "Linear"],
    }
    assert {box.title for box in view.boxes() if box.inferred} == {"Linear", "RMSNorm", "RoPE"}
    moves = sum(ops.is_move(node.op) for node in decoder(4).nodes if node.op)
    assert f"Not drawn: {moves} shape ops" in view.notes[0]


def test_both_levels_have_the_same_runs_and_layers():
    graph = decoder(4)
    by_layer, by_op = (dotgrad.collapse(graph, level=level) for level in ("layer", "op"))
    assert [run for run in runs(by_op.items) if run[1] > 1] == runs(by_layer.items) == [(68, 4)]
    stored = [json.loads(dotgrad.render(figure, "json")) for figure in (by_layer, by_op)]
    assert stored[0]["layers"] == stored[1]["layers"]
    assert "Rsqrt" in [box.title for box in boxes(graph, level="op")]


@pytest.mark.parametrize("command", [["collapse"], ["group"], ["group", "--collapse"]])
def test_only_the_level_of_ops_draws_moves(command):
    text = dotgrad.render(decoder(2), "json")
    drawn = [
        cli(*command, "-", "--depth", "9", *level, "-f", "text", stdin=text).stdout
        for level in ([], ["--level", "op"])
    ]
    assert [bool(re.search(r"(?m)^ *(View|Transpose)\b", each)) for each in drawn] == [False, True]


def test_a_wrong_level_is_refused():
    for transform in (dotgrad.collapse, dotgrad.group):
        with pytest.raises(dotgrad.DotgradError, match="choose from layer, op"):
            transform(decoder(1), level="module")


def test_a_norms_ops_are_all_in_its_module():
    stored = json.loads(dotgrad.render(dotgrad.group(decoder(1)), "json"))
    assert sum(node.get("module") == "model.norm" and "op" in node for node in stored["nodes"]) == 6


def test_an_edited_graph_gets_new_layers():
    graph = decoder(1)
    assert layers_of(graph) is layers_of(graph)
    graph.nodes[:] = [n._replace(op="Exp") if n.op == "RsqrtBackward0" else n for n in graph.nodes]
    assert "RMSNorm" not in [layer.type for layer in layers_of(graph)]


def test_the_shape_that_a_move_makes_is_on_a_neighbour():
    net = Net()
    pooled = net.op("Relu", net.leaf("x", 2, 4, 2))
    graph = net.finish(net.op("Tanh", net.op("View", pooled)))
    shapes = {"ReluBackward0": (2, 4, 2), "ViewBackward0": (2, 8), "TanhBackward0": (2, 8)}
    graph = replace(graph, nodes=[n._replace(shape=shapes.get(n.op, n.shape)) for n in graph.nodes])
    assert [box.details for box in boxes(graph) if box.role == "op"] == [["→ 2×4×2"], ["→ 2×8"]]


@pytest.mark.parametrize(
    ("fields", "usual", "expected"),
    [
        ({"attrs": (("training", "False"),)}, "True", "4 differs: BatchNorm in evaluation mode"),
        ({"dtype": "float16"}, None, "4 differs: dtype float16"),
    ],
)
def test_a_run_says_which_instance_differs(fields, usual, expected):
    graph = residual_cnn([6])
    if usual:
        graph = changed(graph, users(graph, "layer1."), attrs=(("training", usual),))
    else:
        graph = changed(graph, users(graph, "layer1."), dtype="float32")
    assert len(run_box(graph).details) == 1
    assert run_box(changed(graph, users(graph, "layer1.4.bn1"), **fields)).details[1:] == [expected]


def test_a_run_says_how_its_width_grows():
    net = Net()
    x = net.op("Tanh", net.leaf("x", 8))
    for index, width in enumerate([64, 128, 256, 512]):
        x = net.op("Relu", net.conv(x, f"down.{index}", width))
    assert "widths 64, 128, 256, 512" in run_box(net.finish(x)).details


def test_a_block_says_how_it_differs_from_the_body_that_is_drawn():
    graph = residual_cnn([2, 2])
    graph = changed(graph, users(graph, "layer"), attrs=(("training", "True"),))
    graph = changed(graph, users(graph, "layer2.1.bn2"), attrs=(("training", "False"),))
    (box,) = [box for box in boxes(graph) if box.title == "layer2.1"]
    assert box.details[-1] == "differs: BatchNorm in evaluation mode"


def trunk(net, length):
    values = [net.op("Tanh", net.leaf("x", 8))]
    for index in range(length):
        values.append(net.op("Relu", net.conv(values[-1], f"trunk.{index}")))
    return values[1:]


def test_a_run_ends_at_a_fork():
    net = Net()
    values = trunk(net, 7)
    graph = net.finish(values[-1], net.op("Sigmoid", values[3]))
    assert runs(dotgrad.collapse(graph).items) == [(2, 4), (2, 3)]


def test_an_edge_that_leaves_a_run_early_says_where():
    net = Net()
    values = trunk(net, 6)
    view = view_of(dotgrad.collapse(net.finish(net.op("Sub", values[-1], values[1]))))
    arrows = [arrow for arrow in view.panels[0].arrows if arrow.target.title == "Sub"]
    assert [arrow.label for arrow in arrows] == ["from 1 and 5"]


def test_a_range_leaves_no_layer_out():
    net = Net()
    x = net.op("Tanh", net.leaf("x", 8))
    for index in (0, 1, 2, 7):
        x = net.residual(x, f"h.{index}")
    assert run_box(net.finish(x)).title == "h.{0–2,7} ×4"


def test_a_part_of_a_module_is_not_called_by_its_class():
    net = Net()
    x = net.op("Tanh", net.leaf("x", 8))
    branches = [net.op("Cos", net.op("Sin", net.op("Exp", x))) for _ in range(4)]
    graph = net.finish(net.op("Stack", *branches))
    graph = exported(graph, ["", *["attn"] * 13], {"attn": "MultiheadAttention"})
    _, block = blocks_in(dotgrad.collapse(graph).items)
    assert (block.title, block.name, block.kind) == ("Exp → Sin → Cos", None, "parallel")


@pytest.mark.parametrize("uses_every_step", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_stacked_cells_fold_over_time(named, uses_every_step):
    net = Net(named)
    weights = [net.leaf(f"cells.{cell}.weight", 8, 8) for cell in range(3)]
    states, outputs = [net.op("Exp", net.leaf(None, 8)) for _ in weights], []
    for _ in range(8):
        below = None
        for cell, weight in enumerate(weights):
            mixed = net.op("Addmm", below, states[cell], net.op("T", weight))
            below = states[cell] = net.op("Tanh", mixed)
        outputs.append(below)
    graph = net.finish(net.op("Stack", *outputs[0 if uses_every_step else -1 :]))
    box = run_box(graph)
    assert (len(box.block.ops()) // len(box.block.instances), len(box.block.instances)) in [
        (9, 7),
        (9, 8),
    ]
    assert "shared params" in box.details[0]


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_straddles_no_layer_of_experts(recorded):
    net, paths = Net(), {}
    x = net.op("Embedding", net.leaf("embed.weight", 9, 8))
    for index, experts in enumerate([3, 4, 2, 4, 3]):
        at, first = f"layers.{index}", len(net.builder.graph.nodes)
        x = net.op("Add", x, net.linear(net.norm(x, f"{at}.norm"), f"{at}.mix"))
        gate, total = net.op("Softmax", net.linear(x, f"{at}.moe.gate")), None
        for expert in range(experts):
            y = net.linear(net.op("Index", x), f"{at}.moe.experts.{expert}")
            total = net.op("IndexAdd", total, net.op("Mul", y, net.op("Index", gate)))
        x = net.op("Add", x, total)
        paths |= dict.fromkeys(range(first, len(net.builder.graph.nodes)), at)
    nodes = net.builder.graph.nodes
    # The layer travels in `source`, which folding does not read.
    nodes[:] = [
        node._replace(source=paths.get(at), module=paths.get(at) if recorded and node.op else None)
        for at, node in enumerate(nodes)
    ]
    graph = net.finish(x)
    blocks = list(blocks_in(dotgrad.collapse(graph).items))
    assert blocks
    for block in blocks:
        assert block.name == "layers" or len({graph.nodes[op].source for op in block.ops()}) == 1


@pytest.mark.parametrize(
    ("name", "expected", "most", "side"),
    [
        ("llama-32", {"RMSNorm": 65, "Attention": 32, "RoPE": 64, "Linear": 225}, 30, 1000),
        ("gpt2-12", {"Attention": 12, "GELU": 12, "Linear": 49}, 30, 1200),
        ("t5-6", {"RMSNorm": 32, "Attention": 18}, 60, 1500),
    ],
)
@pytest.mark.parametrize("named", [True, False])
def test_published_transformers(name, expected, most, side, named):
    graph = dotgrad.read(shared(f"graphs/{name}.dot"))
    if not named:
        graph = replace(graph, nodes=[node._replace(name=None) for node in graph.nodes])
    figure = dotgrad.collapse(graph)
    stored = dotgrad.render(figure, "json")
    assert Counter(layer["type"] for layer in json.loads(stored)["layers"]) >= Counter(expected)
    assert parse(stored) == graph
    layout = graphviz(dotgrad.render(figure, "dot"), "-Tplain").splitlines()
    assert sum(line.startswith("node ") for line in layout) <= most
    assert max(map(float, layout[0].split()[2:])) * 72 <= side


def test_a_run_takes_no_part_of_another_module():
    net = Net()
    x = net.op("Tanh", net.leaf("x", 8))
    for name in ("down.0", "down.1", "down.2", "middle.0"):
        x = net.residual(x, name)
    graph = net.finish(net.conv(x, "middle.1"))
    assert [block.name for block in blocks_in(dotgrad.collapse(graph).items)] == [
        "down.0–2",
        "middle.0",
    ]


@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_like_part_of_the_next_module_breaks_no_run(at_the_end):
    net = Net()
    x = net.op("Tanh", net.leaf("x", 8))
    if not at_the_end:
        x = net.residual(net.op("Tanh", net.conv(x, "blocks.0.conv")), "blocks.0.local")
    for index in (1, 2, 3):
        x = net.residual(x, f"blocks.{index}")
    if at_the_end:
        x = net.conv(net.residual(x, "blocks.4.local"), "blocks.4.conv")
    assert "blocks.1–3" in [one.name for one in blocks_in(dotgrad.collapse(net.finish(x)).items)]


def test_layers_that_run_twice_fold_where_their_calls_begin():
    torch = need_module("torch")
    nn = torch.nn

    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4)
            self.layers = nn.Sequential(
                *[nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)) for _ in "abcd"]
            )

        def forward(self, x):
            return self.layers(self.norm(self.layers(x.exp())).sin())

    figure = dotgrad.collapse(dotgrad.capture(Looped(), torch.ones(2, 4, requires_grad=True)))
    runs = [block for block in blocks_in(figure.items) if len(block.instances) == 4]
    assert [[each.name for each in run.instances] for run in runs] == [
        [f"layers.{index}" for index in range(4)]
    ] * 2


def many_kinds(count):
    """Modules that all differ, so that none folds, in lists of four."""
    net, paths = Net(), [""]
    x = net.op("Tanh", net.leaf("x", 8))
    for index in range(count):
        for step in range(10):
            x = net.op(f"Op{index}x{step}", x, net.leaf(None, 8))
            paths.append(f"stages.{index // 4}.{index % 4}.{step}")
    classes = {path.rpartition(".")[0]: f"Kind{path[7]}{path[9]}" for path in paths[1:]}
    return exported(net.finish(x), paths, classes)


def test_what_would_not_fit_a_page_stays_closed_and_is_named():
    graph = many_kinds(16)
    dot = dotgrad.render(dotgrad.collapse(graph), "dot").decode()
    layout = graphviz(dot, "-Tplain").splitlines()
    assert 40 < sum(line.startswith("node ") for line in layout) <= 80
    assert max(map(float, layout[0].split()[2:])) * 72 <= 1500
    assert "the inside of " in dot
    assert "Op15x9" not in dot
    for options in ({"depth": 9}, {"open": "stages.3.3"}):
        assert "Op15x9" in dotgrad.render(dotgrad.collapse(graph, **options), "dot").decode()
