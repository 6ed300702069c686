"""Themes, narrow screens, paper, no script, access, and hostile text."""

import io
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.facts import Facts
from dotgrad.model.findings import Finding
from tests.nets import Net, one_inferred_edge, residual_cnn, transformer
from tests.report.reader import measured
from tests.support import CORPUS, need_module, shared

WHITE, BLACK = "rgb(255, 255, 255)", "rgb(18, 21, 27)"


@pytest.fixture(scope="module")
def html():
    return dotgrad.render(measured(transformer(3)), "html").decode()


def background(reader):
    return reader.view.evaluate("(page) => getComputedStyle(page.parentNode).backgroundColor")


def test_follows_light_and_dark_until_told_otherwise(visit, html):
    reader = visit(html, color_scheme="dark")
    assert background(reader) == BLACK
    reader.page.emulate_media(color_scheme="light")
    assert background(reader) == WHITE
    reader.press("Switch between light and dark")
    assert background(reader) == BLACK


def test_without_script_there_are_the_overview_and_the_tables(visit):
    reader = visit(residual_cnn((3,)), java_script_enabled=False)
    assert reader.box("layer1.0–2 ×3").is_visible()
    assert reader.view.get_by_role("cell", name="layer1.2.bn2.bias").is_visible()
    assert not reader.view.get_by_role("button", name="Zoom in").is_visible()


def test_fits_a_phone(visit, html):
    reader = visit(html, viewport={"width": 360, "height": 700})
    reader.search("layers.1.mlp.up")
    assert reader.page.evaluate("document.documentElement.scrollWidth") == 360
    reader.keys("Enter")
    assert reader.sees(".box.selected")
    assert reader.view.locator(".box.selected").bounding_box()["height"] > 24


def test_prints_the_whole_picture_and_every_row(visit):
    reader = visit(residual_cnn((9,)), color_scheme="dark")
    reader.press("Zoom in")
    pages = need_module("pypdf").PdfReader(io.BytesIO(reader.page.pdf())).pages
    first, everything = pages[0].extract_text(), "".join(page.extract_text() for page in pages)
    assert "MaxPool" in first
    assert "output" in first
    assert "layer1.8.bn2.bias" in everything
    assert "Controls" not in everything


def test_every_control_has_a_name_and_shows_its_focus(visit, html):
    reader = visit(html)
    reader.box("layers.0–2").click()
    reader.press("Back")
    reader.keys("Enter")
    assert reader.view.aria_snapshot().count("- button") > 10
    for line in reader.view.aria_snapshot().splitlines():
        role = line.strip("- :")
        assert role not in ("button", "combobox", "spinbutton", "application"), line
    for _ in range(14):
        reader.keys("Tab")
        assert (
            reader.page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        )


def test_inferred_edges_and_no_others_are_dashed(visit):
    curves = visit(one_inferred_edge()).view.locator(".arrow > :first-child")
    dashes = curves.evaluate_all("(all) => all.map((one) => getComputedStyle(one).strokeDasharray)")
    assert [each != "none" for each in dashes] == [True, False, False]


def test_text_fits_its_box(visit, html):
    reader = visit(html)
    spills = reader.view.locator(".box > text:not(.measure)").evaluate_all(
        """(texts) => texts.filter((text) => {
            const face = [...text.parentNode.querySelectorAll(".face")].at(-1);
            return text.getBBox().width > face.getBBox().width;
        }).map((text) => text.textContent)"""
    )
    assert spills == []


@pytest.mark.parametrize("rankdir", ["TB", "BT", "LR", "RL"])
def test_no_edge_strikes_through_the_title_of_a_frame(visit, rankdir):
    figure = dotgrad.group(dotgrad.read(CORPUS / "unet.dot"), depth=2)
    reader = visit(dotgrad.render(figure, "html", rankdir=rankdir).decode())
    struck = reader.view.locator(".drawing").first.evaluate(
        """(drawing) => {
            const points = [...drawing.querySelectorAll(".arrow path")].flatMap((path) =>
                Array.from({ length: path.getTotalLength() / 4 }, (_, step) =>
                    path.getPointAtLength(4 * step).matrixTransform(path.getScreenCTM())));
            return [...drawing.querySelectorAll(".frame ~ text")].map((title) => {
                const { left, right, top, bottom } = title.getBoundingClientRect();
                return points.some(({ x, y }) => left < x && x < right && top < y && y < bottom);
            });
        }"""
    )
    assert set(struck) == {False}


@pytest.mark.parametrize("fragment", [False, True])
def test_labels_stay_text(visit, fragment):
    nasty = "</script></template><b id=x onclick='a'>\"&amp;{{7*7}}<!--"
    net = Net()
    x = net.op(f"{nasty}Backward0", net.leaf(f"{nasty}.w", 2))
    for step in range(3):
        x = net.op("Relu", net.op("Sin", net.conv(x, f"{nasty}.{step}")))
    graph = replace(net.finish(x), caveats=[nasty + "\x00\x1b"], facts=Facts(error=nasty))
    figure = replace(
        dotgrad.collapse(graph), findings=[Finding(nasty, "error", nasty, nasty, (1,))]
    )
    report = replace(dotgrad.report(graph, title=nasty), pages=dotgrad.report(graph).pages * 2)
    report.pages[0] = report.pages[0]._replace(figure=figure)
    html = dotgrad.render(report, "html", fragment=fragment).decode()
    reader = visit(f'<meta charset="utf-8">{html}' if fragment else html)
    assert reader.texts(".titles > :first-child") == [nasty]
    assert any(hit.startswith(f"{nasty}.2.weight") for hit in reader.search("</script>"))
    reader.search(f"{nasty}.2.weight")
    reader.keys("Enter")
    assert reader.selection == f"{nasty}.2.weight"
    assert reader.page.locator("#x, [onclick]").count() == 0


def test_the_torchscript_sample_opens_graph_by_graph(visit):
    reader = visit(dotgrad.report(shared("samples/torchscript-double-backward.txt")))
    menu = reader.view.get_by_role("combobox", name="Graph")
    counts = []
    for index in range(8):
        menu.select_option(index=index)
        counts.append(reader.texts("header dd")[0])
    assert counts == ["7", "186", "17", "48"] * 2
    assert "RuntimeError" in reader.texts(".error-text")[0]
