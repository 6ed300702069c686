"""Torch's outputs say whether two models compute the same. `diff` and `collapse` must agree."""

import re
from itertools import combinations

import pytest
import torch
from torch import nn

import dotgrad
from dotgrad.layers import layers_of
from dotgrad.layers.digest import digest_of
from tests.oracle import functions
from tests.oracle.functions import FAMILIES, FUNCTIONS, SPELLINGS

MODES = pytest.mark.parametrize("mode", ["trained", "frozen", "on the input"])


class Block(nn.Module):
    def __init__(self, function, takes_input):
        super().__init__()
        self.function, self.takes_input = function, takes_input
        self.before, self.after = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, state, x):
        hidden = self.before(state)
        result = self.function(x if self.takes_input else hidden)
        result = (result[0] if isinstance(result, tuple) else result).float().flatten()
        # Any result is brought back to the state's shape, in a way that notices its order.
        total = (result * torch.linspace(1, 2, len(result))).mean()
        return state + self.after(hidden.cos() * total)


class Stack(nn.Module):
    def __init__(self, used, mode):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(each, mode == "on the input") for each in used)
        self.blocks.requires_grad_(mode != "frozen")
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        state = x.tanh()
        for block in self.blocks:
            state = block(state, x)
        return self.head(state)


X = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(1))


def output(function):
    return Stack([function], "trained")(X)


def graph(mode, *used, **options):
    return dotgrad.capture(Stack(used, mode), X, **options)


def marks(mode, *used):
    text = dotgrad.render(dotgrad.collapse(graph(mode, *used)), "text").decode()
    return re.sub(r"\b[0-9a-f]{8,}\b", "", text)


def assert_told_apart(first, second, mode):
    graphs = graph(mode, first), graph(mode, second)
    assert not dotgrad.diff(*graphs).equal
    assert digest_of(graphs[0]) != digest_of(graphs[1])
    plain = marks(mode, *[first] * 4)
    assert "×4" in plain
    assert "differ" not in plain
    assert marks(mode, first, first, second, first) != plain


@MODES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_edit_of_any_argument_is_seen(name, mode):
    use = functions.usual(name)
    edits = [*functions.edits(name)]
    assert any(not torch.equal(output(use), output(edit)) for edit in edits)
    for edit in edits:
        assert_told_apart(use, edit, mode)


@MODES
@pytest.mark.parametrize("name", FAMILIES)
def test_other_edits_are_seen(name, mode):
    graphs = [graph(mode, each) for each in FAMILIES[name]]
    for (first, ours), (second, theirs) in combinations(
        zip(FAMILIES[name], graphs, strict=True), 2
    ):
        assert not torch.equal(output(first), output(second))
        assert not dotgrad.diff(ours, theirs).equal
    assert_told_apart(*FAMILIES[name][:2], mode)


def assert_taken_as_one(used, mode):
    first = graph(mode, used[0])
    for other in used[1:]:
        torch.testing.assert_close(output(used[0]), output(other))
        assert [change.text for change in dotgrad.diff(first, graph(mode, other)).changes] == []
    text = marks(mode, *used, *used)
    assert f"×{2 * len(used)}" in text
    assert "differ" not in text


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_generated_respelling_is_no_change(name):
    use = functions.usual(name)
    assert_taken_as_one([use, *[functions.respelled(use, seed) for seed in range(3)]], "trained")


@MODES
@pytest.mark.parametrize("name", SPELLINGS)
def test_other_respellings_are_no_change(name, mode):
    assert_taken_as_one(SPELLINGS[name], mode)


EVERY = {name: functions.usual(name) for name in FUNCTIONS} | {
    name: used[0] for name, used in FAMILIES.items() if name != "hidden kernel"
}


@pytest.mark.parametrize("name", EVERY)
def test_calls_and_layers_are_the_same_trained_frozen_and_measured(name):
    def summary(export):
        calls = [(call.node.op, call.node.attrs, call.node.constants) for call in export.calls]
        return calls, sorted(layer.type for layer in layers_of(export))

    trained, frozen = (graph(mode, EVERY[name]) for mode in ("trained", "frozen"))
    assert summary(frozen) == summary(trained)
    assert summary(graph("frozen", EVERY[name], grads=True)) == summary(trained)
