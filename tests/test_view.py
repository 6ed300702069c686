"""What a picture shows: nothing is lost, and what is chosen is open."""

import pytest

import dotgrad
from dotgrad.model.node import Gradient, Node
from dotgrad.view.build import view_of
from tests.large_nets import irregular
from tests.nets import parse, residual_cnn, transformer, unrolled_rnn

CNN = residual_cnn([3, 4, 2])


def titles(panel):
    return [box.title for box in panel.boxes()]


def view(graph=CNN, **options):
    return view_of(dotgrad.collapse(graph, **options))


@pytest.mark.parametrize("params", ["inline", "module", "nodes"])
@pytest.mark.parametrize("opened", [(), ("layer2.2",), ("*",)])
@pytest.mark.parametrize("graph", [CNN, transformer(3), unrolled_rnn(6), irregular(80)])
def test_the_spine_holds_every_node_and_every_edge_between_boxes(graph, opened, params):
    spine = view(graph, open=opened, params=params).panels[0]
    homes = {}
    for box in spine.boxes():
        for node in box.nodes:
            homes.setdefault(node, set()).add(box)
    assert set(homes) == set(range(len(graph.nodes)))
    drawn = {(arrow.source, arrow.target) for arrow in spine.arrows}
    for edge in graph.edges():
        starts, ends = homes[edge.source], homes[edge.target]
        assert starts & ends or any((start, end) in drawn for start in starts for end in ends)


def test_each_body_is_drawn_once_with_its_skip():
    _, plain, projecting = view().panels
    assert " ".join(titles(plain)) == "in Conv BatchNorm ReLU Conv BatchNorm Add ReLU out"
    assert ("in", "Add") in {(arrow.source.title, arrow.target.title) for arrow in plain.arrows}
    assert (plain.title, projecting.title) == ("layer1.0", "layer2.0")


def test_depth_zero_is_the_spine_alone():
    (spine,) = view(depth=0).panels
    assert titles(spine)[4:7] == ["layer1.0–2 ×3", "layer2.0", "layer2.1–3 ×3"]


@pytest.mark.parametrize("glob", ["layer2.2", "layer2.2.conv1", "*2.2"])
def test_opening_an_instance_cuts_its_run(glob):
    shown = titles(view(open=glob).panels[0])
    assert (shown[6], shown[7], shown[14]) == ("layer2.1", "Conv", "layer2.3")


def test_nameless_instances_open_by_letter():
    spine = view(transformer(5, named=False), open="A.1").panels[0]
    assert [title for title in titles(spine) if "Block" in title] == ["Block A", "Block A ×3"]


def test_a_glob_that_matches_nothing_is_reported(caplog):
    view(open="decoder.*")
    assert "no block is named like decoder.*" in caplog.text


def test_a_graph_with_too_few_repeats_is_drawn_coarser_with_a_notice(monkeypatch):
    monkeypatch.setenv("DOTGRAD_MAX_DRAWN", "100")
    coarse = view(irregular(500))
    assert len(coarse.boxes()) < 100
    assert "Few blocks repeat" in coarse.notes[0]


def test_parameters_outside_the_graph_are_drawn_apart():
    graph = residual_cnn([1])
    graph.nodes.append(Node("leaf", name="spare.weight", shape=(3,), status="unused"))
    graph.inputs.append(())
    (box,) = view(graph).panels[-1].boxes()
    assert (box.role, box.title, box.details) == (
        "idle",
        "unused",
        ["1 tensor · 3 params", "spare"],
    )


def test_a_folded_run_shows_the_range_of_its_gradients():
    graph = residual_cnn([3])
    figure = dotgrad.collapse(graph)
    with pytest.raises(dotgrad.DotgradError, match="--grads"):
        view_of(figure, "grad")
    first, *_, last = figure.items[4].ops()
    for op, rms in ((first, 1e-6), (last, 1e-2)):
        graph.nodes[op] = graph.nodes[op]._replace(grad=Gradient(rms=rms))
    assert view_of(figure, "grad").boxes()[4].details[-1] == "grad 1.0e-06 to 1.0e-02"


def test_literals_of_torchscript_are_written_inside_their_op():
    graph = parse("""graph(%self : __torch__.Net, %x : Tensor):
  %conv : __torch__.Conv = prim::GetAttr[name="conv"](%self)
  %weight : Tensor = prim::GetAttr[name="weight"](%conv)
  %1 : int = prim::Constant[value=1]()
  %2 : int[] = prim::ListConstruct(%1, %1)
  %3 : Tensor = aten::conv2d(%x, %weight, %2)
  return (%3)""")
    shown = view(graph)
    assert [box.details for box in shown.boxes() if box.role == "op"] == [["weight, [1, 1]"]]
    assert "1 Constant, 2 GetAttr and 1 ListConstruct" in shown.notes[0]
