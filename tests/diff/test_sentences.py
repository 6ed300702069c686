"""Edits of known kinds read as their author would tell them."""

from dataclasses import replace
from functools import cache

import pytest

import dotgrad
from dotgrad.model.node import Gradient
from tests.nets import Net, residual_cnn, transformer, unrolled_rnn
from tests.support import shared


def told(before, after, **options):
    return [change.text for change in dotgrad.diff(before, after, **options).changes]


def mapped(graph, edit):
    return replace(graph, nodes=list(map(edit, graph.nodes)))


def renamed(graph, *pairs):
    def rename(node):
        old, new = next((pair for pair in pairs if pair[0] in (node.name or "")), ("", ""))
        return node._replace(name=node.name.replace(old, new)) if old else node

    return mapped(graph, rename)


def mlp(*steps):
    """Each step is an op's name, or a function of the net and the value so far."""
    net = Net()
    x = net.op("Tanh", net.linear(None, "first"))
    for step in steps:
        x = net.op(step, x) if isinstance(step, str) else step(net, x)
    return net.finish(x)


def linear(name, width=8):
    return lambda net, x: net.linear(x, name, width)


def test_a_skip_connection():
    plain, without = residual_cnn([2, 2]), residual_cnn([2, 2], odd={"layer2.1": {"skip": False}})
    assert told(plain, without) == ["skip connection removed in layer2.1 (1 op)"]
    assert told(without, plain) == ["skip connection added in layer2.1 (1 op)"]


def test_blocks_are_counted_by_stage():
    assert told(residual_cnn([3, 2, 2]), residual_cnn([2, 2, 6])) == [
        "a block removed in layer1: 3 → 2 blocks (7 ops)",
        "4 blocks added in layer3: 2 → 6 blocks (28 ops)",
    ]


def test_blocks_are_found_without_names():
    result = dotgrad.diff(transformer(12, named=False), transformer(13, named=False))
    assert (len(result.added), result.removed, result.changed) == (18 + 16, [], [])
    (change,) = result.changes
    assert change.text.endswith("12 → 13 such blocks in a row (18 ops)")


def test_steps_of_a_cell():
    assert told(unrolled_rnn(20), unrolled_rnn(23)) == [
        "3 steps added in cell: 20 → 23 steps (15 ops)"
    ]


def test_one_activation_and_all_of_them():
    base = transformer(32)
    assert told(base, transformer(32, odd={17: "Silu"})) == ["GELU → SiLU in layers.17.mlp"]
    assert told(base, transformer(32, odd=dict.fromkeys(range(32), "Silu"))) == [
        "in all 32 layers: GELU → SiLU in layers.0–31.mlp"
    ]


def test_a_cut():
    net = Net()
    whole, cut = mlp(linear("a"), "Relu", linear("b")), net.finish(net.linear(None, "b"))
    assert told(whole, cut) == [
        "the graph is cut before b; 4 parameter tensors get no gradient (6 ops removed)"
    ]
    assert told(cut, whole) == [
        "the graph is no longer cut before b; 4 parameter tensors now get a gradient (6 ops added)"
    ]


def test_frozen_weights_and_a_removed_bias():
    def unbiased(net, x):
        return net.op("Mm", x, net.op("T", net.leaf("a.weight", 8, 8)))

    base = mlp(linear("a"), "Relu")
    assert told(base, mlp("Addmm", "Relu")) == [
        "the 2 parameter tensors of a get no gradient (1 op removed)"
    ]
    assert told(base, mlp(unbiased, "Relu")) == ["bias removed in a"]


@pytest.mark.parametrize(("op", "is_change"), [("Sub", True), ("Cat", True), ("Add", False)])
def test_swapped_operands_count_where_order_matters(op, is_change):
    before = mlp(lambda net, x: net.op(op, net.op("Sin", x), net.op("Cos", x)))
    after = mlp(lambda net, x: net.op(op, net.op("Cos", x), net.op("Sin", x)))
    assert told(before, after) == [f"operands of {op} swapped after first"] * is_change


def test_a_rewired_skip():
    def build(tap):
        net = Net()
        values = [net.linear(None, "a")]
        for name in "bc":
            values.append(net.linear(values[-1], name))
        return net.finish(net.op("Sub", values[-1], values[tap]))

    (text,) = told(build(0), build(1))
    assert text.startswith("input of Sub rewired")
    assert text.endswith("from b, not from a")


