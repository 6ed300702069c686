"""Folding, on graphs whose blocks are known because they were built that way."""

import copy
import random
import sys
from dataclasses import replace

import networkx as nx
import pytest

import dotgrad
from dotgrad.model import ops
from dotgrad.model.hierarchy import Block, blocks_in, ops_in
from tests import large_nets
from tests.nets import Net, residual_cnn, transformer, unrolled_rnn
from tests.support import graphviz, need_module, shared

NAMED_OR_NOT = pytest.mark.parametrize("named", [True, False], ids=["named", "nameless"])


def folded(graph):
    """Collapse, and check all that must hold of any result."""
    before = copy.deepcopy(graph)
    figure = dotgrad.collapse(graph)
    graph.validate()
    assert graph == before
    assert sorted(ops_in(figure.items)) == [i for i, n in enumerate(graph.nodes) if n.kind == "op"]
    models = {}
    for block in blocks_in(figure.items):
        for instance in block.instances[:8]:
            body = body_of(graph, ops_in(instance.items))
            model = models.setdefault(block.template, body)
            assert nx.is_isomorphic(body, model, node_match=dict.__eq__)
    return figure


def body_of(graph, nodes):
    body = nx.MultiDiGraph()
    for node in nodes:
        leaves = sum(graph.nodes[source].is_parameter for source in graph.inputs[node])
        body.add_node(node, op=graph.nodes[node].op, leaves=leaves)
    body.add_edges_from((s, node) for node in nodes for s in graph.inputs[node] if s in body)
    return body


def runs(items):
    """The blocks of one level, as (ops in an instance, repeats)."""
    blocks = [item for item in items if isinstance(item, Block)]
    return [(len(ops_in(block.instances[0].items)), len(block.instances)) for block in blocks]


def endings(figure, repeated=True):
    blocks = [item for item in figure.items if isinstance(item, Block)]
    return {
        ops.label(figure.graph.nodes[ops_in(instance.items)[-1]].op)
        for block in blocks
        for instance in block.instances
        if len(block.instances) > 1 or not repeated
    }


@NAMED_OR_NOT
@pytest.mark.parametrize(
    ("depths", "expected"),
    [
        ([2, 2, 2, 2], [(7, 2), (9, 1), (7, 1), (9, 1), (7, 1), (9, 1), (7, 1)]),
        ([3, 4, 6, 3], [(7, 3), (9, 1), (7, 3), (9, 1), (7, 5), (9, 1), (7, 2)]),
        ([3, 3, 3], [(7, 3), (9, 1), (7, 2), (9, 1), (7, 2)]),
    ],
)
def test_stages_fold_into_natural_blocks(depths, expected, named):
    figure = folded(residual_cnn(depths, named))
    assert runs(figure.items) == expected
    assert endings(figure, repeated=False) == {"ReLU"}
    assert len({block.template for block in blocks_in(figure.items)}) == 2


def test_names_label_runs_and_instances():
    blocks = list(blocks_in(folded(residual_cnn([2, 4, 2])).items))
    assert [block.name for block in blocks[:3]] == ["layer1.0–1", "layer2.0", "layer2.1–3"]
    assert [each.name for each in blocks[2].instances] == ["layer2.1", "layer2.2", "layer2.3"]


@NAMED_OR_NOT
@pytest.mark.parametrize("odd", range(9))
def test_another_activation_is_never_hidden(odd, named):
    figure = folded(transformer(9, named, {odd: "Silu"}))
    assert runs(figure.items) == [(18, repeats) for repeats in (odd, 1, 8 - odd) if repeats]
    assert [b.note for b in blocks_in(figure.items) if b.note] == ["SiLU instead of GELU"]


@NAMED_OR_NOT
def test_a_missing_skip_is_never_hidden(named):
    figure = folded(residual_cnn([7], named, {"layer1.3": {"skip": False}}))
    assert runs(figure.items) == [(7, 3), (6, 1), (7, 3)]


