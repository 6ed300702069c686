"""Every output format: stored forms read back, and users' text stays text."""

import io
import json
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import pydot
import pytest
from markdown_it import MarkdownIt
from pypdf import PdfReader

import dotgrad
from dotgrad.base.wording import printable
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import Edge, EdgeDetail, Scope
from dotgrad.model.node import Gradient, Node
from tests.nets import one_inferred_edge, parse, residual_cnn, torchviz_dot
from tests.support import graphviz

FROZEN = Path(__file__).parent / "frozen"
PIECES = [
    *"\"'\\<>&%{}|[]`*_#;:\n\r\t\x00\x1b\x7f\u202e",
    *[
        "\\N",
        "\\G",
        "\\n",
        "&amp;",
        "%27",
        "</script>",
        "<b>",
        "]]>",
        "```",
        "名前",
        "é",
        "🙂",
        "a",
    ],
]


def every_fact(text="x"):
    """A graph that uses every field of the model, with `text` wherever text can stand."""
    builder = GraphBuilder()
    gradient = Gradient(0.5, (2, 3), True, 0.25, 0.4, 0.0)
    weight = builder.add(Node("leaf", None, text, (2, 3), "float32", "cpu", grad=gradient))
    builder.add(
        Node("value", name=f"{text}.bias", role="parameter", status="frozen", aliases=(text,))
    )
    kept = builder.add(Node("saved", shape=()))
    inner = builder.add(Node("op", text, module=text, call=1, source=text, attrs=((text, text),)))
    owner = builder.add(Node("op", "prim::If", saved_bytes=24, grad=Gradient(finite=False)))
    builder.connect(weight, inner, EdgeDetail(slot=1, inferred=True))
    builder.connect(weight, inner, EdgeDetail(slot=3))
    builder.connect(inner, owner, EdgeDetail(label=text, result=2))
    builder.add(Node("output", name=text, shape=(None, 3)), owner)
    graph = builder.graph
    graph.links.append(Edge(kept, inner, kind="saved"))
    graph.scopes[inner] = Scope(owner, 1)
    graph.title, graph.caveats = text, [text]
    graph.classes, graph.facts.error = {text: text}, text
    return builder.build(keep_order=True)


def awkward(seed):
    return "a" + "".join(random.Random(seed).choices(PIECES, k=6)) + "z"


def svg_text(svg):
    root = ElementTree.fromstring(svg)
    assert not any("href" in name for element in root.iter() for name in element.attrib)
    return [
        each.text.replace("\xa0", " ") for each in root.iter("{http://www.w3.org/2000/svg}text")
    ]


@pytest.mark.parametrize("format", ["dot", "json"])
def test_stored_forms_read_back_whole(format):
    for text in [*map(awkward, range(60)), "\ud800", "w" * 40_000]:
        graph = every_fact(text)
        assert parse(dotgrad.render(graph, format)) == graph


@pytest.mark.parametrize("text", [awkward(1), awkward(2), "w" * 40_000], ids=range(3))
def test_dot_survives_graphviz_and_pydot(text):
    graph = every_fact(text)
    assert parse(graphviz(dotgrad.render(graph, "dot"), program="nop")) == graph
    assert dotgrad.read(dotgrad.to_pydot(graph)) == graph


@pytest.mark.parametrize("format", ["dot", "json"])
def test_version_1_files_still_open(format):
    assert dotgrad.read(FROZEN / f"version-1.{format}") == every_fact()


@pytest.mark.parametrize("format", ["dot", "json"])
def test_version_2_files_still_open(format):
    graph = dotgrad.read(FROZEN / f"version-2.{format}")
    names = [node.name or node.op for node in graph.nodes]
    forward = [edge for edge in graph.edges() if edge.kind == "forward"]
    assert {
        (names[one.source], names[one.target], one.slot, one.label, one.result) for one in forward
    } == {
        ("x", "aten::linear", 0, None, 0),
        ("router.weight", "aten::linear", 1, None, 0),
        ("aten::linear", "aten::topk", 0, None, 0),
        ("table", "aten::index", 0, None, 0),
        ("aten::topk", "aten::index", 1, "topk", 1),
        ("aten::index", "MulBackward0", 0, None, 0),
    }
    assert {node.name: node.role for node in graph.nodes if node.kind == "value"} == {
        "x": "input",
        "table": "buffer",
    }
    assert graph.facts.idle_ops == 1