def test_a_norm_that_moves_into_the_branch():
    def layer(index, pre):
        def step(net, x):
            y = net.norm(x, f"h.{index}.norm", op="NativeLayerNorm") if pre else x
            y = net.op("Add", x, net.op("Relu", net.linear(y, f"h.{index}.fc")))
            return y if pre else net.norm(y, f"h.{index}.norm", op="NativeLayerNorm")

        return step

    post, pre = (mlp(*[layer(index, pre) for index in range(4)], "Sin") for pre in (False, True))
    assert told(post, pre) == ["LayerNorm ×4 moved in h.0–3.norm: into the residual branch"]


def test_a_concatenation_is_told_with_its_consequence():
    def join(net, x):
        return net.op("Cat", x, net.op("Relu", net.linear(x, "a")))

    assert told(mlp(join, linear("b", 16)), mlp(linear("a"), "Relu", linear("b"))) == [
        "skip connection removed in a (1 op); so b changed shape: 16 → 8"
    ]


def test_shapes_and_names_can_be_ignored():
    before, after = mlp(linear("a")), mlp(linear("b", 4))
    assert told(before, after) == ["b changed shape: 8 → 4", "a renamed to b (2 tensors)"]
    assert len(told(before, after, ignore=["names"])) == 1
    assert told(before, after, ignore=["names", "shapes"]) == []
    with pytest.raises(dotgrad.DotgradError, match="cannot ignore 'colour'"):
        told(before, after, ignore=["colour"])


def test_new_numbers_are_no_change_unless_the_order_changes():
    base = transformer(3)
    result = dotgrad.diff(base, renamed(base, ("layers.2", "layers.5")))
    assert result.equal
    assert "16 parameter tensors are renumbered" in result.notes[0]
    assert told(base, renamed(base, ("layers.1", "layers.2"), ("layers.2", "layers.1")))
    assert told(mlp(linear("fc1")), mlp(linear("fc2"))) == ["fc1 renamed to fc2 (2 tensors)"]


def test_facts_of_one_side_are_no_change():
    def enrich(node):
        return node._replace(
            shape=node.shape or (2, 8),
            dtype="float32",
            device="cuda:0",
            source="net.py:3",
            saved_bytes=64,
            attrs=(("eps", "0.1"),),
        )

    assert told(transformer(2, named=False), mapped(transformer(2), enrich)) == []


def test_gradients_are_compared_only_on_request():
    def measured(sizes):
        def measure(node):
            rms = sizes.get(node.owner, 1.0)
            return node._replace(grad=Gradient(rms=rms, finite=rms is not None))

        return mapped(mlp(linear("a"), linear("b"), linear("c"), linear("d")), measure)

    before = measured({"d": 1e-12})
    after = measured({"first": 0.002, "a": 3.0, "b": None, "d": 1e-9})
    assert told(before, after) == []
    assert sorted(told(before, after, grads=True)) == [
        "gradients are no longer finite in b (2 tensors)",
        "gradients are up to 500× smaller in first (2 tensors)",
    ]
    assert b"+ b.bias  not finite" in dotgrad.render(
        dotgrad.diff(before, after, grads=True), "text"
    )
    with pytest.raises(dotgrad.DotgradError, match="second graph has no gradients"):
        told(before, mlp(), grads=True)


SAMPLES = {
    "resnet18 resnet18-again": [],
    "resnet18 resnet18-no-skip": ["skip connection removed in layer3.1 (1 op)"],
    "resnet18 resnet18-detached": [
        "the graph is cut before layer3.0; 30 parameter tensors get no gradient (34 ops removed)"
    ],
    "resnet18 resnet18-frozen": [
        "the 6 parameter tensors of layer2.1 get no gradient (no op removed)"
    ],
    "resnet18 resnet18-100-classes": ["fc and the output changed shape: 1000 → 100"],
    "resnet18 resnet34": [
        "a block added in layer1: 2 → 3 blocks (7 ops)",
        "2 blocks added in layer2: 2 → 4 blocks (14 ops)",
        "4 blocks added in layer3: 2 → 6 blocks (28 ops)",
        "a block added in layer4: 2 → 3 blocks (7 ops)",
    ],
    "resnet50 resnet50-extra-block": ["a block added in layer3: 6 → 7 blocks (10 ops)"],
    "llama-32 llama-32-gelu-in-17": ["SiLU → GELU in model.layers.17.mlp"],
}


@pytest.mark.parametrize("names", SAMPLES)
def test_real_architectures(names):
    graphs = [dotgrad.read(shared(f"graphs/{name}.dot")) for name in names.split()]
    assert told(*graphs) == SAMPLES[names]


@pytest.mark.parametrize(
    "names", ["lstm-sender-run1 lstm-sender-run2", "ssd-pair-lf ssd-pair-crlf"]
)
def test_published_pairs_of_one_model(names):
    assert told(*[dotgrad.read(shared(f"wild/torchviz/{name}.gv")) for name in names.split()]) == []


