"""The options with which a user tidies a figure."""

import pytest

import dotgrad
from tests.figures.drawn import Drawn
from tests.support import CORPUS, cli

DECODER = CORPUS / "decoder.dot"


@pytest.fixture(scope="module")
def graph():
    return dotgrad.read(DECODER)


def test_focus_draws_one_module_alone(graph):
    drawn = Drawn(dotgrad.collapse(graph, focus="layers.2.mlp"))
    assert sorted(drawn.titles) == ["Linear", "Linear", "Linear", "Mul", "SiLU", "out", "x"]
    assert any("layers.2.mlp" in text for text in drawn.texts)


@pytest.mark.parametrize("pattern", ["GatedMLP", "layers.*.mlp"])
def test_a_closed_module_has_a_box_and_no_panel(graph, pattern):
    assert "SiLU" in Drawn(dotgrad.collapse(graph)).titles
    titles = Drawn(dotgrad.collapse(graph, close=[pattern])).titles
    assert "GatedMLP" in titles
    assert "SiLU" not in titles


def test_what_is_hidden_is_bridged_and_said(graph):
    whole, drawn = (Drawn(dotgrad.collapse(graph, hide=hide)) for hide in ([], ["RMSNorm"]))
    assert sorted(drawn.titles) == sorted(title for title in whole.titles if title != "RMSNorm")
    assert len(drawn.edges) == len(whole.edges) - whole.titles.count("RMSNorm")
    assert any("RMSNorm" in text for text in drawn.texts)


def test_rename_and_dim(graph):
    options = {"rename": {"GatedMLP": "SwiGLU <b>"}, "dim": {"T": 16, "d": 64}}
    drawn = Drawn(dotgrad.collapse(graph, **options))
    assert not any("GatedMLP" in text for text in drawn.texts)
    assert drawn.titled("SwiGLU <b>")[0].text.endswith("→ 2×T×d")


def test_without_a_legend_only_the_figure_is_left(graph):
    whole, bare = (Drawn(dotgrad.collapse(graph, legend=legend)) for legend in (True, False))
    assert any("parameters in" in text for text in whole.texts)
    assert not any("parameters in" in text or text == "weights" for text in bare.texts)
    assert bare.titles == whole.titles


@pytest.mark.parametrize("command", ["collapse", "report"])
@pytest.mark.parametrize(
    ("option", "value", "near"),
    [
        ("--focus", "layers.0.atn", "layers.0.attn"),
        ("--close", "GatedMlp2", "GatedMLP"),
        ("--hide", "RMSNrom", "RMSNorm"),
        ("--rename", "Decoderlayers=Block", "DecoderLayer"),
    ],
)
def test_a_pattern_that_matches_nothing_lists_near_names(command, option, value, near, tmp_path):
    result = cli(command, DECODER, option, value, "-o", tmp_path / "out.html")
    assert result.exit_code == 2
    assert near in result.stderr.partition("near names")[2]
    assert not list(tmp_path.iterdir())


def test_the_tables_of_a_hidden_layer_go_with_it(graph):
    assert "Table" in Drawn(dotgrad.collapse(graph)).titles
    assert "Table" not in Drawn(dotgrad.collapse(graph, hide=["RoPE"])).titles
