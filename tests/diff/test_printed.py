"""Diffs of printed models and of TorchScript."""

import pytest

import dotgrad
from tests.diff.test_sentences import told
from tests.nets import parse


def printed(layer):
    return parse(f"Sequential(\n  (0): {layer}\n  (1): Tanh()\n)")


def script(*lines):
    constants = [f"%{n} : int = prim::Constant[value={n}]()" for n in (1, 3)]
    return parse("\n".join(["graph(%a : Tensor, %b : Tensor):", *constants, *lines]))


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        ("LSTM(8, 8)", "LSTM(8, 8, num_layers=3)", "LSTM num_layers default → 3"),
        ("Conv2d(8, 8, bias=False)", "Conv2d(8, 8)", "Conv bias False → default"),
        ("LayerNorm((8,), eps=1e-05)", "LayerNorm((4,), eps=1e-05)", "LayerNorm args (8,) → (4,)"),
        (
            "AdaptiveAvgPool2d(output_size=1)",
            "AdaptiveAvgPool2d(output_size=7)",
            "AdaptiveAvgPool output_size 1 → 7",
        ),
        ("Dropout(p=0.1)", "Dropout2d(p=0.1)", "Dropout → Dropout2d"),
        ("Conv1d(8, 8)", "Conv2d(8, 8)", "Conv1d → Conv2d"),
        ("Conv2d(8, 8)", "ConvTranspose2d(8, 8)", "Conv → ConvTranspose"),
    ],
)
def test_every_printed_setting_and_class_counts(before, after, text):
    assert told(printed(before), printed(after)) == [f"{text} in 0"]
    assert len(told(printed(after), printed(before))) == 1
    assert told(printed(after), printed(after)) == []


@pytest.mark.parametrize("form", ["json", "dot"])
def test_a_converted_printout_is_still_one(form):
    converted = parse(dotgrad.render(printed("GRU(8, 8)"), form))
    assert told(converted, printed("GRU(8, 8, bias=False)")) == ["GRU bias default → False in 0"]


def test_kernels_for_other_dimensions_are_no_spelling():
    before, after = (script(f"%y : Tensor = aten::conv{n}d(%a, %b)", "return (%y)") for n in "12")
    assert told(before, after) == ["Conv1D → Conv2D at Conv"]


def test_the_order_of_in_place_ops_counts():
    steps = ["%4 : Tensor = aten::relu_(%a)", "%5 : Tensor = aten::neg_(%a)"]
    assert told(script(*steps, "return (%a)"), script(*steps[::-1], "return (%a)"))


@pytest.mark.parametrize(
    ("call", "is_change"),
    [
        ("Tensor = aten::add({}, %1)", False),
        ("Tensor = aten::add({}, %3)", True),
        ("Tensor = aten::add({}, %b)", True),
        ("Tensor[] = aten::add({})", True),
    ],
)
def test_only_a_plain_sum_is_commutative(call, is_change):
    before, after = (
        script("%r : Tensor = aten::relu(%b)", f"%y : {call.format(operands)}", "return (%y)")
        for operands in ("%a, %r", "%r, %a")
    )
    assert told(before, after) == ["operands of Add swapped at Add"] * is_change


@pytest.mark.parametrize("ignore", [[], ["names"]])
def test_returning_another_result(ignore):
    call = "%values : Tensor, %indices : Tensor = aten::max(%a, %1)"
    values, indices = script(call, "return (%values)"), script(call, "return (%indices)")
    text = "the graph returns another result of Max: result"
    assert told(values, indices, ignore=ignore) == [f"{text} 0 → 1"]
    assert told(indices, values, ignore=ignore) == [f"{text} 1 → 0"]
