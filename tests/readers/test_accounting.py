"""Every reader says so if a part of its input is missing or was not understood."""

import io
import logging
import re
import textwrap

import pytest

import dotgrad
from tests.nets import parse, residual_cnn, torchviz_dot
from tests.readers.samples import SAMPLES
from tests.support import graphviz

# For each sample, a line before which other text lies inside the graph.
MIDDLES = {
    "torchscript": 2,
    "hook records": 5,
    "hook lines": 2,
    "tree": 3,
    "drawn tree": 4,
    "modules": 2,
    "fx graph": 2,
    "fx code": 4,
    "norms": 1,
    "listing": 5,
}
MARKS = [
    "...",
    "[...]",
    "... output truncated ...",
    "<snip>",
    "(120 lines omitted)",
    "⋮",
    "etc.",
    "(many more lines)",
]


def with_line(name, line, at):
    lines = SAMPLES[name].splitlines()
    return "\n".join([*lines[:at], line, *lines[at:]])


def new_caveats(name, text):
    return set(parse(text).caveats) - set(parse(SAMPLES[name]).caveats)


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize(("name", "at"), [*MIDDLES.items(), ("torchinfo", 6)])
def test_a_marked_cut_is_said(name, at, mark):
    (caveat,) = new_caveats(name, with_line(name, mark, at))
    assert "cut out" in caveat


@pytest.mark.parametrize(("name", "at"), MIDDLES.items())
def test_a_line_that_is_not_understood_is_counted_and_shown(name, at, caplog):
    with caplog.at_level(logging.INFO, "dotgrad"):
        (caveat,) = new_caveats(name, with_line(name, "lost 3 of 7; secret!", at))
    assert caveat.startswith("1 line inside was not understood")
    assert "secret" not in caveat
    assert f"line {at + 1}, `lost 3 of 7; secret!`" in caplog.text


@pytest.mark.parametrize("name", MIDDLES)
def test_text_around_a_graph_is_no_gap(name):
    assert not new_caveats(name, f"Training...\n{SAMPLES[name]}\nAny idea? Thanks...\n")


def test_a_cut_between_two_steps_is_said_of_both():
    graphs = dotgrad.read_all(io.StringIO(with_line("norms", "[... 90 more lines]", 3)))
    assert ["cut out" in graph.caveats[-1] for graph in graphs] == [True, True]


def test_a_printed_model_that_lost_an_opening_line_is_an_excerpt():
    text = SAMPLES["modules"].replace("  (body): Sequential(\n", "")
    assert "excerpt" in parse(text).caveats[-1]


@pytest.mark.parametrize("kind", ["node", "edge"])
def test_an_svg_that_lost_a_group_says_so(kind):
    svg = graphviz(torchviz_dot(residual_cnn([1])), "-Tsvg")
    assert not parse(svg).caveats
    cut = re.sub(rf'(?s)<!--[^\n]*\n<g id="{kind}5".*?</g>', "", svg)
    assert "cut out" in parse(cut).caveats[-1]


def test_a_torchviz_file_that_lost_a_label_says_so():
    text = re.sub(r".*label=ReluBackward0.*\n", "", torchviz_dot(residual_cnn([1])), count=1)
    assert parse(text).caveats == ["the file has no label for 1 node; is a part cut out?"]


@pytest.mark.parametrize(
    "layout",
    [
        "b -> c [style=invis]",
        'edge [style="invis,dashed"]; c -> a',
        "gap [style=invis]; b -> gap -> c [style=invisible]",
    ],
)
def test_what_is_invisible_is_no_part_of_the_graph(layout):
    text = f"digraph {{ a -> b; a -> c; {layout} }}"
    expected = parse("digraph { a -> b; a -> c }")
    assert parse(text) == expected
    if "invisible" not in layout:  # Graphviz draws an edge of that older style.
        assert parse(graphviz(text, "-Tsvg")) == expected


def wrapped(text, width):
    rows = (line[at : at + width] for line in text.split("\n") for at in range(0, len(line), width))
    return "\n".join(rows)


@pytest.mark.parametrize("name", ["modules", "torchinfo", "fx graph", "fx code", "torchscript"])
def test_wrapped_text_is_read_rightly_or_says_that_it_is_not(name):
    expected, right = parse(SAMPLES[name]), 0
    for width in range(30, 90):
        try:
            graph = parse(wrapped(SAMPLES[name], width))
        except dotgrad.DotgradError:
            continue
        right += graph == expected
        assert graph == expected or re.search("not understood|missing", str(graph.caveats)), width
    assert right > 20


@pytest.mark.parametrize("width", range(24, 70, 3))
def test_a_model_that_is_wrapped_at_spaces_is_read(width):
    lines = (
        textwrap.fill(line, width, break_long_words=False)
        for line in SAMPLES["modules"].split("\n")
    )
    assert parse("\n".join(lines)) == parse(SAMPLES["modules"])


@pytest.mark.parametrize(
    ("whole", "broken", "line"), [("(1): ReLU", "(\n1): ReLU", 5), ("8, bias=True)", "8, bi", 4)]
)
def test_a_broken_layer_is_refused(whole, broken, line):
    with pytest.raises(dotgrad.DotgradError, match="wrapped, cut or garbled") as error:
        parse(SAMPLES["modules"].replace(whole, broken))
    assert error.value.line == line


def test_a_table_that_lost_its_branches_and_has_no_depths_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="garbled"):
        parse(re.sub(r"[│├└─]|: \d-\d", "", SAMPLES["torchinfo"]))


@pytest.mark.parametrize(
    "encoding", ["cp437", "cp850", "cp866", "koi8-r", "cp1252", "mac-roman", "ascii"]
)
def test_garbled_branches_do_not_change_a_table(encoding):
    garbled = SAMPLES["torchinfo"].encode().decode(encoding, "replace")
    assert parse(garbled.encode("utf-16")) == parse(SAMPLES["torchinfo"])


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0", "an image"),
        (b"PK\x03\x04\0\0model/data.pkl", "saved weights"),
        (b"\x08\x08\x12\x07pytorch\x1a\x01", "binary data"),
        (b"import torch\n\nmodel = torch.nn.Linear(2, 2)\n", "Python code"),
        (b'{"hidden_size": 64}', "JSON"),
        (b"step,loss,lr\n1,0.5,0.1\n", "a table"),
        (b"step 1 loss 2.5 grad_norm 0.4\n", "the norm of the whole model"),
        (b"Layer (type)  Output Shape  Param #\ndense (Dense)  (None, 4)  20\n", "Keras"),
        ("Hello there".encode("utf-16"), "plain text"),
    ],
)
def test_a_refusal_is_one_line_that_says_what_the_file_looks_like(content, kind):
    with pytest.raises(dotgrad.DotgradError, match=f"looks like [^;]*{kind}[^\n]*; .+\\Z"):
        parse(content)
