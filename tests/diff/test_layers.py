"""`diff` calls ops and layers what the other commands call them."""

from dataclasses import replace

import dotgrad
from dotgrad.model.node import Gradient
from tests.nets import Net


def texts(before, after, **options):
    return [change.text for change in dotgrad.diff(before, after, **options).changes]


def normed(norm=True, cast=False):
    net = Net()
    x = net.linear(None, "fc")
    if norm:
        variance = net.op("Add", net.op("MeanBackward1", net.op("Pow", x)))
        scale = net.op("Rsqrt", net.op("ToCopy", variance) if cast else variance)
        x = net.op("Mul", net.leaf("norm.weight", 8), net.op("Mul", x, scale))
    return net.finish(net.linear(x, "head"))


def test_a_whole_layer_is_named_as_one():
    assert texts(normed(norm=False), normed()) == ["RMSNorm added at norm (6 ops)"]


def test_a_part_of_a_layer_is_named_with_the_layer():
    assert texts(normed(), normed(cast=True)) == ["Cast added in RMSNorm norm (1 op)"]


def test_a_reshaped_weight_belongs_to_the_op_that_uses_it():
    def model(op):
        net = Net()
        weight = net.op("View", net.leaf("gate.scale", 16))
        return net.finish(net.op(op, net.linear(None, "fc"), weight))

    assert texts(model("Mul"), model("Div")) == ["Mul → Div in gate"]


def test_what_follows_a_tied_embedding_is_not_inside_it():
    def model(*steps):
        net = Net()
        table = net.leaf("shared.weight", 50, 8)
        halves = []
        for name in ("encoder", "decoder"):
            x = net.op("Embedding", table)
            for step in steps:
                x = net.op(step, x)
            halves.append(net.linear(x, name))
        return net.finish(net.op("Sub", *halves))

    assert not any("in shared" in text for text in texts(model(), model("Sin")))


def test_gradients_are_compared_by_rms_also_where_only_norms_are_known():
    def measured(gradient):
        graph = normed()
        return replace(graph, nodes=[node._replace(grad=gradient) for node in graph.nodes])

    by_rms, by_norm = Gradient(rms=1.0), Gradient(norm=100.0, shape=(100, 100))
    assert texts(measured(by_rms), measured(by_norm), grads=True) == []


def test_equal_graphs_are_not_grouped_into_layers(monkeypatch):
    monkeypatch.setattr("dotgrad.transforms.diff.side.layers_of", None)
    assert dotgrad.diff(normed(), normed()).equal


def test_a_frozen_weight_with_an_edge_is_compared_like_any_other():
    def frozen(width):
        net = Net()
        graph = net.finish(net.op("Mul", net.linear(None, "fc"), net.leaf("gain", width)))
        nodes = [x._replace(status="frozen") if x.name == "gain" else x for x in graph.nodes]
        return replace(graph, nodes=nodes)

    assert texts(frozen(8), frozen(8)) == []
    assert texts(frozen(8), frozen(1)) == ["gain changed shape: 8 → 1"]


def test_a_dropout_inside_attention_is_still_called_so():
    def model(drops):
        net = Net()
        query, key, value = (net.linear(None, f"attn.{name}") for name in "qkv")
        weights = net.op("Softmax", net.op("Bmm", query, key))
        graph = net.finish(net.op("Bmm", net.op("Mul", weights) if drops else weights, value))
        nodes = [
            node._replace(module="attn.drop" if node.op == "MulBackward0" else "attn")
            if node.kind == "op"
            else node
            for node in graph.nodes
        ]
        return replace(graph, nodes=nodes, classes={"attn": "Block", "attn.drop": "Dropout"})

    assert texts(model(drops=False), model(drops=True)) == ["Dropout added at attn.drop (1 op)"]
