"""The algorithms under `collapse`, against networkx and brute force."""

import random
from itertools import product

import networkx as nx
import pytest

from dotgrad.structure.nesting import Nesting
from dotgrad.structure.order import linearise, post_dominators
from dotgrad.structure.repetitions import repetitions
from tests.nets import Net


def random_inputs(rng, size):
    return [tuple(rng.choices(range(node), k=min(node, rng.randrange(4)))) for node in range(size)]


@pytest.mark.parametrize("seed", range(30))
def test_post_dominators_equal_networkx(seed):
    inputs = random_inputs(random.Random(seed), 40)
    backward = nx.DiGraph((node, source) for node, each in enumerate(inputs) for source in each)
    backward.add_nodes_from(range(40))
    backward.add_edges_from([(40, node) for node in range(40) if not backward.in_degree(node)])
    expected = nx.immediate_dominators(backward, 40)
    assert post_dominators(inputs)[0] == [expected[node] for node in range(40)]


@pytest.mark.parametrize("seed", range(10))
def test_the_line_is_a_topological_order(seed):
    net = Net()
    for sources in random_inputs(random.Random(seed), 60):
        net.op("Add", *sources)
    graph = net.finish(59, 30)
    position = {op: at for at, op in enumerate(linearise(graph).ops)}
    assert len(position) == 60
    assert all(position[source] < position[op] for op in position for source in graph.inputs[op])


def brute_force_repetitions(text):
    found = set()
    for period, start in product(range(1, len(text)), range(len(text))):
        stop = start + period
        while stop < len(text) and text[stop] == text[stop - period]:
            stop += 1
        body = text[start : start + period]
        is_maximal = start == 0 or text[start - 1 : start] != body[-1]
        if stop - start >= 2 * period and is_maximal and (body + body).find(body, 1) == period:
            found.add((start, stop, period))
    return found


@pytest.mark.parametrize("seed", range(40))
def test_repetitions_equal_brute_force(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcd", k=rng.randrange(1, 12))) for _ in range(5)]
    text = "".join(word * rng.randrange(1, 4) for word in words)
    assert repetitions(text, 0, len(text)) == brute_force_repetitions(text)


@pytest.mark.parametrize("seed", range(10))
def test_nesting_admits_exactly_what_crosses_nothing(seed):
    rng, kept, grown = random.Random(seed), set(), Nesting(30)
    for _ in range(200):
        start, stop = sorted(rng.sample(range(31), 2))
        crosses = any(a < start < b < stop or start < a < stop < b for a, b in kept)
        assert grown.admits(start, stop) == Nesting(30, kept).admits(start, stop) != crosses
        if not crosses and rng.random() < 0.3:
            kept.add((start, stop))
            grown.add(start, stop)