@pytest.mark.parametrize("frozen", ["layer1.3.", "layer1.3.bn2.bias"])
def test_frozen_parameters_are_never_hidden(frozen):
    graph = residual_cnn([7])
    gone = {i for i, node in enumerate(graph.nodes) if (node.name or "").startswith(frozen)}
    graph.inputs = [tuple(s for s in sources if s not in gone) for sources in graph.inputs]
    figure = folded(graph)
    assert runs(figure.items) == [(7, 3), (7, 1), (7, 3)]
    assert "fewer parameters get a gradient" in dotgrad.render(figure, "text").decode()


def test_a_skip_from_further_back_is_never_hidden():
    net = Net()
    values = [net.op("Relu", net.leaf("x", 4))]
    for index in range(9):
        branch = net.op("Relu", net.linear(values[-1], f"layers.{index}"))
        values.append(net.op("Add", branch, values[-2 if index == 4 else -1]))
    assert runs(folded(net.finish(values[-1])).items) == [(4, 4), (4, 1), (4, 4)]


@NAMED_OR_NOT
def test_a_value_that_all_layers_share_stays_outside(named):
    net = Net(named)
    bias = net.op("Permute", net.op("Embedding", net.leaf("layers.0.attn.bias.weight", 9, 2)))
    x = net.op("Embedding", net.leaf("embed.weight", 9, 8))
    for index in range(4):
        x = net.encoder_layer(x, f"layers.{index}", bias=bias)
    assert runs(folded(net.finish(x)).items) == [(18, 4)]


@NAMED_OR_NOT
def test_runs_nest(named):
    net = Net(named)
    x = net.op("Tanh", net.leaf("x", 8))
    for stage in range(4):
        for index in range(3):
            x = net.residual(x, f"stages.{stage}.blocks.{index}")
        x = net.op("AvgPool2D", net.conv(x, f"stages.{stage}.down"))
    figure = folded(net.finish(x))
    assert runs(figure.items) == [(23, 4)]
    assert [runs(each.items) for each in figure.items[-1].instances] == [[(7, 3)]] * 4


@NAMED_OR_NOT
def test_growing_concatenations_fold(named):
    net = Net(named)
    x = net.conv(None, "stem")
    for stage, depth in enumerate([3, 6, 12]):
        features = [net.op("AvgPool2D", x)]
        for index in range(depth):
            y = net.op("Relu", net.norm(net.op("Cat", *features), f"dense{stage}.{index}.norm"))
            features.append(net.conv(y, f"dense{stage}.{index}.conv"))
        x = net.op("Cat", *features)
    assert runs(folded(net.finish(x)).items) == [(4, 3), (4, 6), (4, 12)]


@NAMED_OR_NOT
def test_encoder_and_decoder_fold_around_long_skips(named):
    net = Net(named)

    def convs(x, name):
        for index in range(2):
            x = net.op("Relu", net.norm(net.conv(x, f"{name}.conv{index}"), f"{name}.bn{index}"))
        return x

    skips = [convs(None, "stem")]
    for index in range(4):
        skips.append(convs(net.op("MaxPool2D", skips[-1]), f"down.{index}"))
    x = skips.pop()
    for index in range(4):
        x = convs(net.op("Cat", skips.pop(), net.op("UpsampleNearest2D", x)), f"up.{index}")
    figure = folded(net.finish(net.conv(x, "head")))
    assert (runs(figure.items), endings(figure)) == ([(7, 4), (8, 4)], {"ReLU"})


def test_shared_weights_fold_and_the_first_step_differs():
    assert runs(folded(unrolled_rnn(5000)).items) == [(5, 1), (5, 4999)]