@pytest.mark.parametrize("format", ["dot", "json"])
def test_a_newer_version_says_so(format):
    text = re.sub(r"(version['\"]: ?)1", r"\g<1>99", dotgrad.render(every_fact(), format).decode())
    with pytest.raises(dotgrad.DotgradError, match="newer dotgrad"):
        parse(text)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"kind": "leaf"', '"kind": 3'),
        ('"source": 0', '"source": 99'),
        ("[2, 3]", '["a"]'),
        ('"id": 1', '"id": 0'),
    ],
)
def test_damaged_json_is_refused(old, new):
    with pytest.raises(dotgrad.DotgradError, match="damaged"):
        parse(dotgrad.render(every_fact(), "json").decode().replace(old, new))


def test_json_is_node_link_data_with_blocks():
    graph = residual_cnn([3])
    text = dotgrad.render(dotgrad.collapse(graph), "json")
    data = json.loads(text)
    loaded = nx.node_link_graph(data, edges="edges")
    assert (len(loaded), loaded.number_of_edges()) == (len(graph.nodes), graph.edge_count())
    assert [list(map(len, block["instances"])) for block in data["blocks"]] == [[7, 7, 7]]
    assert parse(text) == graph


def test_graphs_of_other_libraries():
    graph = residual_cnn([1])
    (parsed,) = pydot.graph_from_dot_data(torchviz_dot(graph))
    assert dotgrad.read(dotgrad.to_networkx(every_fact())) == every_fact()
    assert dotgrad.read(parsed) == graph
    assert dotgrad.read(io.StringIO(torchviz_dot(graph))) == graph
    assert dotgrad.read(nx.cycle_graph(5, nx.DiGraph)).edge_count() == 5


def test_a_folded_dot_says_that_it_is_only_a_picture(caplog):
    text = dotgrad.render(dotgrad.collapse(residual_cnn([3])), "dot")
    assert b"Only a picture" in text
    assert "detail is missing" in parse(text).caveats[0]
    assert "detail is missing" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_awkward_labels_stay_text(seed):
    text = awkward(seed)
    graph = every_fact(text)
    for result in (graph, dotgrad.collapse(graph)):
        assert printable(text) in svg_text(dotgrad.render(result, "svg"))
        outline = dotgrad.render(result, "text").decode()
        assert printable(text) in outline
        assert outline.replace("\n", "").isprintable()
        chart, *prose = MarkdownIt().parse(dotgrad.render(result, "markdown").decode())
        assert not re.search(r'[<`\\&]|"[^"\n]*"[^"\n]*"', chart.content.replace("<br>", ""))
        assert [(each.type, each.content.replace("\u2060", "")) for each in prose[1].children] == [
            ("text", printable(text))
        ]


def test_files_and_links_in_the_input_reach_no_output(tmp_path):
    secret = tmp_path / "secret.png"
    graph = parse(
        f'digraph {{ stylesheet="{secret}" URL="javascript:go()"\n'
        f'a [image="{secret}" shapefile="{secret}" href="javascript:go()"]\n'
        f'b [label=<<table><tr><td href="javascript:go()">'
        f'<img src="{secret}"/></td></tr></table>>]\n'
        'a -> b [URL="javascript:go()"] }'
    )
    for format in ("dot", "svg", "json", "markdown", "html"):
        assert not re.search(rb"secret\.png|javascript:go", dotgrad.render(graph, format))


def test_pictures():
    figure = dotgrad.collapse(residual_cnn([3]))
    assert "layer1.0–2 ×3" in svg_text(dotgrad.render(figure, "svg", theme="dark"))
    assert dotgrad.render(figure, "png").startswith(b"\x89PNG")
    (tall,), (wide,) = (
        PdfReader(io.BytesIO(dotgrad.render(figure, "pdf", rankdir=way))).pages
        for way in ("TB", "LR")
    )
    assert "BatchNorm" in tall.extract_text()
    assert tall.mediabox.height > wide.mediabox.height
    assert tall.mediabox.width < wide.mediabox.width


@pytest.mark.parametrize("transform", [lambda graph: graph, dotgrad.collapse, dotgrad.group])
def test_inferred_edges_and_no_others_are_dashed(transform):
    result = transform(one_inferred_edge())
    edges = re.findall(r'class="edge">.*?</g>', dotgrad.render(result, "svg").decode(), re.DOTALL)
    assert sorted("stroke-dasharray" in edge for edge in edges) == [False, False, True]
    assert dotgrad.render(result, "markdown").count(b"-.->") == 1


def test_cyclic_graphs_draw():
    graph = parse("digraph { a -> b -> c -> a; c -> c }")
    for result in (graph, dotgrad.collapse(graph), dotgrad.group(graph)):
        assert dotgrad.render(result, "svg").count(b'class="edge"') == 4


@pytest.mark.parametrize("options", [{"theme": "sepia"}, {"rankdir": "TB]; x ["}, {"colour": 1}])
def test_a_wrong_style_is_refused(options):
    with pytest.raises(dotgrad.DotgradError, match="choose from"):
        dotgrad.render(residual_cnn([1]), "dot", **options)
