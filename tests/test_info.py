import json

import networkx
import pytest

import dotgrad
from tests import nets
from tests.support import cli, shared


def script(title, op, shape="2"):
    return f"{title}:\ngraph(%x : Float({shape})):\n%y : Tensor = aten::{op}(%x)\nreturn (%y)\n"


PAIR = script("Forward code", "sin") + script("Backward code", "cos")


def test_json_counts_a_graph_of_known_structure():
    result = cli("info", "-", "-f", "json", stdin=nets.torchviz_dot(nets.unrolled_rnn(3)))
    assert json.loads(result.stdout)["graphs"] == [
        {
            "title": None,
            "reader": "torchviz",
            "ops": 15,
            "leaves": 3,
            "nodes": 19,
            "edges": 24,
            "parameters": 8 * 4 + 8 * 8 + 8,
        }
    ]


def test_the_text_of_one_graph():
    net = nets.Net()
    graph = net.finish(net.op("Relu", net.linear(net.leaf("x", 1, 8), "fc")))
    assert cli("info", "-", stdin=nets.torchviz_dot(graph)).stdout == (
        "read as     torchviz\n"
        "size        3 ops, 3 leaves, 1 other node, 6 edges\n"
        "depth       3 ops on the longest path\n"
        "inputs      x (1×8)\n"
        "outputs     1×10\n"
        "parameters  72 in 2 tensors\n"
        "ops         Linear ×1, ReLU ×1 and Transpose ×1\n"
        "recorded    names, shapes\n"
    )


@pytest.mark.parametrize("graph", [nets.residual_cnn([2, 3]), nets.transformer(3)])
def test_depth_is_the_longest_path_that_networkx_finds(graph):
    ops = networkx.DiGraph(edge[:2] for edge in graph.edges())
    ops.remove_nodes_from(at for at, node in enumerate(graph.nodes) if node.kind != "op")
    assert dotgrad.info(graph).graphs[0].depth == len(networkx.dag_longest_path(ops))


def test_a_cycle_has_no_depth():
    assert "has a cycle" in cli("info", "-", stdin="digraph { a -> b -> a }").stdout


def test_pairs_repeats_and_the_closing_error():
    log = PAIR * 2 + script("Backward code", "cos", shape="3") + "RuntimeError: no\n"
    graphs = json.loads(cli("info", "-", "-f", "json", stdin=log).stdout)["graphs"]
    assert [graph.get("backward_of") for graph in graphs] == [None, 1, None, 3, None]
    assert [graph.get("repeats") for graph in graphs] == [None, None, 1, 2, None]
    text = cli("info", "-", stdin=log).stdout
    assert "#3–4 repeat #1–2" in text
    assert "ends in     RuntimeError: no\n" in text


def test_one_graph_of_several_can_be_picked(tmp_path):
    (tmp_path / "jit.log").write_text(PAIR)
    assert "title       Backward code\n" in cli("info", tmp_path / "jit.log#2").stdout


def test_guesses_are_counted_and_explained():
    text = cli("info", "-", stdin="[ReLU(), Tanh()]").stdout
    assert "1 edge (1 inferred)" in text
    assert "caveat      the edges are a guess" in text


@pytest.mark.parametrize("copies", [1, 2])
def test_labels_cannot_steer_the_terminal(copies):
    result = cli("info", "-", stdin='digraph { label="t\x1b[2J" "a\x1b[2J" }' * copies)
    assert "t\\x1b[2J" in result.stdout
    assert "\x1b" not in result.stdout


def test_anything_but_graphs_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="cannot sum up a str"):
        dotgrad.info("net.dot")


def test_the_double_backward_sample():
    text = cli("info", shared("samples/torchscript-double-backward.txt")).stdout
    assert "#5–8 repeat #1–4" in text
    assert "backward of #7" in text
    assert "RuntimeError: No grad accumulator for a saved leaf!" in text


def test_a_pass_with_other_gradients_is_no_repeat():
    log = "".join(
        f"head (Linear) grad_input norm: {head} grad_output norm: 2.0\n"
        f"stem (Conv2d) grad_input norm: {stem} grad_output norm: {head}\n"
        for head, stem in [(0.5, 0.25), ("nan", "nan"), (0.25, 0.5), (0.5, 0.25)]
    )
    graphs = json.loads(cli("info", "-", "-f", "json", stdin=log).stdout)["graphs"]
    assert [graph.get("repeats") for graph in graphs] == [None, None, None, 1]