def test_the_last_step_folds_although_nothing_uses_its_state():
    net = Net()
    h = c = net.op("Tanh", net.leaf("x", 8))
    steps = []
    for _ in range(6):
        gates = net.op("Split", net.linear(h, "cell"))
        update = net.op("Mul", net.op("Sigmoid", gates), net.op("Tanh", gates))
        c = net.op("Add", net.op("Mul", net.op("Sigmoid", gates), c), update)
        h = net.op("Mul", net.op("Sigmoid", gates), net.op("Tanh", c))
        steps.append(h)
    assert runs(folded(net.finish(net.op("Stack", *steps))).items) == [(12, 1), (12, 5)]


def test_parallel_branches_fold():
    figure = folded(large_nets.parallel_branches(300))
    assert [(b.kind, len(b.instances)) for b in blocks_in(figure.items)] == [("parallel", 300)]


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_folds_soundly(seed):
    rng, net = random.Random(seed), Net()
    values = [net.leaf("w", 2)]
    for _ in range(6):
        names = rng.choices(["Add", "Relu", "Cat", "Convolution", "View"], k=rng.randrange(1, 6))
        steps = [(name, rng.choices(range(1, 5), k=rng.randrange(1, 3))) for name in names]
        for name, distances in steps * rng.randrange(1, 12):
            chosen = [back + (rng.random() < 0.03) for back in distances]
            values.append(net.op(name, *(values[-min(back, len(values))] for back in chosen)))
    dotgrad.render(folded(net.finish(values[-1])), "dot")


