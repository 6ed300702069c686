"""One table of measures, and one colour for a value wherever it is drawn."""

import re

import pytest

import dotgrad
from dotgrad.model.measures import MEASURES, Measure
from dotgrad.view.build import view_of
from dotgrad.writers.style import CHOICES
from tests.nets import residual_cnn
from tests.report.reader import measured

GRAPH = measured(residual_cnn((3, 3)))


@pytest.mark.parametrize(
    "name", sorted(MEASURES.keys() - {"distance", "flops"})
)  # These need more.
def test_the_scale_holds_every_box_and_ignores_what_is_open(name):
    results = [GRAPH, dotgrad.collapse(GRAPH, depth=0), dotgrad.group(GRAPH, depth=1)]
    views = [view_of(result, name) for result in results]
    (_,) = {view.scale[:3] for view in views}
    scale = views[0].scale
    values = [end for view in views for box in view.boxes() for end in box.measure or ()]
    assert min(values) < max(values) <= scale.high
    assert sum(value for value in scale.values.values() if value < scale.low) < 0.005 * scale.high


def test_a_new_measure_is_one_entry(monkeypatch):
    def lengths(graph):
        return {at: len(node.op or "") for at, node in enumerate(graph.nodes)}

    letters = Measure("letters", "{} long", lengths, "{:.0f}".format, "")
    monkeypatch.setitem(MEASURES, "letters", letters)
    monkeypatch.setitem(CHOICES, "color_by", ("op", *MEASURES))
    figure = dotgrad.collapse(GRAPH)
    dot = dotgrad.render(figure, "dot", color_by="letters").decode()
    assert "Letters, log scale" in dot
    assert re.search(r">\d+ long<", dot)
    assert b'<option value="letters">Letters<' in dotgrad.render(figure, "html")
