"""The page of an exported model: what is trained, what takes time, and keeping one's place."""

from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.facts import Facts
from dotgrad.model.node import Time
from tests.nets import residual_cnn
from tests.support import CORPUS, need_module

torch = need_module("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(4), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(norm) for _ in range(4)))

    def forward(self, x):
        return self.blocks(x)


def export(model):
    return dotgrad.capture(model, torch.ones(2, 3, 4))


def test_trained_and_frozen_layers_are_told_apart(visit):
    model = Model().requires_grad_(False)
    for block in model.blocks:
        block.up.requires_grad_()
    model.unused = nn.Linear(100, 100)
    reader = visit(export(model))
    assert "frozen" in reader.box("down").first.text_content()
    assert "frozen" not in reader.box("up ·").first.text_content()
    figures = dict(zip(reader.texts("header dt"), reader.texts("header dd"), strict=True))
    assert figures["Trained"] == "160"


def test_the_slowest_layer_is_found_by_sorting_and_by_its_name_in_top(visit):
    graph = export(Model())
    nodes = [
        node._replace(time=Time(1.0 if node.module == "blocks.2.up" else 1e-3, 0.0))
        if node.kind == "op"
        else node
        for node in graph.nodes
    ]
    reader = visit(replace(graph, nodes=nodes))
    reader.press("Own time")
    assert reader.texts("td button")[0] == "blocks.2.up"
    hits = reader.search("blocks.*.up")
    assert [hit.partition("module")[0] for hit in hits[:4]] == [f"blocks.{n}.up" for n in range(4)]


def test_a_layer_has_one_shape_in_its_box_its_details_and_a_search(visit):
    reader = visit(export(Model()))
    assert "2×3×8" in reader.box("up ·").first.text_content()
    reader.box("up ·").first.click()
    assert reader.details["Shape"] == "2×3×8"
    assert "Linearblocks.0.up · 2×3×8" in reader.search("blocks.0.up")


def test_search_finds_layers_and_not_each_of_their_ops(visit):
    assert len(visit(dotgrad.read(CORPUS / "decoder.dot")).search("rope")) == 4 * 2


def test_switching_sides_keeps_the_place(visit):
    reader = visit(dotgrad.report(export(Model()), export(Model(nn.RMSNorm))))
    reader.box("Block ×4").click()
    reader.box("RMSNorm").first.click()
    reader.keys("]")
    assert (reader.details["Change"], reader.details["Module"]) == ("changed", "blocks.1.norm")
    for side, norm in (("Before", "LayerNorm"), ("After", "RMSNorm")):
        reader.press(side)
        assert (reader.heading, reader.details["Module"]) == (norm, "blocks.1.norm")


@pytest.mark.parametrize(("level", "has_views"), [("layer", False), ("op", True)])
def test_the_report_of_a_diff_has_a_level(visit, level, has_views):
    reader = visit(dotgrad.report(export(Model()), export(Model(nn.RMSNorm)), level=level))
    assert ("View" in reader.titles()) == has_views


def test_a_log_that_ends_in_an_error_says_so_on_its_first_page(visit):
    last = replace(residual_cnn((3,)), facts=Facts(error="RuntimeError: out of memory"))
    reader = visit(dotgrad.report([residual_cnn((2,)), last]))
    assert reader.texts(".error-text") == ["RuntimeError: out of memory"]
    assert "no findings" not in reader.view.text_content()


def test_the_theme_outlasts_a_reload(visit):
    reader = visit(residual_cnn((2,)))
    reader.press("Switch between light and dark")
    reader.page.reload()
    assert reader.page.locator(".report.live").get_attribute("data-theme") == "dark"


def test_a_sideways_picture_is_whole_on_the_screen(visit):
    page = dotgrad.render(dotgrad.read(CORPUS / "residual_cnn.dot"), "html", rankdir="LR")
    assert visit(page.decode()).sees(".picture")
