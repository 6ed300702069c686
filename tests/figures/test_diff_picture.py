"""A changed block stands twice, side by side."""

import pytest

import dotgrad
from dotgrad.view.build import view_of
from tests.figures.drawn import Drawn, exported
from tests.support import CORPUS, need_module

torch = need_module("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.norm_first = norm_first
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        if self.norm_first:
            return x + self.down(self.up(self.norm(x)).relu())
        return self.norm(x + self.down(self.up(x).relu()))


@pytest.fixture(scope="module")
def moved_norm():
    models = [nn.Sequential(*(Block(first) for _ in range(4))) for first in (True, False)]
    return Drawn(dotgrad.diff(*(dotgrad.capture(model, torch.ones(2, 4)) for model in models)))


def test_a_run_that_changed_alike_has_one_pair_of_panels(moved_norm):
    assert moved_norm.titled("~ Block ×4")
    assert [moved_norm.texts.count(side) for side in ("before", "after")] == [1, 1]


def test_matching_layers_are_level_and_the_moved_one_is_marked(moved_norm):
    for title in ("ReLU", "Add"):
        left, right = (box for box in moved_norm.boxes if box.title.endswith(title))
        assert left.y == pytest.approx(right.y, abs=1)
    before, after = sorted(moved_norm.titled("~ LayerNorm"), key=lambda box: box.x)
    assert before.y < left.y < after.y


def test_no_arrow_points_up(moved_norm):
    assert all(points[0].imag < points[-1].imag for points in moved_norm.edges)


def test_added_blocks_leave_those_before_them_unmarked():
    files = [CORPUS / f"residual_cnn{suffix}.dot" for suffix in ("", "_deeper")]
    titles = Drawn(dotgrad.diff(*map(dotgrad.read, files))).titles
    assert [title for title in titles if title[0] in "+−~"] == ["+ ResidualBlock ×2"]


def test_only_the_block_that_lost_its_skip_is_marked():
    files = [CORPUS / f"residual_cnn{suffix}.dot" for suffix in ("", "_no_skip")]
    [box] = Drawn(dotgrad.diff(*map(dotgrad.read, files))).titled("~ ResidualBlock")
    assert box.lines[1] == "layer3.2"


def test_an_added_block_that_builds_tables_is_added_as_a_whole():
    graphs = [exported("decoder", "Decoder", layers=layers) for layers in (2, 4)]
    titles = Drawn(dotgrad.diff(*graphs)).titles
    assert [title for title in titles if title[0] in "+−~"] == ["+ DecoderLayer ×2"]


def test_many_changes_fit_a_page_and_the_legend_names_the_rest():
    def model(activation):
        kinds = [type(f"Kind{number}", (Block,), {}) for number in range(8)]
        blocks = [kind(norm_first=True) for kind in kinds]
        for block in blocks:
            block.up = nn.Sequential(block.up, activation())
        return dotgrad.capture(nn.Sequential(*blocks), torch.ones(2, 4))

    drawn = Drawn(dotgrad.diff(model(nn.Tanh), model(nn.Sigmoid)))
    assert len(drawn.boxes) <= 50
    assert "before" in drawn.texts
    assert any("the inside of " in text for text in drawn.texts)


def test_ops_that_are_only_written_differently_stay_in_their_block(monkeypatch):
    monkeypatch.syspath_prepend(CORPUS)
    graphs = exported("decoder", "Decoder"), exported("decoder_port", "Port")
    view = view_of(dotgrad.diff(*graphs))
    ports = [arrow.target for arrow in view.arrows() if arrow.target.role == "port"]
    assert len(ports) == len(set(ports)) > 0


def test_a_removed_edge_does_not_look_like_one_without_a_gradient():
    files = [CORPUS / f"residual_cnn{suffix}.dot" for suffix in ("", "_no_skip")]
    lines = dotgrad.render(dotgrad.diff(*map(dotgrad.read, files)), "dot").decode().split("\n")
    removed = [line for line in lines if " -> " in line and "#c8372d" in line]
    assert removed
    assert not any("onormal" in line for line in removed)
