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
