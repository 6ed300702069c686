"""The one test of sameness, on nodes that are written by hand."""

import itertools

from dotgrad.layers.sameness import setting_changes
from dotgrad.model.indices import compare_indices
from dotgrad.model.node import DATA, Constant, Node


def call(defaults=(), constant=None, **attrs):
    constants = (("other", constant),) if constant else ()
    return Node("op", "aten::f", attrs=(*attrs.items(),), defaults=defaults, constants=constants)


def texts(ours, theirs, *ignore):
    return [change.text for change in setting_changes(ours, theirs, ignore)]


def test_a_default_gives_its_words_but_is_no_change():
    assert texts(call((("stride", "1"),)), call(stride="2")) == ["stride 1 → 2"]
    assert texts(call((("new", "False"),), dim="1"), call(dim="1")) == []
    assert texts(call(), call(flag="True")) == ["flag None → True"]


def test_what_came_from_the_data_matches_anything():
    assert texts(call(other=DATA), call(other="3")) == []
    assert texts(call(other=DATA), call())
    assert texts(call(pad=f"({DATA}, 1)"), call(pad="(3, 1)")) == []
    assert texts(call(pad=f"({DATA}, 1)"), call(pad="(3, 2)"))


def test_only_sizes_are_ignored_as_shapes():
    assert texts(call(sizes="(2, 4)"), call(sizes="(3, 4)"), "shapes") == []
    assert texts(call(k="1"), call(k="2"), "shapes") == ["k 1 → 2"]


def test_two_indices_are_the_same_if_python_picks_the_same_items():
    bounds = ["", "0", "1", "4", "5", "9", "-1", "-4"]
    parts = [f"{start}:{stop}" for start in bounds for stop in bounds]
    parts += ["::2", "0:5:2", "0", "4", "-1", "-5"]
    for old, new in itertools.product(parts, repeat=2):
        picked = [eval(f"[*range(5)][{part}]") for part in (old, new)]
        is_same = compare_indices(f":, {old}", "(2, 5)", f":, {new}", "(2, 5)") == "same"
        assert is_same == (picked[0] == picked[1]), (old, new)


def test_constants():
    def table(*sketch, **facts):
        return call(constant=Constant((4,), "float32", sketch or None, **facts))

    assert texts(table(2, 1, 1), table(2, 1, 1.000001)) == []
    assert texts(table(2, 1, 1), table(2, 1, -1, buffers=("t",))) == ["t has other values"]
    assert texts(table(2, 1, 1), table(2, 1, -1), "constants") == []
    assert texts(table(recipe="ones(4)"), table(2, 1, 1, recipe="ones(4)")) == []
    assert texts(table(recipe="ones(4)"), table(recipe="arange(4)"))
    assert texts(table(mask="causal"), table(mask="not causal")) == ["mask causal → not causal"]
    assert texts(call(other="2"), table(2, 1, 1), "constants") == ["constant 2 → a tensor"]
    assert texts(call(other="2"), table(recipe="full(4, 2)")) == []
