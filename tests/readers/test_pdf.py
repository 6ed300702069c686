"""PDFs that Graphviz drew, against the DOT that it drew them from."""

import io
import subprocess

import pytest

import dotgrad
from tests.nets import parse, torchviz_dot
from tests.readers import listings
from tests.support import need_module, need_program, shared


def pdf_of(dot):
    command = [need_program("dot"), "-Tpdf"]
    return subprocess.run(command, input=dot.encode(), capture_output=True, check=True).stdout


def assert_same_wiring(graph, truth):
    assert (graph.nodes, graph.inputs) == (truth.nodes, truth.inputs)
    assert all(edge.inferred for edge in graph.edges())


@pytest.mark.parametrize("dialect", listings.DIALECTS)
@pytest.mark.parametrize("named", [True, False])
def test_a_pdf_gives_the_graph_that_it_shows(dialect, named):
    dot = listings.DIALECTS[dialect](listings.residual("basic", (2, 2), named=named))
    graph = parse(pdf_of(dot))
    assert_same_wiring(graph, parse(dot))
    assert graph.reader == "pdf"


@pytest.mark.parametrize(
    ("dot", "cause"),
    [("digraph {}", "blank"), ("digraph { tea -> cup }", "not that of a torchviz")],
)
def test_a_pdf_without_a_graph_is_an_error(dot, cause):
    with pytest.raises(dotgrad.DotgradError, match=cause):
        parse(pdf_of(dot))


def test_a_damaged_pdf_is_one_error_without_noise(caplog):
    data = pdf_of(torchviz_dot(listings.plain(1)))
    with pytest.raises(dotgrad.DotgradError, match="damaged or cut short"):
        parse(data[: len(data) // 2])
    assert not caplog.records


def test_a_locked_pdf_says_so():
    writer = need_module("pypdf").PdfWriter(clone_from=io.BytesIO(pdf_of("digraph { a }")))
    writer.encrypt("secret")
    locked = io.BytesIO()
    writer.write(locked)
    with pytest.raises(dotgrad.DotgradError, match="needs a password"):
        parse(locked.getvalue())


def test_a_published_pdf_is_exact():
    graph = dotgrad.read(shared("wild/rendered/peleenet-dense-blocks.pdf"))
    assert_same_wiring(graph, dotgrad.read(shared("wild/torchviz/peleenet-dense-blocks.gv")))


def test_a_published_blank_pdf_is_an_error():
    with pytest.raises(dotgrad.DotgradError, match="blank"):
        dotgrad.read(shared("wild/rendered/crnn-lstm-unrolled-blank.pdf"))
