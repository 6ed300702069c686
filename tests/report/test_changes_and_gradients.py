"""The page of a diff, and what a measured graph adds to its page."""

import base64
import re
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.facts import Facts
from dotgrad.model.findings import Finding
from dotgrad.model.measures import MEASURES
from dotgrad.model.node import Gradient, Node
from tests.nets import residual_cnn, unrolled_rnn
from tests.report.reader import grey_png, measured
from tests.support import CORPUS

FILLS = "(faces) => faces.map((face) => getComputedStyle(face).fill)"


def test_steps_through_changes_before_and_after(visit):
    edits = {"layer1.1": {"activation": "Gelu"}, "layer2.2": {"skip": False}}
    reader = visit(dotgrad.diff(residual_cnn((4, 4)), residual_cnn((4, 4), odd=edits)))
    assert len(reader.texts(".items li")) == 2
    assert reader.sees(".box.changed")
    reader.press("Next change")
    assert (reader.selection, reader.details["Change"]) == ("GELU", "changed")
    reader.press("Before")
    assert reader.selection == "ReLU"
    assert not any("GELU" in title for title in reader.titles())
    reader.keys("n")
    assert (reader.selection, reader.details["Change"]) == ("Add", "removed")
    assert reader.sees(".box.selected")
    reader.press("After")
    assert "layer2.2" in reader.texts(".items [aria-current]")[0]
    assert reader.titles(".removed") == []
    assert reader.sees(".box.selected")


@pytest.mark.parametrize("height", [320, 480])
def test_a_low_report_starts_with_the_change_in_view(visit, height):
    names = "residual_cnn.dot", "residual_cnn_no_skip.dot"
    result = dotgrad.diff(*(dotgrad.read(CORPUS / name) for name in names))
    piece = dotgrad.render(result, "html", fragment=True).decode()
    reader = visit(f'<meta charset="utf-8"><div style="--dotgrad-height: {height}px">{piece}</div>')
    assert reader.sees(".box.removed")
    assert height < 480 or reader.sees(".box.block.changed")


def test_a_diff_of_equal_graphs_says_so(visit):
    reader = visit(dotgrad.report(residual_cnn((2,)), residual_cnn((2,))))
    assert reader.texts(".items h3") == ["Changes 0"]


@pytest.mark.parametrize("measure", ["grad", "params", "saved"])
def test_the_script_colours_as_the_still_picture_does(visit, measure):
    html = dotgrad.render(measured(residual_cnn((3, 3))), "html", color_by=measure).decode()
    still, live = visit(html, java_script_enabled=False), visit(html)
    assert still.texts(".measure") == live.texts(".measure")
    fills = live.view.locator(".face, .upper-range").evaluate_all(FILLS)
    assert fills == still.view.locator(".face, .upper-range").evaluate_all(FILLS)
    assert len(set(fills)) > 3
    assert "log scale" in live.texts("[data-key]:not([hidden])")[0]


@pytest.mark.parametrize(
    "measure", sorted(MEASURES.keys() - {"distance", "flops"})
)  # They need more.
def test_a_report_and_a_file_give_a_box_the_same_colour(visit, measure):
    figure = dotgrad.collapse(measured(residual_cnn((3, 3))), depth=0)
    dot = dotgrad.render(figure, "dot", color_by=measure).decode()
    in_file = re.findall(r'^ *n\d+ \[.*fillcolor="#(\w+)', dot, re.MULTILINE)
    reader = visit(dotgrad.render(figure, "html", color_by=measure).decode())
    faces = reader.view.locator(".drawing").first.locator(".box > rect:last-of-type")
    assert faces.evaluate_all(FILLS) == [f"rgb{tuple(bytes.fromhex(each))}" for each in in_file]


def test_a_run_shows_its_range_and_each_instance_its_own_gradient(visit):
    reader = visit(measured(residual_cnn((3,))))
    reader.view.get_by_role("combobox", name="Colour by").select_option("grad")
    assert reader.box("conv1 · 8×8×3×3").first.locator(".measure").text_content() == "1.0e-09"
    low, high = map(float, reader.texts(".block .measure")[0].split(" to "))
    reader.box("layer1.0–2").click()
    reader.box("bn1").last.click()
    sizes = []
    for _ in range(3):
        sizes.append(float(reader.details["Gradient RMS"]))
        reader.keys("]")
    assert low < sizes[0] < sizes[1] < sizes[2] < high


