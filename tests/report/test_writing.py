"""The file itself: what it holds, its size, templates, and the command."""

import base64
import json
import re
import zlib
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.hierarchy import ops_in
from dotgrad.page.bodies import BodyTable
from dotgrad.page.nodes import NodeTable
from dotgrad.view.panels import PanelMaker
from dotgrad.writers.graphviz import Graphviz
from tests import large_nets
from tests.figures.drawn import exported
from tests.nets import parse, residual_cnn, torchviz_dot, transformer, unrolled_rnn
from tests.report.reader import measured
from tests.support import cli, need_module, shared


def data_of(result):
    packed = re.search(r'class="data">([^<]*)', dotgrad.render(result, "html").decode())[1]
    return json.loads(zlib.decompress(base64.b64decode(packed)))[0]


def odd_steps():
    """A loop in which one step has another shape, and another an inferred edge."""
    graph = unrolled_rnn(12)
    squashes = [at for at, node in enumerate(graph.nodes) if node.op == "TanhBackward0"]
    graph.nodes[squashes[4]] = graph.nodes[squashes[4]]._replace(shape=(7, 7))
    graph.details[squashes[8], 0] = EdgeDetail(inferred=True)
    return graph


def said_by(panel):
    boxes = list(panel.boxes())
    arrows = [
        (boxes.index(a.source), boxes.index(a.target), a.text, a.inferred) for a in panel.arrows
    ]
    return [(box.title, box.details, box.change) for box in boxes], arrows


@pytest.mark.parametrize(
    "figure",
    [
        lambda: dotgrad.collapse(odd_steps()),
        lambda: dotgrad.collapse(large_nets.decoder(3)),
        lambda: dotgrad.collapse(large_nets.dense_fan_in(100)),
        lambda: dotgrad.collapse(large_nets.one_value_feeds_all(60)),
        lambda: dotgrad.diff(large_nets.gru(200), large_nets.gru(200, edited=True)).figure,
    ],
)
def test_a_shared_body_says_what_each_of_its_instances_would(figure):
    figure = figure()
    body_table, maker = BodyTable(NodeTable(figure)), PanelMaker(figure)
    pending, compared = [(maker.spine(figure.items), body_table.bodies[0])], 0
    while pending:
        own, body = pending.pop()
        assert said_by(own) == said_by(body.panel)
        compared += 1
        for box, twin in zip(own.boxes(), body.panel.boxes(), strict=True):
            for index, inner in enumerate(body.inside.get(twin, ())):
                assert inner.size == len(ops_in(box.block.instances[index].items))
                pending.append((maker.body(box.block, index), inner))
    assert compared > 3


def test_size_follows_distinct_structure():
    def exported(nodes):
        graph = large_nets.gru(nodes)
        facts = {"shape": (4, 32), "module": "cell", "source": "net.py:9"}
        return replace(
            graph, nodes=[node._replace(**facts) if node.op else node for node in graph.nodes]
        )

    short, long = (dotgrad.render(exported(nodes), "html") for nodes in (320, 32_000))
    assert len(long) < 1.1 * len(short)


def test_each_distinct_body_is_laid_out_once(monkeypatch):
    sent, draw = [], Graphviz.draw
    monkeypatch.setattr(Graphviz, "draw", lambda *job: sent.append(job) or draw(*job))
    html = dotgrad.render(large_nets.decoder(32), "html")
    # The spine, a block, and the ops of each kind of layer.
    assert 0 < len(sent) < 12
    assert len(html) < 250_000


def test_the_llama_sample_is_small():
    assert len(dotgrad.render(dotgrad.report(shared("graphs/llama-32.dot")), "html")) < 250_000


def test_a_graph_without_repeats_is_cut_into_pieces_that_hold_every_op():
    graph = large_nets.irregular(400)
    bodies = data_of(graph)["bodies"]
    assert max(len(body["boxes"]) for body in bodies) < 100

    def ops(body):
        inner = [bodies[number] for box in body["boxes"] for number in box.get("bodies", ())]
        own = [box for box in body["boxes"] if box.get("nodes") and box["nodes"][0] >= 0]
        return len(own) + sum(map(ops, inner))

    assert ops(bodies[0]) == graph.kind_counts()["op"]


@pytest.mark.parametrize(
    "text",
    ["digraph { a }", "digraph { a -> b -> a; a -> a [label=again] }", "graph { a -- b -- c }"],
)
def test_any_graph_has_a_report(visit, text):
    graph = parse(text)
    reader = visit(graph)
    assert len(reader.titles()) >= 1
    reader.search("a")
    reader.keys("Enter")
    assert reader.selection == "a"


