"""Checked by mypy, never run. Strict mode fails on an `ignore` that hides no error."""

import gzip
import io
import sys
from pathlib import Path

import networkx
import pydot

import dotgrad
from dotgrad.testing import assert_same_graph


def accepted(graph: dotgrad.Graph, other: "networkx.DiGraph[str]") -> dotgrad.Inventory:
    dotgrad.report(["a.dot", Path("b.dot"), graph, other, pydot.Dot()])
    dotgrad.report(sys.stdin, io.BytesIO())
    dotgrad.report(dotgrad.collapse(dotgrad.read(gzip.GzipFile("a.dot.gz"))))
    dotgrad.write(graph, Path("a.svg"), theme="dark", rankdir="LR", color_by="grad")
    assert_same_graph(graph, Path("a.dot"))
    return dotgrad.info(dotgrad.read_all("a.dot"))


def refused(graph: dotgrad.Graph) -> None:
    dotgrad.read(b"digraph {}")  # type: ignore[arg-type]
    dotgrad.read(dotgrad.collapse(graph))  # type: ignore[arg-type]
    dotgrad.report(graph, 2)  # type: ignore[arg-type]
    dotgrad.write(graph, "a.svg", theme="blue")  # type: ignore[arg-type]
    dotgrad.render(graph, "svg", colour_by="op")  # type: ignore[call-arg]
    dotgrad.to_pydot(graph, rankdir="up")  # type: ignore[arg-type]
    assert_same_graph(graph, None)  # type: ignore[arg-type]
    dotgrad.colapse(graph)  # type: ignore[attr-defined]
