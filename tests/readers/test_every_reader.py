"""What holds for each format in the table."""

import io

import pytest

import dotgrad
from dotgrad.readers import FORMATS
from tests.readers.samples import SAMPLES


def read(text):
    return dotgrad.read_all(io.StringIO(text))[0]


def test_every_text_format_has_a_sample():
    readers = {read(text).reader for text in SAMPLES.values()}
    assert {each.name for each in FORMATS} - readers == {"svg", "pdf"}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("limit", ["BYTES", "NODES", "EDGES", "LABEL"])
def test_limits(name, limit, monkeypatch):
    monkeypatch.setenv(f"DOTGRAD_MAX_{limit}", "0")
    with pytest.raises(dotgrad.DotgradError, match=f"DOTGRAD_MAX_{limit}"):
        read(SAMPLES[name].replace('"op": "', '"op": "' + "x" * 100))


@pytest.mark.parametrize("name", ["torchscript", "modules", "norms", "torchinfo"])
def test_the_limit_on_nesting(name, monkeypatch):
    monkeypatch.setenv("DOTGRAD_MAX_NESTING", "1")
    with pytest.raises(dotgrad.DotgradError, match="DOTGRAD_MAX_NESTING"):
        read(SAMPLES[name])


@pytest.mark.parametrize("name", ["fx graph", "fx code", "anomaly", "norms", "torchinfo"])
def test_the_commands_work_on_it(name):
    graph = read(SAMPLES[name])
    stored = read(dotgrad.render(dotgrad.collapse(graph), "json").decode())
    assert stored == graph
    assert dotgrad.diff(graph, stored).equal
    assert bool(dotgrad.check(graph).findings) == (name == "anomaly")
    assert b"<svg" in dotgrad.render(dotgrad.report(graph), "html")


def test_printed_text_without_an_op_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="no op was found"):
        read("graph(%x : Tensor):\n  return (%x)")
