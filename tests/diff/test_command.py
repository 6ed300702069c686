import json
import os
import subprocess
import sys

import pytest

import dotgrad
from dotgrad.model.node import Node
from dotgrad.testing import assert_same_graph
from dotgrad.view.build import view_of
from tests.diff.test_sentences import linear, mlp
from tests.nets import Net, residual_cnn, torchviz_dot
from tests.support import cli, graphviz, need_program

SENTENCE = "skip connection removed in layer2.1 (1 op)"


@pytest.fixture
def files(tmp_path):
    edited = residual_cnn([2, 2, 3], odd={"layer2.1": {"skip": False}})
    graphs = {"before": residual_cnn([2, 2, 3]), "again": residual_cnn([2, 2, 3]), "after": edited}
    for seed, (name, graph) in enumerate(graphs.items()):
        (tmp_path / f"{name}.dot").write_text(torchviz_dot(graph, seed))
    return [tmp_path / f"{name}.dot" for name in graphs]


def test_exit_codes(files):
    before, again, after = files
    assert cli("diff", before, again).exit_code == 0
    assert cli("diff", before, "-", stdin=after.read_text()).exit_code == 1
    assert cli("diff", before, "missing.dot").exit_code == 2
    assert cli("diff", "-", "-", stdin=after.read_text()).exit_code == 2
    assert cli("diff", before, after, "-o", after).exit_code == 2


def test_text(files):
    lines = cli("diff", files[0], files[2]).stdout.splitlines()
    assert lines[0] == f"- {SENTENCE}"
    assert "    - Add" in lines
    assert lines[-1].startswith("1 change: 61 → 60 ops (0 added, 1 removed)")
    result = dotgrad.diff(dotgrad.read(files[0]), dotgrad.read(files[2]))
    assert b"\x1b[31m    - Add" in dotgrad.render(result, "text", color=True)


def test_json(files):
    data = json.loads(cli("diff", files[0], files[2], "-f", "json").stdout)
    assert (data["equal"], data["added"], data["changed"]) == (False, [], [])
    assert [node["op"] for node in data["removed"]] == ["AddBackward0"]
    assert data["rewired"][0]["before"]["inputs"] == [data["removed"][0]["id"]]
    (change,) = data["changes"]
    assert (change["kind"], change["where"], change["text"]) == ("removed", "layer2.1", SENTENCE)


def test_the_picture_opens_only_the_changed_block(files):
    svg = graphviz(cli("diff", files[0], files[2], "-f", "dot").stdout, "-Tsvg")
    assert "layer2.1.conv1" in svg
    assert "layer1.0.conv1" not in svg
    assert "layer3.1.conv1" not in svg


def test_a_rewired_op_is_not_marked_but_its_edges_are():
    def joined(index):
        net = Net()
        values = [net.linear(None, "a")]
        values.append(net.op("Tanh", net.linear(values[0], "b")))
        return net.finish(net.op("Sub", net.linear(values[1], "c"), values[index]))

    view = view_of(dotgrad.diff(joined(0), joined(1)))
    assert [box.title for box in view.boxes() if box.change and box.role == "op"] == []
    assert sorted(arrow.change for arrow in view.arrows() if arrow.change) == ["added", "removed"]


def test_names_stay_text():
    result = dotgrad.diff(mlp(linear("a")), mlp(linear("<img src=x> [a](b) @all \x1b[2J```")))
    assert b"\x1b" not in dotgrad.render(result, "text")
    prose = dotgrad.render(result, "markdown").decode().split("<details>")[0]
    assert r"&lt;img src=x&gt; \[a\](b)" in prose
    assert "@all" not in prose


def test_markdown_has_the_sentences_and_a_picture(files):
    text = cli("diff", files[0], files[2], "-f", "markdown").stdout
    assert f"- {SENTENCE}\n" in text
    assert "```mermaid" in text


def softmax_blocks(dims):
    def softmax(dim):
        node = Node("op", "SoftmaxBackward0", attrs=(("dim", str(dim)),))
        return lambda net, x: net.builder.add(node, x)

    return mlp(*[step for at, dim in enumerate(dims) for step in (linear(f"h.{at}"), softmax(dim))])


def test_git_difftool_and_textconv(files, tmp_path):
    def git(*arguments):
        command = [need_program("git"), "-C", tmp_path, *arguments]
        environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.run(
            command, capture_output=True, encoding="utf-8", env=environment
        ).stdout

    program, (before, again, after) = f'"{sys.executable}" -m dotgrad', files
    git("init")
    git("config", "difftool.dotgrad.cmd", f'{program} diff "$LOCAL" "$REMOTE"')
    git("config", "diff.dotgrad.textconv", f"{program} collapse -f text")
    (tmp_path / ".gitattributes").write_text("*.dot diff=dotgrad\n")
    git("add", before.name)
    before.write_text(again.read_text())
    assert git("difftool", "-y", "-t", "dotgrad").startswith("no differences")
    assert "@@" not in git("diff")
    before.write_text(after.read_text())
    assert SENTENCE in git("difftool", "-y", "-t", "dotgrad")
    assert "layer2.1" in git("diff")

    # One block of a run differs in an attribute, which an outline need not show.
    dotgrad.write(softmax_blocks([1, 1, 1, 1]), before)
    git("add", before.name)
    dotgrad.write(softmax_blocks([1, 1, 0, 1]), before)
    assert "Softmax dim 1 → 0" in git("difftool", "-y", "-t", "dotgrad")


def test_the_assertion_guards_a_baseline(files, tmp_path, monkeypatch):
    before, again, after = map(dotgrad.read, files)
    baseline = tmp_path / "baseline.json"
    monkeypatch.delenv("DOTGRAD_UPDATE", raising=False)
    with pytest.raises(AssertionError, match="does not exist"):
        assert_same_graph(before, baseline)
    with monkeypatch.context() as updating:
        updating.setenv("DOTGRAD_UPDATE", "1")
        assert_same_graph(before, baseline)
    assert_same_graph(again, baseline)
    with pytest.raises(AssertionError, match="skip connection removed"):
        assert_same_graph(after, baseline)
    assert dotgrad.diff(before, dotgrad.read(baseline)).equal