def test_a_report_says_where_it_has_the_plain_layout(monkeypatch):
    assert b"usual layout" not in dotgrad.render(transformer(2), "html")
    monkeypatch.setenv("DOTGRAD_MAX_LAYOUT_WORK", "0")
    assert b"usual layout" in dotgrad.render(transformer(2), "html")


def test_grouped_figures_have_reports(visit):
    reader = visit(dotgrad.group(transformer(2), depth=1))
    reader.search("layers.1.mlp.up.weight")
    reader.keys("Enter")
    assert reader.selection == "layers.1.mlp.up.weight"


def test_equal_graphs_give_equal_bytes(tmp_path):
    outputs = set()
    for seed in range(2):
        (tmp_path / str(seed)).mkdir()
        path = large_nets.saved(transformer(2), tmp_path / str(seed) / "net.dot", seed)
        outputs.add(cli("report", path).stdout)
    assert len(outputs) == 1
    assert "<title>net.dot</title>" in outputs.pop()


def test_the_command_takes_a_pipe_or_two_files(tmp_path):
    piped = cli("report", "-", "--fragment", "--title", "Mine", stdin=torchviz_dot(transformer(2)))
    assert piped.stdout.startswith('<div class="dotgrad-report">')
    assert "<h2>Mine</h2>" in piped.stdout
    assert "\n\n" not in piped.stdout
    paths = [large_nets.saved(transformer(n), tmp_path / f"{n}.dot") for n in (2, 3)]
    assert cli("report", *paths, "-o", tmp_path / "out.html").exit_code == 0
    assert "2.dot → 3.dot" in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert cli("report", *paths, "-f", "html", "-o", paths[1]).exit_code == 2


def test_colouring_by_what_is_not_recorded_is_an_error():
    with pytest.raises(dotgrad.DotgradError, match="no gradients"):
        dotgrad.render(transformer(1), "html", color_by="grad")
    assert b'data-color="grad"' in dotgrad.render(measured(transformer(1)), "html", color_by="grad")


def test_templates_can_be_overridden_and_extended(tmp_path):
    (tmp_path / "css").mkdir()
    (tmp_path / "css" / "custom.css").write_text(".report { --accent: teal; }")
    page = '{% extends "dotgrad/page.html" %}{% block head %}<meta name="ours">{% endblock %}'
    (tmp_path / "page.html").write_text(page)
    html = dotgrad.render(residual_cnn((1,)), "html", templates=tmp_path).decode()
    assert '<meta name="ours">' in html
    assert "--accent: teal" in html


@pytest.mark.parametrize(
    "fault", ["{% if %}", "{{ nothing.here }}", '{% include "gone" %}', "{{ 1 / 0 }}"]
)
def test_a_bad_template_is_named_with_its_line(tmp_path, fault):
    (tmp_path / "page.html").write_text(f"fine\n{fault}")
    with pytest.raises(dotgrad.DotgradError, match=r"page\.html:2: "):
        dotgrad.render(unrolled_rnn(2), "html", templates=tmp_path)


def test_a_very_long_log_keeps_both_ends_and_says_what_is_left_out():
    report = dotgrad.report([unrolled_rnn(1)] * 60)
    numbers = [page.name.partition(",")[0] for page in report.pages]
    assert numbers == [f"#{number}" for number in [*range(1, 26), *range(36, 61)]]
    assert b"Graphs #26 to #35 are left out" in dotgrad.render(report, "html")


def test_a_result_can_be_given_a_title():
    report = dotgrad.report(dotgrad.diff(transformer(1), transformer(2)), title="One more layer")
    assert b"<h1>One more layer</h1>" in dotgrad.render(report, "html")


def test_a_layer_with_too_many_ops_stays_closed(monkeypatch):
    torch = need_module("torch")
    graph = dotgrad.capture(torch.nn.Sequential(torch.nn.GRU(2, 2)), torch.ones(20, 1, 2))
    monkeypatch.setenv("DOTGRAD_MAX_DRAWN", "100")
    assert b"too many ops to open" in dotgrad.render(dotgrad.report(graph), "html")


def test_like_layers_share_one_body_however_deep_the_model():
    def layer_bodies(layers):
        figure = dotgrad.collapse(exported("decoder", "Decoder", layers=layers))
        return sum(bool(body.positions) for body in BodyTable(NodeTable(figure)).bodies)

    assert layer_bodies(6) == layer_bodies(3) > 0
