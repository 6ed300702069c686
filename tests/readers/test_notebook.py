import io
import json
from dataclasses import replace

import pytest

import dotgrad
from tests.nets import parse
from tests.readers.samples import SAMPLES
from tests.support import graphviz


def notebook(*cells):
    code = [{"cell_type": "code", "source": ["ReLU()\n", "Tanh()"], "outputs": it} for it in cells]
    return json.dumps({"cells": [{"cell_type": "markdown"}, *code], "nbformat": 4}, indent=1)


def stream(text, name="stdout"):
    return {"output_type": "stream", "name": name, "text": text.splitlines(keepends=True)}


def shown(**forms):
    types = {"svg": "image/svg+xml", "text": "text/plain", "png": "image/png"}
    return {"output_type": "execute_result", "data": {types[k]: v for k, v in forms.items()}}


@pytest.mark.parametrize("name", SAMPLES)
def test_an_output_is_read_as_its_text_is(name):
    text = SAMPLES[name]
    expected = dotgrad.read_all(io.StringIO(text))
    in_pieces = [stream(text[:25]), stream("50%|#####\n", "stderr"), stream(text[25:])]
    for outputs in (in_pieces, [shown(text=text)]):
        graphs = dotgrad.read_all(io.StringIO(notebook([stream("loss 0.5\n")], outputs)))
        assert [
            replace(a, title=b.title) for a, b in zip(graphs, expected, strict=True)
        ] == expected


def test_each_output_has_its_own_format_and_names_its_cell():
    picture = shown(svg=graphviz(SAMPLES["torchviz"], "-Tsvg"), text="<graphviz.Digraph at 0x1>")
    plot = shown(svg='<?xml version="1.0"?><svg><g id="axes_1"/></svg>')
    source = shown(text=repr(SAMPLES["torchviz"]))
    text = notebook([stream(SAMPLES["modules"]), picture], [plot], [source])
    graphs = dotgrad.read_all(io.StringIO(text))
    assert [(each.title, each.reader) for each in graphs] == [
        ("cell 2: Net", "modules"),
        ("cell 2", "torchviz"),
        ("cell 4", "torchviz"),
    ]
    assert dotgrad.diff(graphs[1], graphs[2]).equal


def test_a_traceback_goes_with_the_warning_above_it():
    *warning, error = SAMPLES["anomaly"].splitlines(keepends=True)
    failure = {"output_type": "error", "traceback": [error.replace("Runtime", "\x1b[31mRuntime")]}
    assert parse(notebook([stream("".join(warning), "stderr"), failure])) == parse(
        SAMPLES["anomaly"]
    )


def test_a_damaged_output_is_named_and_the_others_are_read(caplog):
    assert parse(notebook([stream("digraph { a ->")], [stream("digraph { a }")])).nodes
    assert "the output of cell 2 cannot be read" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (notebook([]), "no output is saved"),
        (notebook([shown(png="AAAA", text="<Figure>")]), "no output holds a graph"),
        (notebook([stream("digraph { a ->")]), "cell 2 cannot be read: line 1: the file ends"),
        (notebook([stream("ReLU()")])[:-30], "cut short"),
        (notebook([7]), "damaged"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(dotgrad.DotgradError, match=cause):
        parse(text)
