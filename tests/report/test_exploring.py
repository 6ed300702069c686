"""Opening, stepping, selecting, searching, tables and links."""

import xml.etree.ElementTree as ET

import pytest

import dotgrad
from tests.large_nets import gru, irregular
from tests.nets import residual_cnn, transformer, unrolled_rnn


@pytest.fixture(scope="module")
def cnn():
    return dotgrad.render(residual_cnn((3, 4)), "html").decode()


def test_opens_on_the_folded_picture_with_a_summary(visit, cnn):
    reader = visit(cnn)
    graph = residual_cnn((3, 4))
    summary = dict(zip(reader.texts("header dt"), reader.texts("header dd"), strict=True))
    assert summary["Ops"] == str(graph.kind_counts()["op"])
    assert {"Parameters", "Depth", "Distinct blocks"} < set(summary)
    assert reader.trail == ["Overview"]
    assert {"layer1.0–2 ×3", "layer2.1–3 ×3"} < set(reader.titles(".block"))


def test_opens_a_block_steps_through_it_and_goes_back(visit, cnn):
    reader = visit(cnn)
    reader.box("layer2.1–3").click()
    assert reader.trail == ["Overview", "layer2.1"]
    reader.box("conv2 · 16×16×3×3").click()
    reader.press("Next instance")
    assert reader.trail == ["Overview", "layer2.2"]
    assert any("layer2.2.conv2.weight" in text for text in reader.texts(".inspector li"))
    reader.view.get_by_role("spinbutton", name="Instance").fill("99")
    reader.keys("Enter")
    assert reader.trail == ["Overview", "layer2.3"]
    reader.press("Back")
    assert (reader.trail, reader.selection) == (["Overview"], "layer2.1–3 ×3")
    reader.box("layer1.0–2").click()
    assert reader.box("conv2 · 8×8×3×3").count() == 1


def test_selection_shows_facts_and_neighbours(visit, cnn):
    reader = visit(cnn)
    reader.box("layer1.0–2").click()
    reader.box("AddBackward0").click()
    assert reader.details == {"Op": "AddBackward0"}
    assert sorted(reader.titles(".input")) == ["BatchNorm", "in"]
    assert reader.titles(".consumer") == ["ReLU"]
    # The shortcut comes from outside the block, and its link leads there.
    reader.view.get_by_role("list", name="Inputs").get_by_role("button", name="MaxPool").click()
    assert (reader.trail, reader.selection) == (["Overview"], "MaxPool")


def test_keyboard_alone_goes_in_and_out(visit, cnn):
    reader = visit(cnn)
    reader.canvas.focus()
    reader.keys(*["ArrowDown"] * 5)
    assert reader.selection == "layer1.0–2 ×3"
    reader.keys("Enter", "ArrowDown", "]", "]", "[")
    assert (reader.trail, reader.selection) == (["Overview", "layer1.1"], "Conv")
    assert reader.texts(".spoken") == ["Conv, in layer1.1"]
    reader.keys("Escape", "/")
    reader.page.keyboard.type("fc.bias\n")
    assert (reader.trail, reader.selection) == (["Overview"], "fc.bias")


@pytest.mark.parametrize(
    ("query", "place", "selection"),
    [
        ("layer2.3.bn2.weight", "layer2.3", "layer2.3.bn2.weight"),
        ("layer1.2", "layer1.2", "layer1.2"),
        ("layer2.2 add", "layer2.2", "Add"),
        ("MaxPool2DWith", "Overview", "MaxPool"),
        ("(16, 16, 3, 3)", "layer2.0", "layer2.0.conv1.weight"),
        ("16x16x3x3", "layer2.0", "layer2.0.conv1.weight"),
    ],
)
def test_search_lands_inside_closed_blocks(visit, cnn, query, place, selection):
    reader = visit(cnn)
    reader.search(query)
    reader.keys("Enter")
    assert (reader.trail[-1], reader.selection) == (place, selection)
    assert reader.sees(".box.selected")


def test_search_takes_numbers_whole_and_admits_to_no_hits(visit):
    reader = visit(transformer(12))
    assert all("layers.1." in hit for hit in reader.search("layers.1 weight"))
    assert len(reader.search("gelu")) == 12
    assert reader.search("nothing(") == []
    assert reader.texts(".hits p") == ["Nothing matches"]