def test_one_model_seven_years_apart():
    files = "samples/resnet18-listing.truth.dot", "graphs/resnet18-100-classes.dot"
    assert told(*[dotgrad.read(shared(name)) for name in files]) == [
        "AvgPool → Mean before fc",
        "the input x gets no gradient (no op removed)",
    ]


def sequential(*layers):
    net, x = Net(), None
    for index, layer in enumerate(layers):
        x = getattr(net, layer)(x, str(index)) if layer.islower() else net.op(layer, x)
    return net.finish(x)


@pytest.mark.parametrize("depth", [1, 2, 8])
def test_one_more_of_like_layers_is_no_cut(depth):
    short, long = (sequential("linear", *["Relu", "linear"] * n) for n in (depth, depth + 1))
    for before, after, kind in ((short, long, "added"), (long, short, "removed")):
        result = dotgrad.diff(before, after)
        assert ([change.kind for change in result.changes], result.notes) == ([kind], [])


def test_a_parallel_branch_is_no_cut():
    def heads(count):
        net = Net(named=False)
        x = net.linear(None, "trunk")
        branches = [net.linear(net.op("Relu", net.linear(x, "a")), "b") for _ in range(count)]
        return net.finish(net.op("Cat", *branches))

    assert told(heads(3), heads(4)) == [
        "a parallel branch added before Cat: 3 → 4 branches (5 ops)"
    ]
    assert told(heads(4), heads(3)) == [
        "a parallel branch removed or detached before Cat: 4 → 3 branches (5 ops)"
    ]


def test_a_transposed_weight():
    plain = mlp(lambda net, x: net.op("Mm", x, net.leaf("b.weight", 8, 8)))
    turned = mlp(lambda net, x: net.op("Mm", x, net.op("T", net.leaf("b.weight", 8, 8))))
    assert told(plain, turned) == ["Transpose added in Linear b (1 op)"]
    assert told(turned, plain) == ["Transpose removed in Linear b (1 op)"]


@pytest.mark.parametrize("rest", [[], ["Sin"]])
@pytest.mark.parametrize(
    "names", [("UpsampleNearest2D", "UpsampleBilinear2D"), ("PowBackward0", "PowBackward2")]
)
def test_ops_with_one_short_name_are_told_by_their_own(names, rest):
    before, after = (mlp(name, *rest) for name in names)
    assert told(before, after) == [f"{names[0]} → {names[1]} after first"]


@pytest.mark.parametrize(("depth", "tail"), [(1, "in 1"), (3, "in {1,4,7} (3 places)")])
def test_neighbours_that_trade_places(depth, tail):
    before = sequential(*["linear", "norm", "Relu"] * depth, "linear")
    after = sequential(*["linear", "Relu", "norm"] * depth, "linear")
    assert told(after, before) == [f"BatchNorm now comes before ReLU {tail}"]
    (change,) = dotgrad.diff(before, after).changes
    assert change.kind == "moved"
    assert change.text.startswith("ReLU now comes before BatchNorm")


def test_sharing_modules_is_one_change():
    def stack(*names):
        net, x = Net(), None
        net.leaf = cache(net.leaf)
        for name in names:
            x = net.op("Relu", net.linear(net.norm(x, f"h.{name}.norm"), f"h.{name}.fc"))
        return net.finish(x)

    assert told(stack(*"0123"), stack(*"0121")) == ["weights tied in h.3: h.1 in place of h.3"]
    assert told(stack(*"0123"), stack(*"0000")) == ["weights tied in h.1–3: h.0 in place of h.1–3"]
    assert told(stack(*"0121"), stack(*"0123")) == ["weights untied in h.3: h.3 in place of h.1"]


def test_one_detach_is_one_change_however_many_ops_took_the_value():
    def build(detached):
        net = Net()
        x = net.linear(None, "a")
        h = net.linear(x, "b")
        taken = None if detached else h
        scores = net.op("Bmm", net.op("Tanh", x), None if detached else net.op("View", h))
        return net.finish(net.op("Sub", net.linear(taken, "c"), scores), h)

    assert told(build(False), build(True)) == ["the graph is cut at b (1 op removed)"]
    assert told(build(True), build(False)) == ["the graph is no longer cut at b (1 op added)"]


def test_layers_that_trade_places_around_an_activation():
    def build(first, second):
        net = Net()
        return net.finish(net.linear(net.op("Relu", net.linear(None, first)), second))

    (text,) = told(build("a", "b"), build("b", "a"))
    assert "swapped places" in text