def test_instances_that_share_a_body_keep_their_own_colours(visit):
    graph = measured(unrolled_rnn(8))
    graph.nodes = [node._replace(saved_bytes=None) for node in graph.nodes]
    reader = visit(dotgrad.render(graph, "html", color_by="grad").decode())
    reader.view.locator(".box.block").first.click()
    reader.box("Tanh").last.click()
    for _ in range(4):
        on_box = float(reader.texts(".selected .measure")[0])
        assert on_box == pytest.approx(float(reader.details["Gradient RMS"]), rel=0.06)
        reader.keys("]")


def test_findings_lead_to_their_place_and_mark_closed_blocks(visit):
    graph = measured(residual_cnn((3,)))
    culprit = next(at for at, node in enumerate(graph.nodes) if node.module == "layer1.2.bn1")
    graph.nodes.append(Node("leaf", name="aux.weight", shape=(2, 2), status="unused"))
    graph.inputs = [*graph.inputs, ()]
    findings = [
        Finding("vanishing", "warning", "layer1.2.bn1", "It fades here.", (culprit,)),
        Finding("unused", "warning", "aux", "It never ran.", (len(graph.nodes) - 1,)),
    ]
    reader = visit(replace(dotgrad.collapse(graph), findings=findings))
    assert "layer1.0–2 ×3" in reader.titles(".warning")
    reader.view.get_by_role("button", name="It fades here").click()
    assert (reader.trail[-1], reader.details["Findings"]) == ("layer1.2", "vanishing")
    reader.press("Previous instance")
    assert reader.titles(".op.warning") == []
    reader.press("Next finding")
    assert (reader.selection, reader.details["Status"]) == ("aux.weight", "unused")
    assert reader.sees(".box.idle.selected")


def test_plots_show_gradient_and_memory_and_lead_to_the_picture(visit):
    graph = measured(residual_cnn((2,)))
    last = graph.inputs[graph.outputs[0]][0]
    graph.nodes[last] = graph.nodes[last]._replace(grad=Gradient(finite=False))
    graph.facts.saliency["x"] = grey_png(6, 4)
    reader = visit(graph)
    dots = reader.view.locator(".column circle")
    assert dots.first.bounding_box()["y"] > dots.last.bounding_box()["y"] + 100
    assert reader.texts(".column .infinite") == ["×"]
    dots.first.click()
    assert reader.details["Gradient RMS"] == "1.00e-09"
    largest = max(graph.nodes, key=lambda node: node.saved_bytes or 0)
    reader.view.locator(".bars button").first.click()
    assert reader.details["Module"] == largest.module
    assert (
        reader.view.get_by_role("img", name="pixel of x").evaluate("(map) => map.naturalWidth") == 6
    )


@pytest.mark.parametrize(
    "text",
    [
        '"><script>alert(1)</script>',
        "é",
        "",
        base64.b64encode(b"<svg>" * 9).decode(),
        grey_png(9000, 1),
    ],
    ids=["markup", "not ASCII", "empty", "not a PNG", "huge"],
)
def test_a_saliency_map_that_is_no_small_png_is_left_out(text, caplog):
    graph = replace(residual_cnn((1,)), facts=Facts(saliency={"x": text}))
    assert b"<img" not in dotgrad.render(graph, "html")
    assert "saliency map of x is left out" in caplog.text


def test_a_report_runs_the_checks_and_says_which_could_not_run():
    graph = residual_cnn((1,))
    html = dotgrad.render(graph, "html").decode()
    skipped = dotgrad.check(graph).skipped
    assert html.count("Not run: ") == len(skipped) > 0
    fading = measured(residual_cnn((3,)))
    assert b"vanishing</b>" in dotgrad.render(fading, "html")
    assert b"vanishing</b>" not in dotgrad.render(dotgrad.check(fading, ignore="vanishing"), "html")