def test_every_parameter_can_be_reached_from_its_row(visit):
    graph = transformer(2)
    reader = visit(graph)
    found = reader.page.evaluate(
        """() => [...document.querySelectorAll("tr[data-node]")].map((row) => {
            row.click();
            const shown = document.querySelector(".box.selected:not(.block)");
            return shown && document.querySelector(".inspector h3").textContent;
        })"""
    )
    assert sorted(found) == sorted(node.name for node in graph.nodes if node.kind == "leaf")


def test_tables_sort_and_follow_the_picture(visit, cnn):
    reader = visit(cnn)
    table = reader.view.get_by_role("table", name="Modules")

    def column(number):
        return table.locator(f"tbody td:nth-child({number})").all_inner_texts()

    original = column(1)
    heading = table.get_by_role("button", name="Parameters")
    heading.click()
    counts = [int(text.replace(",", "")) for text in column(2)]
    assert counts == sorted(counts, reverse=True) != sorted(counts)
    heading.click()
    assert [int(text.replace(",", "")) for text in column(2)] == sorted(counts)
    heading.click()
    assert column(1) == original
    table.get_by_role("button", name="layer2.2.conv2", exact=True).click()
    assert (reader.trail[-1], reader.selection) == ("layer2.2", "Conv")
    rows = reader.texts("tr[aria-current] td:first-child")
    assert rows == ["layer2.2.conv2", "layer2.2.conv2.weight"]


def test_a_link_returns_to_the_place(visit, cnn):
    reader = visit(cnn)
    reader.search("layer2.3.bn2.bias")
    reader.keys("Enter")
    address = reader.copied_address()
    assert reader.page.url == reader.page.url.partition("#")[0] + address
    other = visit(cnn, address)
    assert (other.trail[-1], other.selection) == ("layer2.3", "layer2.3.bn2.bias")
    reader.page.go_back()
    reader.view.locator(".trail button:only-child").wait_for()


def test_a_link_that_makes_no_sense_gives_the_overview(visit, cnn):
    address = "#graph=9&open=99.x-1&select=7.7:400&node=-4&item=3&color=constructor"
    reader = visit(cnn, f"{address}&view=1,x&sort=77,x&focus=-1&module=gone")
    assert (reader.trail, reader.selection) == (["Overview"], None)


def test_the_view_downloads_as_a_standalone_svg(visit, cnn):
    reader = visit(cnn)
    reader.box("layer2.1–3").click()
    with reader.page.expect_download() as download:
        reader.press("Download SVG")
    assert download.value.suggested_filename == "layer2.1.svg"
    svg = ET.parse(download.value.path()).getroot()
    assert {"layer2.1", "conv1 · 16×16×3×3", "weights"} < set(svg.itertext())
    assert any("shape ops" in text for text in svg.itertext())
    fills = {each.get("fill") for each in svg.iter() if each.get("class") == "face"}
    assert len(fills) > 4
    assert all(fill.startswith("rgb") for fill in fills)


def test_switches_between_the_graphs_of_a_file(visit):
    reader = visit(dotgrad.report([residual_cnn((2,)), unrolled_rnn(9)]))
    assert "Tanh" not in reader.titles()
    reader.view.get_by_role("combobox", name="Graph").select_option(index=1)
    assert "Tanh" in reader.titles()
    assert "graph=2" in reader.page.url


def test_any_step_of_a_long_loop_is_in_reach(visit):
    reader = visit(gru(16_000, edited=True))
    assert len(reader.search("relu")) == 1
    reader.keys("Enter")
    assert reader.selection == "ReLU"
    assert reader.sees(".box.selected")


def test_pieces_of_a_graph_without_repeats_open_to_any_depth(visit, monkeypatch):
    monkeypatch.setattr("dotgrad.page.bodies._MOST_ITEMS", 6)
    monkeypatch.setattr("dotgrad.page.bodies._SECTION_ITEMS", 6)
    graph = irregular(150)
    reader = visit(graph)
    last = graph.nodes[graph.inputs[graph.outputs[0]][0]].op
    reader.search(last)
    reader.view.locator(".hits li").last.click()
    assert (len(reader.trail), reader.details["Op"]) == (3, last)
    reader.press(reader.trail[1])
    assert len(reader.trail) == 2
