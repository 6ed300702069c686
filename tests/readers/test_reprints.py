"""Files that went through Graphviz's tools, networkx or an editor."""

import random
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.node import Node
from tests.nets import parse, residual_cnn, torchviz_dot, transformer, unrolled_rnn
from tests.support import graphviz


def reprinted(graph, times=1):
    text = torchviz_dot(graph)
    for _ in range(times):
        text = graphviz(text, program="nop")
    return parse(text)


def random_formula(seed):
    chance, builder = random.Random(seed), GraphBuilder()
    values = [builder.add(Node("leaf", name=f"w{at}", shape=(2,))) for at in range(4)]
    for _ in range(6):
        op, count = chance.choice([("SubBackward0", 2), ("DivBackward0", 2), ("CatBackward0", 3)])
        values.append(builder.add(Node("op", op), *chance.choices(values, k=count)))
    builder.add(Node("output", shape=(2,)), values[-1])
    return parse(torchviz_dot(builder.build()))  # Without what does not reach the output.


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("graph", [residual_cnn([2, 2]), transformer(2), unrolled_rnn(5)])
def test_a_file_equals_its_reprint(graph, times):
    again = reprinted(graph, times)
    assert dotgrad.diff(graph, again).equal
    assert dotgrad.diff(again, graph).equal
    assert dotgrad.diff(graph, parse(dotgrad.render(again, "json"))).equal


@pytest.mark.parametrize("seed", range(25))
def test_swapped_operands_are_seen_or_said_to_be_unknown(seed):
    graph = random_formula(seed)
    assert graph.facts.unordered is None
    assert dotgrad.diff(graph, reprinted(graph)).equal
    op = random.Random(seed).choice([at for at, each in enumerate(graph.inputs) if each[1:]])
    inputs = [each[::-1] if at == op else each for at, each in enumerate(graph.inputs)]
    result = dotgrad.diff(graph, reprinted(replace(graph, inputs=inputs)))
    assert inputs == graph.inputs or not result.equal or "order of operands" in str(result.notes)


def test_the_order_that_a_reprint_shows_is_compared():
    def difference(*names):
        builder = GraphBuilder()
        leaves = [builder.add(Node("leaf", name=name, shape=(2,))) for name in names]
        builder.add(Node("output", shape=(2,)), builder.add(Node("op", "SubBackward0"), *leaves))
        return reprinted(builder.build())

    assert not difference("p", "q").caveats
    (change,) = dotgrad.diff(difference("p", "q"), difference("q", "p")).changes
    assert "swapped" in change.text


@pytest.fixture(scope="module")
def export():
    return dotgrad.render(residual_cnn([1]), "dot").decode()


def test_an_edited_label_is_reported(export):
    (caveat,) = parse(export.replace("ReLU", "GELU", 1)).caveats
    assert "label of node" in caveat


def test_graphviz_and_new_colours_are_no_edit(export):
    assert not parse(graphviz(export, "-Tcanon")).caveats
    assert not parse(export.replace('color="#', 'color="#00')).caveats


def test_an_added_edge_is_refused_by_its_ends(export):
    with pytest.raises(dotgrad.DotgradError, match="the edge 0 -> 2 is not as dotgrad wrote it"):
        parse(export.rstrip()[:-1] + "0 -> 2 }")
