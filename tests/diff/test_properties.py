"""What must hold for any two graphs, tried on generated ones."""

import json
import random
from collections import Counter

import networkx
import pytest

import dotgrad
from dotgrad.layers import layers_of
from dotgrad.model import ops
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.node import Node
from dotgrad.structure import isomorphism
from dotgrad.transforms.diff.match import repair
from dotgrad.view.build import view_of
from tests.diff.edits import architecture, edited, shuffled
from tests.nets import parse, residual_cnn, torchviz_dot, transformer
from tests.support import shared

EDITS = {"insert": (1, 0, 0), "delete": (0, 1, 0), "replace": (0, 0, 1), "rewire": (0, 0, 0)}


def pair(seed):
    """Two related graphs, or for every fourth seed two unrelated ones."""
    rng = random.Random(seed)
    before = architecture(seed, named=seed % 2)
    after = before if seed % 4 else architecture(seed + 1000, named=seed % 2)
    for _ in range(rng.randrange(1, 6)):
        after = edited(after, rng.choice(list(EDITS)), rng) or after
    return before, after


def wiring(node, inputs):
    return node, sorted(inputs) if ops.is_commutative(node.op or "") else list(inputs)


def assert_edits_give_the_second_graph(result):
    before, after, partners = result.before, result.after, result.partners
    changed, rewired = dict(result.changed), dict(result.rewired)
    rebuilt = {b: wiring(after.nodes[b], after.inputs[b]) for b in result.added}
    for a, node in enumerate(before.nodes):
        if a not in result.removed:
            b = partners[a]
            assert b not in rebuilt
            inputs = after.inputs[b] if a in rewired else [partners[x] for x in before.inputs[a]]
            node = after.nodes[b] if a in changed else node._replace(name=after.nodes[b].name)
            rebuilt[b] = wiring(node, inputs)
    assert rebuilt == {b: wiring(node, after.inputs[b]) for b, node in enumerate(after.nodes)}


def test_shuffled_ids_give_an_empty_diff():
    for seed in range(40):
        graph = architecture(seed, named=seed % 2)
        assert dotgrad.diff(graph, shuffled(graph, seed)).equal
        assert dotgrad.diff(*[parse(torchviz_dot(graph, ids)) for ids in (1, 2)]).equal


@pytest.mark.parametrize("kind", EDITS)
def test_one_edit_is_one_change(kind):
    for seed in range(120):
        before = architecture(seed, named=seed % 3 == 0)
        if after := edited(before, kind, random.Random(seed)):
            result = dotgrad.diff(before, after)
            assert len(result.changes) == 1, seed
            assert (len(result.added), len(result.removed), len(result.changed)) == EDITS[kind]
            assert kind != "rewire" or len(result.rewired) == 1


@pytest.mark.parametrize("seed", range(40))
def test_applying_the_edits_gives_the_second_graph(seed):
    assert_edits_give_the_second_graph(dotgrad.diff(*pair(seed)))


@pytest.mark.parametrize("seed", range(40))
def test_the_reverse_diff_is_the_mirror_image(seed):
    before, after = pair(seed)
    there, back = dotgrad.diff(before, after), dotgrad.diff(after, before)
    assert (there.added, there.removed) == (back.removed, back.added)
    assert sorted(there.changed) == sorted((a, b) for b, a in back.changed)
    assert sorted(there.rewired) == sorted((a, b) for b, a in back.rewired)
    assert len(there.changes) == len(back.changes)


@pytest.mark.parametrize("seed", range(24))
def test_the_picture_holds_both_graphs(seed):
    result = dotgrad.diff(*pair(seed))
    figure = result.figure
    for side, nodes, mark in (
        (figure, result.added, "added"),
        (figure.before, result.removed, "removed"),
    ):
        assert sorted(node for node in side.changes if side.changes[node] == mark) == nodes
    drawn = {node for box in view_of(result).boxes() if box.change for node in box.nodes}
    hidden = layers_of(figure.graph).hosts
    assert {n for n, mark in figure.changes.items() if mark != "rewired"} <= drawn | hidden.keys()
    _, before, after = dotgrad.report(result).pages
    assert all(old or new for old, new in zip(before.places, after.places, strict=True))
    assert json.loads(dotgrad.render(result, "json"))["equal"] == result.equal


