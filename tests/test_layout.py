"""Where things are in a picture, measured on what Graphviz and Chromium draw."""

import random
import re
import sys
import time
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest

import dotgrad
from dotgrad.view.build import view_of
from dotgrad.view.parts import Arrow, Box, Frame, Panel, View
from dotgrad.view.trunk import longest_path
from dotgrad.writers import estimates, labels, layout, pictures, plain_layout
from dotgrad.writers import graphviz as engine
from dotgrad.writers.dot import unplaced_dot
from dotgrad.writers.style import CHOICES, Style
from dotgrad.writers.theme import THEMES
from tests.large_nets import irregular
from tests.nets import Net, parse, residual_cnn
from tests.support import CORPUS, cli, graphviz, need_module, need_program, shared

RANKDIRS = CHOICES["rankdir"]
SVG = "{http://www.w3.org/2000/svg}"


class Drawn:
    """The geometry of an SVG of Graphviz's. An area is (left, top, right, bottom)."""

    def __init__(self, svg):
        root = ElementTree.fromstring(svg)
        self.size = [float(root.get(side).removesuffix("pt")) for side in ("width", "height")]
        self.texts = [each.text for each in root.iter(f"{SVG}text")]
        nodes, edges, clusters = (
            [group for group in root.iter(f"{SVG}g") if group.get("class") == kind]
            for kind in ("node", "edge", "cluster")
        )
        self.boxes = [area for each in nodes if (area := self.outline(each))]
        self.edges = [list(map(self.points, each.iter(f"{SVG}path"))) for each in edges]
        self.titles = [
            (self.text_area(text), self.outline(cluster))
            for cluster in clusters
            if any(shape.get("fill") == THEMES["light"].panel for shape in cluster.iter())
            for text in cluster.iter(f"{SVG}text")
        ]

    @staticmethod
    def points(shape):
        pairs = re.findall(r"(-?[\d.]+),(-?[\d.]+)", shape.get("d") or shape.get("points"))
        return [(float(x), float(y)) for x, y in pairs]

    def outline(self, group):
        for shape in group.iter():
            if shape.get("stroke", "").startswith("#"):
                xs, ys = zip(*self.points(shape), strict=True)
                return min(xs), min(ys), max(xs), max(ys)
        return None

    @staticmethod
    def text_area(text):
        x, y, size = (float(text.get(name)) for name in ("x", "y", "font-size"))
        width = labels.width_of(text.text, size, text.get("font-weight") == "bold")
        return x, y - 0.75 * size, x + width - 2, y + 0.2 * size

    def struck_titles(self):
        pieces = [
            line[at : at + 4]
            for edge in self.edges
            for line in edge
            for at in range(0, len(line) - 3, 3)
        ]
        return [title for title, _ in self.titles if any(crosses(each, title) for each in pieces)]


def overlap(one, other):
    return all(one[at] < other[at + 2] and other[at] < one[at + 2] for at in (0, 1))


def crosses(curve, area):
    """Halves a Bézier curve until its control points are clear of the area, or all close."""
    xs, ys = zip(*curve, strict=True)
    if not overlap((min(xs), min(ys), max(xs), max(ys)), area):
        return False
    if max(max(xs) - min(xs), max(ys) - min(ys)) < 0.5:
        return True
    rounds = [curve]
    for _ in range(3):
        rounds.append([((a + c) / 2, (b + d) / 2) for (a, b), (c, d) in pairwise(rounds[-1])])
    return any(crosses([each[end] for each in rounds], area) for end in (0, -1))


def assert_tidy(drawn):
    assert drawn.struck_titles() == []
    assert not any(overlap(*pair) for pair in combinations(drawn.boxes, 2))
    for title, frame in drawn.titles:
        assert frame[0] < title[0] < title[2] < frame[2]
        assert not any(overlap(title, box) for box in drawn.boxes)
    for frame in {frame for _, frame in drawn.titles}:
        for box in [box for box in drawn.boxes if overlap(box, frame)]:
            assert frame[0] <= box[0] < box[2] <= frame[2]


@pytest.fixture
def system_dot(monkeypatch):
    need_program("dot")
    monkeypatch.setattr(engine, "_CHILD", f"raise SystemExit({engine._CANNOT_LOAD})")


@pytest.fixture(scope="module")
def framed():
    """Frames in frames with skips between them, and a frame beside bodies."""
    unet = dotgrad.group(dotgrad.read(CORPUS / "unet.dot"), depth=3)
    return [unet, dotgrad.collapse(residual_cnn([3, 3]), open=["layer2.0"])]