def lines_run(function):
    """A measure of work that does not depend on the machine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize(
    "make",
    [
        large_nets.gru,
        large_nets.irregular,
        large_nets.one_value_feeds_all,
        large_nets.parallel_branches,
        large_nets.dense_fan_in,
    ],
)
def test_work_grows_linearly(make):
    small, large = make(600), make(4800)
    work = [lines_run(lambda graph=graph: dotgrad.collapse(graph)) for graph in (small, large)]
    assert work[1] < 11 * work[0]


@NAMED_OR_NOT
@pytest.mark.parametrize(
    ("name", "expected", "ending", "most"),
    [
        ("resnet18", [(7, 2)], "ReLU", 45),
        ("resnet34", [(7, 3), (7, 3), (7, 5), (7, 2)], "ReLU", 45),
        ("resnet50", [(10, 2), (10, 3), (10, 5), (10, 2)], "ReLU", 50),
        ("resnet152", [(10, 2), (10, 7), (10, 35), (10, 2)], "ReLU", 50),
        ("densenet121", [(7, 6), (7, 12), (7, 24), (7, 16)], "Conv", 50),
        ("unet", [(7, 4), (8, 4)], "ReLU", 35),
        ("gpt2-12", [(35, 12)], "Add", 60),
        ("llama-32", [(68, 32)], "Add", 75),
        ("llama-32-gelu-in-17", [(68, 17), (68, 14)], "Add", 100),
        ("t5-6", [(67, 6), (101, 6)], "Add", 140),
        ("gru-100", [(16, 99)], "Add", 50),
    ],
)
def test_published_architectures(name, expected, ending, most, named):
    graph = dotgrad.read(shared(f"graphs/{name}.dot"))
    if not named:
        graph = replace(graph, nodes=[node._replace(name=None) for node in graph.nodes])
    figure = dotgrad.collapse(graph)
    assert [run for run in runs(figure.items) if run[1] > 1] == expected
    assert endings(figure) == {ending}
    layout = graphviz(dotgrad.render(figure, "dot"), "-Tplain").splitlines()
    assert sum(line.startswith("node ") for line in layout) <= most
    assert max(map(float, layout[0].split()[2:])) * 72 <= 2000


def exported(graph, modules, classes):
    """`graph` with a recorded module for each op, in order."""
    paths = iter(modules)
    nodes = [node._replace(module=next(paths)) if node.op else node for node in graph.nodes]
    return replace(graph, nodes=nodes, classes=classes)


def test_a_class_names_only_a_block_that_is_all_inside_its_module():
    net = Net()
    x = net.leaf("x", 8)
    for index in range(0, 10, 2):
        x = net.op("Relu", net.conv(x, f"net.{index}"))
    paths = [f"net.{index}" for index in range(10)]
    graph = exported(net.finish(x), paths, dict(zip(paths, ["Conv2d", "ReLU"] * 5, strict=True)))
    assert [block.title for block in blocks_in(folded(graph).items)] == ["Conv → ReLU"]


def test_an_odd_module_of_a_runs_class_is_a_block():
    net = Net()
    x = net.op("Tanh", net.leaf("x", 8))
    for index in range(4):
        x = net.residual(x, f"net.{index}", skip=index > 0)
    paths = ["", *[f"net.{index}" for index in range(4) for _ in range(7 if index else 6)]]
    graph = exported(net.finish(x), paths, {f"net.{index}": "Unit" for index in range(4)})
    found = [(each.title, each.name, each.note) for each in blocks_in(folded(graph).items)]
    assert found == [("Unit", "net.0", "without Add"), ("Unit", "net.1–3", None)]


def test_alternating_blocks_that_fill_a_module_are_a_run():
    net, paths = Net(), [""]
    x = net.op("Tanh", net.leaf("x", 8))
    for stage, skips in (("a", [True, False] * 3), ("b", [True] * 2)):
        for index, skip in enumerate(skips):
            x = net.residual(x, f"{stage}.{index}", skip=skip)
            paths += [f"{stage}.{index}"] * (7 if skip else 6)
    assert runs(folded(exported(net.finish(x), paths, {})).items) == [(13, 3), (7, 2)]


def test_another_outside_input_is_never_hidden():
    net = Net()
    usual, other, x = (net.op("Tanh", net.leaf(name, 8)) for name in ("usual", "other", "start"))
    for index in range(5):
        y = net.op("Mul", net.linear(x, f"layers.{index}"), other if index == 2 else usual)
        x = net.op("Add", x, net.op("Relu", y))
    assert runs(folded(net.finish(x, usual, other)).items) == [(5, 2), (5, 1), (5, 2)]


def test_recorded_modules_settle_boundaries_without_parameters():
    net, x = Net(), None
    for index in range(5):
        for name in ("Convolution", "NativeBatchNorm", "Relu", "Mul" if index == 2 else "Dropout"):
            x = net.op(name, x)
    graph = exported(net.finish(x), [f"{at // 4}.{at % 4}" for at in range(20)], {})
    assert all(b.name in ("0", "1", "2", "3", "4", "3–4") for b in blocks_in(folded(graph).items))


def test_blocks_that_run_out_of_order_are_not_named_as_a_range():
    net = Net()
    x = net.op("Tanh", net.leaf("x", 8))
    for index in (0, 2, 1, 3):
        x = net.residual(x, f"blocks.{index}")
    assert folded(net.finish(x)).items[1].name == "blocks.{0,2–1,3}"


def test_wrong_arguments_are_refused():
    with pytest.raises(dotgrad.DotgradError, match="cannot collapse a str"):
        dotgrad.collapse("net.dot")
    with pytest.raises(dotgrad.DotgradError, match="choose from inline"):
        dotgrad.collapse(residual_cnn([1]), params="all")


def test_a_block_fed_by_an_input_joins_the_run():
    net = Net()
    x = net.leaf("x", 2, 8)
    for index in range(4):
        x = net.encoder_layer(x, f"layers.{index}")
    assert runs(folded(net.finish(x)).items) == [(18, 4)]


def test_a_layer_of_many_steps_takes_linear_work():
    torch = need_module("torch")

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = torch.nn.GRU(4, 4), torch.nn.Linear(4, 1)

        def forward(self, x):
            return self.head(self.gru(x)[0])

    graphs = [dotgrad.capture(Recurrent(), torch.zeros(steps, 1, 4)) for steps in (20, 160)]
    work = [lines_run(lambda graph=graph: dotgrad.collapse(graph)) for graph in graphs]
    assert work[1] < 11 * work[0]
