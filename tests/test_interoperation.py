"""pydot, networkx, pygraphviz, IPython, PDF viewers and, by simulation, Windows."""

import errno
import gc
import io
import os
import re
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import networkx as nx
import pydot
import pypdf
import pytest
from packaging.requirements import Requirement

import dotgrad
from dotgrad.cli.console import allows_color
from dotgrad.writers.files import write_standard_output
from tests.nets import parse, residual_cnn, torchviz_dot, transformer
from tests.support import ROOT, cli, graphviz, need_module

GRAPH = residual_cnn([2])
RESULTS = {
    "whole": GRAPH,
    "folded": dotgrad.collapse(residual_cnn([3, 3])),
    "clusters": parse('digraph { subgraph cluster_a { x [label="]>} \\"a=b"] } x -> y [label=z] }'),
}


@pytest.mark.parametrize("name", RESULTS)
def test_to_pydot_draws_what_the_dot_does(name):
    text = dotgrad.render(RESULTS[name], "dot")
    assert graphviz(dotgrad.to_pydot(RESULTS[name]).to_string(), "-Tsvg") == graphviz(text, "-Tsvg")


def test_a_long_record_passes_through_pydot():
    graph = replace(GRAPH, title=None, classes={f"module{at}": "Block" for at in range(2000)})
    converted = dotgrad.to_pydot(graph)
    assert parse(graphviz(converted.to_string(), program="nop")) == graph
    assert dotgrad.read(converted) == graph


def test_our_dot_comes_back_through_networkx():
    graph = replace(residual_cnn([1]), classes={"": "Net"})
    text = dotgrad.render(graph, "dot").decode()
    assert dotgrad.read(nx.nx_pydot.read_dot(io.StringIO(text))) == graph
    as_in_release_1 = re.sub(r"(?m)^  (dotgrad=.*);$", r"graph [\1];", text)
    again = dotgrad.read(nx.nx_pydot.read_dot(io.StringIO(as_in_release_1)))
    assert (again.nodes, again.inputs, again.outputs) == (graph.nodes, graph.inputs, graph.outputs)
    assert "networkx dropped" in again.caveats[0]
    (parsed,) = pydot.graph_from_dot_data(torchviz_dot(graph))
    assert dotgrad.diff(dotgrad.read(nx.nx_pydot.from_pydot(parsed)), graph).equal


@pytest.mark.parametrize("text", [torchviz_dot(GRAPH), dotgrad.render(GRAPH, "dot").decode()])
def test_a_graph_of_pygraphviz_is_read(text):
    agraph = need_module("pygraphviz").AGraph(string=text)
    for source in (agraph, nx.nx_agraph.from_agraph(agraph)):
        graph = dotgrad.read(source)
        assert dotgrad.diff(graph, GRAPH).equal
        assert not graph.caveats


def test_networkx_does_not_swap_the_operands_of_a_graph_from_pygraphviz():
    graph = transformer(2)
    agraph = need_module("pygraphviz").AGraph(string=torchviz_dot(graph))
    assert dotgrad.diff(dotgrad.read(nx.nx_agraph.from_agraph(agraph)), graph).equal


def test_a_terminal_gets_text_without_a_layout(monkeypatch):
    shell = SimpleNamespace(display_formatter=SimpleNamespace(active_types=["text/plain"]))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    assert GRAPH._repr_mimebundle_() == {"text/plain": repr(GRAPH)}
    shell.display_formatter.active_types.append("text/html")
    assert "text/html" in GRAPH._repr_mimebundle_()


def test_a_pdf_page_is_within_the_formats_limit():
    chain = parse("digraph {" + " -> ".join(f"n{at}" for at in range(450)) + "}")
    page = pypdf.PdfReader(io.BytesIO(dotgrad.render(chain, "pdf"))).pages[0].mediabox
    assert 14_000 < max(page.width, page.height) <= 14_400


def test_a_file_that_was_piped_in_is_not_overwritten(tmp_path):
    path, text = tmp_path / "net.dot", torchviz_dot(GRAPH).encode()
    path.write_bytes(text)
    result = cli("collapse", "-", "-o", path, stdin=text)
    assert (result.exit_code, path.read_bytes()) == (2, text)
    assert "is also an input" in result.stderr
    assert cli("collapse", "-", "-o", path, stdin=text + b"\n").exit_code == 0


def test_writing_needs_no_strict_realpath(tmp_path, monkeypatch):
    def as_on_a_ram_disk(path, *, strict=False, usual=os.path.realpath):
        if strict:
            raise OSError(errno.EINVAL, "Incorrect function")
        return usual(path)

    monkeypatch.setattr(os.path, "realpath", as_on_a_ram_disk)
    dotgrad.write(GRAPH, tmp_path / "net.json")
    assert dotgrad.read(tmp_path / "net.json") == GRAPH


def test_einval_is_a_closed_pipe(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Mock(**{"buffer.write.side_effect": OSError(22, "")}))
    with pytest.raises(BrokenPipeError):
        write_standard_output(b"text")


@pytest.mark.parametrize("can_switch", [0, 1])
def test_colour_on_windows_needs_a_console_that_can_be_switched(monkeypatch, can_switch):
    kernel = Mock(**{"SetConsoleMode.return_value": can_switch})
    monkeypatch.setattr("ctypes.windll", SimpleNamespace(kernel32=kernel), raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(get_osfhandle=int))
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "")
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        is_allowed = allows_color(Mock(**{"fileno.return_value": 1}))
    assert is_allowed == can_switch
    assert kernel.SetConsoleMode.call_args[0][1] & 4


@pytest.mark.parametrize(
    ("platform", "machine", "release", "has_wheel"),
    [
        ("linux", "x86_64", "6.8.0-45-generic", True),
        ("linux", "x86_64", "3.10.0-1160.el7.x86_64", False),
        ("linux", "ppc64le", "6.8.0", False),
        ("win32", "AMD64", "11", True),
        ("win32", "ARM64", "11", False),
        ("darwin", "arm64", "24.1.0", True),
    ],
)
def test_pygraphviz_is_required_only_where_it_has_a_wheel(platform, machine, release, has_wheel):
    line = re.search(r'"(pygraphviz>.*)"', (ROOT / "pyproject.toml").read_text())[1]
    system = {"sys_platform": platform, "platform_machine": machine, "platform_release": release}
    assert Requirement(line).marker.evaluate(system) == has_wheel


@pytest.mark.parametrize("is_on", [True, False])
def test_the_cycle_collector_is_left_as_it_was_also_after_an_error(is_on):
    gc.enable() if is_on else gc.disable()
    try:
        graph = dotgrad.read(ROOT / "corpus" / "unet.dot")
        dotgrad.render(dotgrad.collapse(graph), "text")
        dotgrad.diff(graph, graph)
        with pytest.raises(dotgrad.DotgradError):
            dotgrad.read(io.BytesIO(b"digraph { a -> "))
        assert gc.isenabled() is is_on
    finally:
        gc.enable()
