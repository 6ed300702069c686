"""Where a repeat begins. Each preference has a graph that folds wrongly without it."""

import pytest

import dotgrad
from dotgrad.model import ops
from dotgrad.model.hierarchy import Block, ops_in
from dotgrad.transforms.collapse import phase
from tests.nets import Net


def chain(net, x, names):
    for name in names.split():
        x = net.conv(x, "") if name == "Conv" else net.op(name, x)
    return x


def side_inputs(net, x):
    """The ops repeat from the first `Sub` on, but a cut before it would part two values."""
    x = net.op("Sub", x, net.op("Abs", net.leaf("", 8)))
    for _ in range(4):
        x = net.op("Sub", net.op("Sin", x), net.op("Cos", net.leaf("", 8)))
    return net.op("Div", net.op("Sin", x), net.op("Cos", net.leaf("", 8)))


def activations(net, x):
    return chain(net, x, "Relu" + " Conv Relu" * 4 + " Conv")


def mlp_first(net, x):
    for _ in range(4):
        x = net.op("Add", x, chain(net, x, "Conv Relu"))
        x = net.op("Add", x, chain(net, x, "Sin Cos Exp Log"))
    return x


def stacked_cells(net, x):
    weights = [net.leaf("", 8, 8, 3) for _ in range(2)]
    states, outputs = [None, None], []
    for _ in range(6):
        below = None
        for cell, weight in enumerate(weights):
            joined = net.op("Cat", below, states[cell]) if below or states[cell] else None
            below = states[cell] = net.op("Tanh", net.op("Convolution", joined, weight))
        outputs.append(below)
    return net.op("Stack", *outputs)


def scaled_residuals(net, x):
    x = net.op("Add", chain(net, x, "Sin"), x)
    for _ in range(4):
        x = net.op("Div", x)
        x = net.op("Add", chain(net, x, "Conv Relu Conv"), x)
    return net.op("Div", x)


def decoder_with_skips(net, x):
    skips = [x := chain(net, x, name) for name in ("Sin", "Cos", "Exp", "Log", "Abs")]
    x = chain(net, x, "Conv Relu")
    for _ in range(4):
        x = chain(net, net.op("Cat", x, skips.pop()), "Conv Relu")
    return x


def spare_mlp(net, x):
    x = mlp_first(net, x)
    return net.op("Add", x, chain(net, x, "Conv Relu"))


def inner_pairs(net, x):
    return chain(net, x, "Sin Cos" + " Exp Sin Cos Sin Cos" * 4)


# For each preference a graph, with the body and the repeats of its longest run.
CASES = {
    "values_crossing": (side_inputs, "Sin Cos Sub", 4),
    "splits_off_an_activation": (activations, "Conv ReLU", 4),
    "repeats_lost": (mlp_first, "Conv ReLU Add Sin Cos Exp Log Add", 4),
    "leaves_half_a_step": (stacked_cells, "Cat Conv Tanh Cat Conv Tanh", 5),
    "ends_before_a_fork": (scaled_residuals, "Conv ReLU Conv Add Div", 4),
    "ends_in_a_concat": (decoder_with_skips, "Cat Conv ReLU", 4),
    "last_unit_length": (spare_mlp, "Sin Cos Exp Log Add Conv ReLU Add", 4),
    "splits_an_inner_run": (inner_pairs, "Exp Sin Cos Sin Cos", 4),
}


def longest_run(build):
    net = Net(named=False)
    graph = net.finish(build(net, net.op("Neg", net.leaf("", 8))))
    blocks = [item for item in dotgrad.collapse(graph).items if isinstance(item, Block)]
    run = max(blocks, key=lambda block: len(block.ops()))
    body = [ops.label(graph.nodes[op].op) for op in ops_in(run.instances[0].items)]
    return " ".join(body), len(run.instances)


@pytest.mark.parametrize("preference", phase.PREFERENCES, ids=lambda each: each.__name__)
def test_each_preference_is_needed(preference, monkeypatch):
    build, *expected = CASES[preference.__name__]
    assert longest_run(build) == tuple(expected)
    others = [each for each in phase.PREFERENCES if each is not preference]
    monkeypatch.setattr(phase, "PREFERENCES", others)
    assert longest_run(build) != tuple(expected)
