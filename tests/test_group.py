"""Grouping by module, with counts worked out from the shapes."""

import json

import pytest

import dotgrad
from dotgrad.model.hierarchy import blocks_in, ops_in
from dotgrad.view.build import view_of
from tests.nets import Net, parse, residual_cnn, transformer
from tests.support import shared

CONV, NORM, LINEAR = 8 * 8 * 9, 2 * 8, 8 * 8 + 8


def totals(figure):
    return {group.module: (len(group.leaves), group.parameters) for group in figure.groups}


def test_counts_by_depth():
    graph = residual_cnn([3])
    assert totals(dotgrad.group(graph, depth=1)) == {
        "conv1": (1, CONV),
        "bn1": (2, NORM),
        "layer1": (18, 6 * (CONV + NORM)),
        "fc": (2, LINEAR),
    }
    assert totals(dotgrad.group(graph))["layer1.2.bn2"] == (2, NORM)


def test_ops_without_parameters_go_where_the_structure_implies():
    graph = residual_cnn([2, 2])
    figure = dotgrad.group(graph)
    graph.validate()
    sizes = {block.name: len(block.ops()) for block in blocks_in(figure.items)}
    assert [sizes[f"layer{name}"] for name in ("1.0", "1.1", "2.0", "2.1")] == [7, 7, 9, 7]
    stored = dotgrad.render(figure, "json")
    adds = [node for node in json.loads(stored)["nodes"] if node.get("op") == "AddBackward0"]
    assert (adds[0]["module"], adds[0]["inferred"]) == ("layer1.0", True)
    assert parse(stored) == graph


def test_a_tied_weight_counts_once():
    net = Net()
    weight = net.leaf("embed.weight", 100, 8)
    hidden = net.linear(net.op("Embedding", weight), "mix")
    figure = dotgrad.group(net.finish(net.op("Mm", hidden, net.op("T", weight))))
    assert totals(figure) == {"embed": (1, 800), "mix": (2, LINEAR)}
    assert [len(block.ops()) for block in blocks_in(figure.items)] == [1, 2]


def test_nameless_leaves_group_by_their_op():
    groups = totals(dotgrad.group(residual_cnn([1], named=False)))
    assert (len(groups), groups["Conv 3"], groups["Linear 1"]) == (7, (1, CONV), (2, LINEAR))


def test_collapse_puts_runs_inside_modules():
    graph = residual_cnn([3, 3, 3])
    figure = dotgrad.group(graph, collapse=True)
    stage = next(block for block in blocks_in(figure.items) if block.name == "layer2")
    assert [block.name for block in stage.instances[0].items] == ["layer2.0", "layer2.1–2"]
    assert len(set(ops_in(figure.items))) == graph.kind_counts()["op"]


def test_published_counts():
    groups = totals(dotgrad.group(dotgrad.read(shared("graphs/resnet18.dot")), depth=1))
    assert sum(count for _, count in groups.values()) == 11_689_512
    assert groups["layer4"] == (15, 8_393_728)


def test_absurd_names_and_shapes_are_no_crash():
    net = Net()
    graph = net.finish(net.op("Add", net.leaf("a." * 3000 + "w", *[10**9] * 2000)))
    assert graph.parameter_count() == 0
    with pytest.raises(dotgrad.DotgradError, match="DOTGRAD_MAX_NESTING"):
        dotgrad.group(graph)


def test_a_recurrent_cell_keeps_its_arithmetic():
    net, h = Net(), None
    table, weight = net.leaf("embed.weight", 9, 8), net.leaf("cell.weight", 8, 8)
    for _ in range(4):
        gates = net.op("Split", net.op("Addmm", net.op("Embedding", table), h, weight))
        h = net.op("Mul", net.op("Sigmoid", gates), net.op("Tanh", gates))
    figure = dotgrad.group(net.finish(net.op("Sum", h)))
    sizes = {block.name: len(block.ops()) for block in blocks_in(figure.items)}
    assert sizes == {"embed": 4, "cell": 20}


def test_a_folded_grouping_has_frames_in_its_bodies_too():
    _, body = view_of(dotgrad.group(transformer(3), collapse=True)).panels
    assert [frame.title for frame in body.frames()] == ["attn", "mlp"]