@pytest.mark.parametrize("rankdir", RANKDIRS)
@pytest.mark.parametrize("how", ["bundled", "system", "plain"])
def test_no_edge_strikes_through_a_title(framed, rankdir, how, request, monkeypatch):
    if how == "system":
        request.getfixturevalue("system_dot")
    if how == "plain":
        monkeypatch.setenv("DOTGRAD_MAX_LAYOUT_WORK", "0")
    for figure in framed:
        drawn = Drawn(dotgrad.render(figure, "svg", rankdir=rankdir))
        assert len(drawn.titles) >= 2
        assert len(drawn.edges) == len(view_of(figure).arrows())
        assert_tidy(drawn)


def test_frames_add_no_nodes_to_the_dot(framed):
    dot = dotgrad.render(framed[0], "dot")
    assert int(graphviz(dot, "-n", program="gc").split()[0]) == len(view_of(framed[0]).boxes())


def test_a_frame_grows_so_that_no_edge_needs_a_gap():
    drawn = Drawn(dotgrad.render(dotgrad.group(residual_cnn([2, 2]), depth=3), "svg"))
    assert_tidy(drawn)
    assert {len(edge) for edge in drawn.edges} == {1}


def test_where_no_place_is_free_an_edge_runs_behind_the_title(monkeypatch):
    frames = [
        f'subgraph cluster_{name} {{ label="frame {name} has a long title" {name}1 {name}2 }}'
        for name in "abc"
    ]
    sources = " ".join(f"s{number}" for number in range(8))
    text = f"digraph {{ {' '.join(frames)} {{ {sources} }} -> {{ a1 a2 b1 b2 c1 c2 }} }}"
    assert Drawn(graphviz(dotgrad.render(parse(text), "dot"), "-Tsvg")).struck_titles()
    assert_tidy(Drawn(dotgrad.render(parse(text), "svg")))
    monkeypatch.setattr(layout, "_MOST_RETRIED", 0)  # As in a large panel, frames cannot grow.
    drawn = Drawn(dotgrad.render(parse(text), "svg"))
    assert_tidy(drawn)
    assert max(map(len, drawn.edges)) > 1


def tangle(ops):
    """No repeats, and skips of any length."""
    net, rng = Net(), random.Random(0)
    values = [net.leaf("w", 8)]
    for number in range(ops):
        skip = rng.choice(values) if rng.random() < 0.5 else None
        values.append(net.op(f"Op{number}x", values[-1], skip))
    return net.finish(values[-1])


def test_a_tangle_is_drawn_whole_in_the_plain_layout(caplog):
    figure = dotgrad.collapse(tangle(400))
    drawn, view = Drawn(dotgrad.render(figure, "svg")), view_of(figure)
    assert (len(drawn.boxes), len(drawn.edges)) == (len(view.boxes()), len(view.arrows()))
    assert_tidy(drawn)
    assert plain_layout.PLAIN_NOTE in " ".join(drawn.texts)
    assert plain_layout.PLAIN_NOTE in caplog.text


def test_a_crowd_of_edges_needs_the_plain_layout_sooner_than_length_does():
    assert estimates.needs_plain_layout(view_of(tangle(150)).panels[0])
    assert not estimates.needs_plain_layout(view_of(irregular(500)).panels[0])


def test_the_sample_without_repeats_is_drawn():
    result = cli("collapse", shared("cases/folds/no-repeats.dot"), "-f", "svg")
    assert (result.exit_code, "usual layout" in result.stderr) == (0, True)


def test_advice_names_only_what_can_help(monkeypatch):
    monkeypatch.setattr(engine, "_CHILD", "raise SystemExit(1)")

    def advice(result):
        with pytest.raises(dotgrad.DotgradError, match="Graphviz failed") as failure:
            dotgrad.render(result, "svg")
        return re.findall(r"--depth|collapse|report", str(failure.value))

    assert advice(dotgrad.collapse(tangle(9))) == ["report"]
    assert advice(dotgrad.collapse(residual_cnn([3]), depth=1, open=["*"])) == ["--depth", "report"]
    assert advice(residual_cnn([3])) == ["collapse", "report"]


