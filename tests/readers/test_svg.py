import io
import random

import pytest

import dotgrad
from tests import nets
from tests.nets import parse
from tests.support import graphviz, shared

AWKWARD = ["a->b", "a:b", "x--y", "<&>", "&amp;amp;", "名前", "back\\\\slash", "1", "a b", "\\\\N"]


def svg_of(dot):
    return graphviz(dot, "-Tsvg")


@pytest.mark.parametrize(
    "graph", [nets.residual_cnn([2, 1]), nets.transformer(2, named=False), nets.unrolled_rnn(3)]
)
def test_a_torchviz_picture_gives_the_exact_graph(graph):
    assert parse(svg_of(nets.torchviz_dot(graph))) == graph


@pytest.mark.parametrize("seed", range(15))
def test_any_picture_reads_as_its_dot_does(seed):
    rng = random.Random(seed)
    ids = [f"n{at}" for at in range(4)] + rng.sample(["p->q", "r:s", "t--u", "名 前", "<v&w>"], 3)
    kind, arrow = rng.choice([("digraph", "->"), ("graph", "--")])
    shapes = ["box", "ellipse", "box style=rounded"]
    nodes = [f'"{i}" [label="{rng.choice(AWKWARD)}\\nz" shape={rng.choice(shapes)}]' for i in ids]
    # Graphviz cuts an id at its colon when it titles an edge, in some versions.
    ends = [i for i in ids if ":" not in i]
    edges = [
        f'"{rng.choice(ends)}"{rng.choice(["", ":n"])} {arrow} "{rng.choice(ends)}"'
        + rng.choice(["", "[label=e]"])
        for _ in range(9)
    ]
    dot = (
        f"{kind} {{ subgraph cluster_a {{ label=Outer {nodes[0]} "
        f"subgraph cluster_b {{ label=Inner {nodes[1]} }} }} {' '.join(nodes[2:] + edges)} }}"
    )
    assert parse(svg_of(dot)) == parse(dot)


def test_saved_tensors_and_views_are_told_by_their_edges():
    dot = r"""digraph { node [style=filled]
        1 [label="\n (2)" fillcolor=darkolivegreen1]  2 [label=ExpBackward0]
        3 [label="result\n (2)" fillcolor=orange]  4 [label="\n (4)" fillcolor=darkolivegreen3]
        2 -> 3 [dir=none]  2 -> 1  2 -> 4  4 -> 1 [style=dotted] }"""
    graph = parse(svg_of(dot))
    assert graph == parse(dot)
    assert sorted(link.kind for link in graph.links) == ["saved", "view"]


def test_pictures_inside_a_web_page():
    first, second = (svg_of(f'digraph {{ a [label="x  {n}"] a -> b }}') for n in range(2))
    page = f"<!DOCTYPE html><p>One<br>{first.replace('&#160;', '&nbsp;')}<svg ></svg><hr>{second}"
    assert dotgrad.read_all(io.StringIO(page)) == [parse(first), parse(second)]


def test_no_entity_is_expanded_and_no_dtd_is_read(tmp_path):
    dtd = tmp_path / "names.dtd"
    dtd.write_text('<!ENTITY name "expanded">')
    picture = svg_of("digraph { a [label=HERE] }")
    picture = picture[picture.index("<svg") :].replace("HERE", "&name;")
    for doctype in ('[<!ENTITY name "expanded">]', f'SYSTEM "{dtd.as_uri()}"'):
        with pytest.raises(dotgrad.DotgradError, match="undefined entity"):
            parse(f"<!DOCTYPE svg {doctype}>\n{picture}")


def test_damage_is_refused_with_its_line():
    lines = svg_of("digraph { a -> b }").split("\n")[:14]
    with pytest.raises(dotgrad.DotgradError, match=":14: the SVG is damaged or cut short"):
        parse("\n".join(lines))


def test_another_programs_picture_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="an SVG without Graphviz's titled groups"):
        parse("<svg><text>AddBackward0</text></svg>")


def test_dotgrads_own_picture_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="dotgrad drew this"):
        parse(dotgrad.render(nets.transformer(1), "svg"))


@pytest.mark.parametrize("limit", ["NESTING", "NODES", "EDGES", "LABEL"])
def test_limits_hold(limit, monkeypatch):
    monkeypatch.setenv(f"DOTGRAD_MAX_{limit}", "1")
    with pytest.raises(dotgrad.DotgradError, match=f"DOTGRAD_MAX_{limit}"):
        parse(svg_of("digraph { a -> b -> c }"))


def test_the_published_picture_equals_its_dot():
    picture = dotgrad.read(shared("wild/rendered/cnn-show-attrs-cudnn.svg"))
    assert picture == dotgrad.read(shared("wild/torchviz/cnn-show-attrs-cudnn.gv"))
