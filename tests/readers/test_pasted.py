import io
import logging

import pytest

import dotgrad
from dotgrad.readers import cleaning
from dotgrad.readers.source import Source
from tests.readers.wrappings import WRAPPINGS

TEXT = """\
<AddBackward0 object at 0x7f00>
  (0): Linear(in_features=3, out_features=4)
    -> (%5)
    |   +-- MulBackward0
       [1.5, 2.5]])
[forward_hook]
0.weight
(64, 3)"""


def cleaned(text):
    (source,) = cleaning.cleaned(Source(text.encode()))
    return source.lines


@pytest.mark.parametrize("name", WRAPPINGS)
def test_a_wrapping_leaves_text_and_indentation_as_they_were(name):
    expected = [(len(row) - len(row.lstrip()), row.strip()) for row in TEXT.split("\n")]
    lines = cleaned(WRAPPINGS[name](TEXT))
    if name == "fence":
        lines = lines[1:-1]
    assert [(line.indent, line.text) for line in lines] == expected


def test_lines_keep_their_numbers():
    lines = cleaned("```\n>>> a\n\nOut[3]: b<br>c\n```")
    assert [(line.number, line.text) for line in lines] == [(2, "a"), (4, "b"), (4, "c")]


def test_numbers_before_only_some_lines_are_data():
    assert [line.text for line in cleaned("1 a\nb\n5 c\nd")] == ["1 a", "b", "5 c", "d"]


def test_skipped_lines_are_counted_without_the_blank_ones(caplog):
    with caplog.at_level(logging.INFO, "dotgrad"):
        dotgrad.read_all(io.StringIO("a\n\nb\nReLU()\nTanh()\n"))
        dotgrad.read_all(io.StringIO("ReLU()\nTanh()\n"))
    assert caplog.messages == ["<input>: skipped 2 lines of other text"]