def chains(*lengths):
    """A view with a panel of each length. Every box has two lines of detail, as in an export."""
    panels = []
    for number, length in enumerate(lengths):
        details = ["self_attn.q_proj · 4096×4096", "→ 1×2048×4096"]
        boxes = [Box("op", "Linear", details) for _ in range(length)]
        arrows = [Arrow(*pair) for pair in [*pairwise(boxes), (boxes[0], boxes[-1])]]
        contents = [boxes[0], Frame("mlp", contents=boxes[1:-1]), boxes[-1]]
        panels.append(Panel(f"Body {number}" if number else "", "", contents, arrows))
        panels[-1].path = longest_path(panels[-1])
    return View(panels, "Model", "1,000 ops", ["A note that runs over one line. " * 4] * 2)


@pytest.mark.parametrize("system", [False, True])
@pytest.mark.parametrize(
    ("lengths", "side"),
    [((5, 15, 5, 5), 1000), ((10,) * 8, 1500), ((24, 20, 12, 8, 4, 4, 4, 4), 1500)],
)
def test_panels_and_legend_fit_a_page(lengths, side, system, request, monkeypatch):
    if system:
        request.getfixturevalue("system_dot")
    monkeypatch.setattr(pictures, "view_of", lambda view, *_: view)
    drawn = Drawn(pictures.write_svg(chains(*lengths), Style()))
    assert max(drawn.size) <= side
    assert_tidy(drawn)
    spine, bodies = drawn.boxes[: lengths[0]], drawn.boxes[lengths[0] :]
    assert side > 1000 or max(box[2] for box in spine) < min(box[0] for box in bodies)


def wide_chains():
    """Side by side these are too wide for a page, and the bodies are too tall to share a column."""
    view = chains(4, 18, 18)
    for panel in view.panels:
        twins = [Box("op", "W" * 16) for _ in range(2)]
        panel.contents[:0] = twins
        panel.arrows += [Arrow(twin, panel.path[1]) for twin in twins]
    return view


def test_a_body_goes_under_the_spine_where_that_makes_a_page(monkeypatch):
    monkeypatch.setattr(pictures, "view_of", lambda view, *_: view)
    assert max(Drawn(pictures.write_svg(wide_chains(), Style())).size) <= 1500


def test_the_trunk_takes_the_middle_of_equal_branches():
    graph = parse("digraph { x -> { q k v } -> attention }")
    path = longest_path(view_of(graph).panels[0])
    assert [box.title for box in path] == ["x", "k", "attention"]


def test_a_tall_box_stretches_no_other_column():
    def heights(details):
        view = chains(4, 4)
        view.boxes()[1].details = details
        boxes = Drawn(graphviz(unplaced_dot(view, Style()), "-Tsvg")).boxes
        return round(boxes[7][3] - boxes[4][1])

    assert heights(["line"] * 9) == heights([])


def test_one_child_serves_all_passes_of_a_picture(monkeypatch):
    started, child = [], engine._Child
    monkeypatch.setattr(engine, "_Child", lambda command: started.append(command) or child(command))
    dotgrad.render(dotgrad.collapse(residual_cnn([3, 3])), "svg")
    assert len(started) == 1


def test_stderr_of_a_child_is_read_to_its_end_before_it_is_closed(monkeypatch):
    # A slow reader is still at the first line when the block ends.
    monkeypatch.setattr(engine, "clipped", lambda line, _: time.sleep(0.05) or line)
    with engine._Child([sys.executable, "-c", r"raise SystemExit('first\nlast')"]) as child:
        child.wait()
    assert child.error == "last"


def test_what_is_left_out_takes_one_line():
    figure = dotgrad.collapse(dotgrad.read(CORPUS / "decoder.dot"), hide=["RoPE"])
    *_, summary, note = [
        text.text
        for text in ElementTree.fromstring(dotgrad.render(figure, "svg")).find(f"{SVG}g/{SVG}g")[0]
        if text.text
    ]
    assert "parameters" in summary
    assert re.fullmatch(r"Not drawn: 8 RoPE \(hidden\); \d+ shape ops\.", note)


@pytest.mark.parametrize("format", ["svg", "png"])
def test_pygraphviz_itself_draws_where_its_libraries_are_in_no_folder(format, monkeypatch):
    need_module("pygraphviz")
    figure = dotgrad.collapse(residual_cnn([3, 3]))
    usual = dotgrad.render(figure, format)
    monkeypatch.setattr(engine, "_CHILD", engine._CHILD.replace('".libs"', '".absent"'))
    monkeypatch.setenv("PATH", "")
    drawn = dotgrad.render(figure, format)
    assert drawn == usual if format == "png" else Drawn(drawn).texts == Drawn(usual).texts