def small_graph(rng, names, cyclic):
    builder, size = GraphBuilder(), 5
    for _ in range(size):
        builder.add(Node("op", rng.choice(names)))
    for target in range(size):
        sources = range(size if cyclic else target)
        for source in rng.choices(sources, k=1 if cyclic else rng.randrange(3)) if sources else ():
            builder.connect(source, target)
    return builder.build()


def as_networkx(graph):
    peer = networkx.DiGraph()
    peer.add_nodes_from((index, {"op": node.op}) for index, node in enumerate(graph.nodes))
    for target, sources in enumerate(graph.inputs):
        for source in sources:
            slots = [slot for slot, each in enumerate(sources) if each == source]
            ordered = graph.nodes[target].op == "SubBackward0"
            peer.add_edge(source, target, slots=slots if ordered else len(slots))
    return peer


@pytest.mark.parametrize("cyclic", [False, True])
@pytest.mark.parametrize("names", [["AddBackward0"], ["SubBackward0"], ["box", "box", "oval"]])
def test_equal_agrees_with_networkx(names, cyclic):
    rng, verdicts = random.Random(0), Counter()
    for trial in range(250):
        before = small_graph(rng, names, cyclic)
        after = small_graph(rng, names, cyclic) if trial % 3 else shuffled(before, trial)
        peers = as_networkx(before), as_networkx(after)
        expected = networkx.is_isomorphic(*peers, node_match=dict.__eq__, edge_match=dict.__eq__)
        assert dotgrad.diff(before, after).equal == expected, trial
        verdicts[expected] += 1
    assert min(verdicts[True], verdicts[False]) > 50


def test_rings_that_colours_cannot_tell_apart():
    def rings(*texts):
        labels = "node [label=n]; "
        return parse("graph {" + labels + "; ".join(" -- ".join(text) for text in texts) + "}")

    assert not dotgrad.diff(rings("abcdefa"), rings("abca", "defd")).equal
    assert dotgrad.diff(rings("abca", "defgd"), rings("gdfeg", "cbac")).equal


def test_a_search_for_twins_that_gives_up_says_so(monkeypatch):
    labels = "graph {node [label=n]; "
    one = parse(labels + "a -- b -- c -- d -- e -- f -- a}")
    two = parse(labels + "a -- b -- c -- a; d -- e -- f -- d}")
    assert dotgrad.diff(one, two).minimal
    monkeypatch.setattr(isomorphism, "BUDGET", -100)
    assert not dotgrad.diff(one, two).minimal


def test_symmetric_graphs_are_equal_or_in_doubt():
    files = [shared(f"cases/folds/symmetric-{name}.json.gz") for name in "ab"]
    result = dotgrad.diff(*map(dotgrad.read, files))
    assert result.equal or not result.minimal


def test_unrelated_graphs_have_little_in_common():
    result = dotgrad.diff(residual_cnn([3, 4, 6, 3]), transformer(12))
    assert [change.kind for change in result.changes] == ["unrelated"]
    assert "little in common" in result.changes[0].text
    assert_edits_give_the_second_graph(result)


def test_without_budget_the_diff_is_valid_and_says_so(monkeypatch):
    before, after = pair(5)
    assert dotgrad.diff(before, after).minimal
    monkeypatch.setattr(repair, "BUDGET", 1)
    result = dotgrad.diff(before, after)
    assert not result.minimal
    assert "may not be minimal" in dotgrad.render(result, "text").decode()
    assert_edits_give_the_second_graph(result)
