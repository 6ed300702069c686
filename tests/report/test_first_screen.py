"""What a reader sees first, and layers: their ops, their gradients, and what is frozen."""

from dataclasses import replace
from itertools import pairwise

import pytest

import dotgrad
from dotgrad.model.node import Gradient
from dotgrad.page.nodes import NodeTable
from dotgrad.page.plots import gradient_plot
from tests.large_nets import decoder
from tests.layers.test_forward_flow import Recorder
from tests.nets import Net
from tests.report.reader import LAPTOP, PHONE, measured

RMS_NORM = ["in", "Pow", "Mean", "Add", "Rsqrt", "Mul", "Mul", "out"]


def test_a_laptop_shows_the_spine_and_one_whole_layer(visit, decoder_page):
    reader = visit(decoder_page, viewport=LAPTOP)
    assert {"Embedding", "Attention", "SiLU", "out", "output"} < set(reader.titles())
    assert reader.sees(".picture")
    assert reader.has_on_screen(".picture")
    assert reader.smallest_type >= 9


def test_a_phone_shows_one_column_that_can_be_read(visit, decoder_page):
    reader = visit(decoder_page, viewport=PHONE)
    assert reader.sees(".drawing")
    assert reader.smallest_type >= 9
    reader.box("layers.0–5").click()
    assert reader.smallest_type >= 9
    assert reader.sees(".box:has-text('Attention')")


def test_a_long_model_opens_with_as_many_modules_closed_as_it_takes(visit):
    net, x = Net(), None
    for part, length in (("stem", 3), ("neck", 24), ("head", 3)):
        for step in range(length):
            x = net.op(f"Step{part}{step}", x) if x else net.op("Sin", net.leaf("stem.w", 2))
            nodes = net.builder.graph.nodes
            nodes[x] = nodes[x]._replace(module=f"{part}.{'s' * (step + 1)}")
    reader = visit(net.finish(x), viewport=LAPTOP)
    assert reader.sees(".drawing")
    assert (reader.titles(".block"), reader.texts(".frame + text")) == (["neck"], ["stem", "head"])
    reader.search("Stepneck23")
    reader.keys("Enter")
    assert (reader.trail, reader.selection) == (["Overview", "neck"], "Stepneck23")


def test_a_click_opens_a_layer_to_its_ops_in_any_instance(visit, decoder_page):
    reader = visit(decoder_page)
    reader.box("post_norm").click()
    assert reader.trail == ["Overview", "model.layers.0", "RMSNorm"]
    assert reader.titles()[-len(RMS_NORM) :] == RMS_NORM
    assert (reader.selection, reader.details["Ops"]) == ("RMSNorm", "6")
    assert reader.listed("Consumers") == ["Linear", "Linear"]
    reader.box("weight · 64").click()
    reader.keys("]")
    assert reader.trail == ["Overview", "model.layers.1", "RMSNorm"]
    assert "model.layers.1.post_norm.weight" in reader.listed("Inputs")
    reader.keys("Escape")
    assert (reader.trail[-1], reader.selection) == ("model.layers.1", "RMSNorm")
    reader.search("layers.4 rsqrt")
    reader.keys("Enter")
    assert (reader.trail[1:], reader.selection) == (["model.layers.4", "RMSNorm"], "Rsqrt")
    assert reader.sees(".box.selected")


def test_every_op_has_a_box_or_is_written_in_one(visit):
    graph = decoder(2)
    count = graph.kind_counts()["op"]
    shown = visit(graph).page.evaluate(
        """(count) => Array.from({ length: count }, (_, node) => {
            history.replaceState(null, "", `#node=${node}`);
            dispatchEvent(new Event("popstate"));
            return [".selected > text", ".inspector h3"].map(
                (each) => document.querySelector(each).textContent);
        })""",
        count,
    )
    assert {(box, op) for box, op in shown if box != op} == {("Linear", "Transpose")}


def test_the_ops_of_a_layer_have_their_own_colours(visit):
    graph = decoder(2)
    nodes = [
        node._replace(grad=Gradient(rms=float(index))) if node.op else node
        for index, node in enumerate(graph.nodes)
    ]
    reader = visit(replace(graph, nodes=nodes), "#color=grad")
    reader.box("post_norm").click()
    reader.box("Rsqrt").last.click()
    roots = [index for index, node in enumerate(nodes) if node.op == "RsqrtBackward0"]
    for root in (roots[1], roots[3]):
        assert reader.texts(".selected .measure") == [f"{root:.1e}"]
        reader.keys("]")


def test_the_gradient_line_follows_the_trend_and_not_the_branches():
    graph = measured(decoder(8))
    swings = {"MmBackward0": 1e-3, "RsqrtBackward0": 1e3, "UnsafeViewBackward0": 1e-3}
    graph.nodes = [
        node._replace(grad=Gradient(rms=node.grad.rms * swings.get(node.op, 1)), module=None)
        if node.grad
        else node
        for node in graph.nodes
    ]
    plot = gradient_plot(NodeTable(dotgrad.collapse(graph)))
    # The embedding, the last norm and the head; and twelve layers on a block's longest path.
    assert plot.deepest == 3 + 8 * 12
    blocks = [height for _, height in plot.line[1:-2]]
    assert len(blocks) == 8
    assert all(before > after for before, after in pairwise(blocks))
    assert not any("Rsqrt" in column.name for column in plot.columns)


@pytest.fixture
def fine_tuned():
    model = Recorder()
    x = model.op("Relu", "act", model.linear(model.tensor("x", "input", 2, 8), "body", 6, 8))
    model.builder.graph.outputs = [model.linear(x, "head", 3, 6, trained=True)]
    return model.builder.build()


def test_a_report_says_what_is_frozen_and_what_has_no_gradient(visit, fine_tuned):
    reader = visit(fine_tuned)
    summary = dict(zip(reader.texts("header dt"), reader.texts("header dd"), strict=True))
    assert [summary[key] for key in ("Parameters", "Trained", "Without gradient")] == [
        "66",
        "18",
        "2",
    ]
    assert "frozen" in reader.texts(".legend li")
    assert reader.texts("tr[data-module=body] td")[-1] == "48"
    reader.box("ReLU").click()
    assert reader.details["Gradient"] == "none needed"
