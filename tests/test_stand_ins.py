"""A size that `export` made up is named wherever a count of parameters is given."""

import pytest

import dotgrad
from tests.support import CORPUS, cli


@pytest.fixture
def marked(tmp_path):
    graph = dotgrad.read(CORPUS / "unet.dot")
    graph.facts.stand_ins = ("classes=10", "config.width=32")
    dotgrad.write(graph, tmp_path / "marked.dot")
    return tmp_path / "marked.dot"


@pytest.mark.parametrize(
    "command", [["info"], ["collapse"], ["collapse", "-f", "text"], ["group"], ["report"]]
)
def test_a_stand_in_is_named_beside_the_count(marked, command):
    text = " ".join(cli(*command, marked).stdout.split())
    assert ", with stand-in classes=10" in text
    assert "stand-in" not in cli(*command, CORPUS / "unet.dot").stdout


def test_a_stand_in_is_no_difference_but_diff_names_it(marked):
    result = cli("diff", CORPUS / "unet.dot", marked)
    assert result.exit_code == 0
    assert "parameters, after with stand-in classes=10" in result.stdout
    assert "parameters, with stand-in classes=10" in cli("diff", marked, marked).stdout
