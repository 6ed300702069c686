"""What is chosen comes into view, no number is cut, and the page says what is true."""

import io
import xml.etree.ElementTree as ET
from dataclasses import replace

import pytest

import dotgrad
from tests import large_nets
from tests.nets import legacy_hook_log, residual_cnn, transformer
from tests.report.reader import CUT_NUMBERS, PHONE, measured
from tests.support import cli

COLUMN = """<!doctype html><meta charset="utf-8"><body style="max-width: 680px">
<nav style="position: sticky; top: 0; height: 48px; z-index: 9; background: gray"></nav>
<div style="height: 600px"></div>{}<div style="height: 2000px"></div>"""


@pytest.fixture(scope="module")
def in_a_column():
    edits = {"layer1.1": {"activation": "Gelu"}, "layer2.2": {"skip": False}}
    diff = dotgrad.diff(residual_cnn((4, 4)), residual_cnn((4, 4), odd=edits))
    results = (diff, measured(residual_cnn((3,))))
    return COLUMN.format(
        "".join(dotgrad.render(it, "html", fragment=True).decode() for it in results)
    )


@pytest.mark.parametrize("viewport", [PHONE, {"width": 1280, "height": 720}], ids=["phone", "docs"])
def test_what_is_chosen_comes_into_view_with_its_details(visit, in_a_column, viewport):
    document = visit(in_a_column, viewport=viewport)

    def assert_in_view(reader, *details):
        assert reader.sees(".box.selected")
        for part in (".toolbar", ".box.selected", *details):
            assert reader.has_on_screen(part, below=48), part
        sidebar = reader.view.locator(".sidebar")
        assert sidebar.evaluate("(it) => it.scrollHeight - it.clientHeight") == 0

    diff, checked = document.nth(0), document.nth(1)
    diff.view.locator("[data-item]").last.click()
    assert_in_view(diff, ".chosen", ".inspector h3", ".inspector dd")
    assert "layer2.2" in diff.texts(".chosen")[0]
    diff.view.locator(".chosen").get_by_role("button", name="Previous change").click()
    assert diff.selection == "GELU"
    assert_in_view(diff, ".chosen", ".inspector dd")
    checked.view.locator("[data-item]").first.click()
    assert_in_view(checked, ".chosen .badge")
    checked.search("layer1.2.bn2.bias")
    checked.page.evaluate("scrollBy(0, -400)")
    checked.keys("Enter")
    assert_in_view(checked, ".inspector h3", ".inspector dd")


def test_a_row_leads_to_the_picture_and_its_toolbar_and_a_selection_to_its_rows(
    visit, decoder_page
):
    reader = visit(decoder_page)
    reader.row("model.layers.2.attn.q_proj.weight").click()
    assert reader.has_on_screen(".toolbar")
    assert reader.has_on_screen(".box.selected")
    reader.keys("]", "]", "]")
    for table in ("Modules", "Parameters"):
        scroller = f".scroller[aria-label={table}]"
        assert reader.texts(f"{scroller} [aria-current] button")[0].startswith("model.layers.5.")
        assert reader.sees(f"{scroller} [aria-current]", within=scroller)


@pytest.mark.parametrize(
    ("module", "place", "children"),
    [
        ("model.layers.5", "model.layers.5", ["input_norm", "attn", "post_norm", "mlp"]),
        ("model.layers.2.mlp", "model.layers.2", ["gate_proj", "up_proj", "down_proj"]),
        ("model", "Overview", ["embed", "layers", "norm"]),
    ],
)
def test_a_modules_row_describes_the_module(visit, decoder_page, module, place, children):
    reader = visit(decoder_page)
    reader.row(module).click()
    own = [it for it in large_nets.decoder(6).nodes if (it.name or "").startswith(f"{module}.")]
    assert (reader.trail[-1], reader.heading) == (place, module)
    assert (
        reader.details["Parameters"] == f"{sum(it.elements for it in own):,} in {len(own)} tensors"
    )
    assert reader.listed("Modules") == [f"{module}.{child}" for child in children]
    assert reader.texts("[data-modules] [aria-current] button") == [module]


def test_no_number_is_cut_at_any_width(visit):
    graph = measured(transformer(1))
    long = "base_model.model.vision_tower.encoder_with_a_name_that_never_breaks."
    graph.nodes = [
        node._replace(name=long + node.name, shape=(128_256, 8_192), status="frozen")
        if node.kind == "leaf"
        else node._replace(module=node.module and long + node.module)
        for node in graph.nodes
    ]
    classes = {
        node.module: "NonDynamicallyQuantizableLinear" for node in graph.nodes if node.module
    }
    reader = visit(replace(graph, classes=classes))
    assert "1,050,673,152" in reader.texts("td")
    for width in (320, 390, 620, 700, 1024, 1360, 1440, 1920):
        reader.page.set_viewport_size({"width": width, "height": 800})
        assert reader.view.locator(".scroller").evaluate_all(CUT_NUMBERS) == [], width
        assert reader.page.evaluate("document.documentElement.scrollWidth") == width


def test_a_download_keeps_the_selection_and_the_ramp(visit):
    reader = visit(measured(residual_cnn((2,))), "#color=grad")
    reader.box("MaxPool").click()
    with reader.page.expect_download() as download:
        reader.press("Download SVG")
    svg = ET.parse(download.value.path()).getroot()
    (selected,) = [each for each in svg.iter() if "selected" in each.get("class", "")]
    assert selected.find("*[@class='ring']").get("stroke") == "rgb(36, 86, 214)"
    ramp = svg.find(".//*[@id='ramp']")
    on_page = reader.view.locator("[data-key=grad] .ramp").evaluate(
        "(ramp) => getComputedStyle(ramp).backgroundImage"
    )
    assert on_page == f"linear-gradient(90deg, {', '.join(it.get('stop-color') for it in ramp)})"
    assert svg.find(".//*[@fill='url(#ramp)']") is not None
    assert {"1.0e-09", "1.0e-01, log scale"} < set(svg.itertext())


def test_any_commands_report_names_its_files(visit, tmp_path):
    paths = []
    for folder, depth in (("old", 1), ("new", 2)):
        (tmp_path / folder).mkdir()
        paths.append(large_nets.saved(transformer(depth), tmp_path / folder / "net.dot"))
    assert cli("diff", *paths, "-o", tmp_path / "d.html").exit_code == 1
    reader = visit(tmp_path / "d.html")
    assert [reader.page.title()] == reader.texts("h1") == ["old/net.dot → new/net.dot"]
    assert "<h1>net.dot</h1>" in cli("check", paths[0], "-f", "html").stdout


def test_a_hook_logs_findings_lead_to_layers_and_figures(visit):
    reader = visit(dotgrad.read(io.StringIO(legacy_hook_log())))
    assert sorted(reader.titles(".warning")) == ["Conv", "Linear", "Softmax"]
    reader.keys("n")
    assert (reader.selection, reader.details["Gradient norm at its input"]) == (
        "Softmax",
        "1.00e-10",
    )
    reader.press("Clear the selection")
    reader.view.get_by_role("button", name="legacy-hook").click()
    assert reader.selection == "Softmax"
