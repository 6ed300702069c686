"""What torchviz's labels and colours mean, in each generation."""

import pytest

import dotgrad
from dotgrad.model.graph import Edge
from dotgrad.model.node import Node
from tests.nets import parse, residual_cnn, torchviz_dot, transformer, unrolled_rnn
from tests.support import need_module, shared


@pytest.mark.parametrize(
    "graph", [residual_cnn([2, 2]), transformer(2, named=False), unrolled_rnn(5)]
)
def test_reads_the_graph_that_was_written(graph):
    assert parse(torchviz_dot(graph, seed=1)) == parse(torchviz_dot(graph, seed=2)) == graph


def test_old_files_have_no_accumulate_grad_and_a_green_op():
    graph = parse("""digraph {
        1 [label=ThAddmmBackward fillcolor=darkolivegreen1]
        2 -> 1  2 [label="(64L, 3L)" fillcolor=lightblue]
        3 -> 1  3 [label="0.bias\n (64)" fillcolor=lightblue]
        4 -> 1  4 [label="(1, 3)" fillcolor=orange] }""")
    assert graph.nodes == [
        Node("leaf", shape=(64, 3)),
        Node("leaf", name="0.bias", shape=(64,)),
        Node("saved", shape=(1, 3)),
        Node("op", "ThAddmmBackward"),
    ]
    assert (graph.inputs[3], graph.links, graph.outputs) == (
        (0, 1),
        [Edge(2, 3, kind="saved")],
        [3],
    )


@pytest.mark.parametrize("saved_first", [True, False])
@pytest.mark.parametrize("saved_edge", ["2 -> 4 [dir=none]", "4 -> 2"])
def test_a_saved_parameter_is_still_the_leaf(saved_first, saved_edge):
    declarations = [
        f'{saved_edge}  4 [label="self\n (3)" fillcolor=orange]',
        '3 -> 2  3 -> 2  4 [label="w\n (3)" fillcolor=lightblue]  4 -> 3  3 [label=AccumulateGrad]',
    ]
    graph = parse(
        'digraph { 1 [label="\n ()" fillcolor=darkolivegreen1]  2 [label=DotBackward0]\n'
        + "\n".join(declarations if saved_first else declarations[::-1])
        + "\n2 -> 1 }"
    )
    assert graph.nodes[0] == Node("leaf", name="w", shape=(3,))
    assert (graph.inputs, graph.links) == ([(), (0, 0), (1,)], [Edge(0, 1, kind="saved")])


def test_a_views_base_is_not_data_flow():
    graph = parse("""digraph {
        1 [label="\n (6)" fillcolor=darkolivegreen1]  2 [label=ViewBackward0]
        3 -> 2  3 [label="ReluBackward0\n------\ndim  :   1"]  2 -> 1
        4 [label="\n (2, 3)" fillcolor=darkolivegreen3]  3 -> 4  4 -> 1 [style=dotted] }""")
    assert [node.kind for node in graph.nodes] == ["op", "op", "value", "output"]
    assert graph.nodes[0].attrs == (("dim", "1"),)
    assert (graph.inputs, graph.links) == ([(), (0,), (0,), (1,)], [Edge(2, 3, kind="view")])


@pytest.mark.parametrize("label", ["NoneType", '"\n (1, 3)"'])
def test_an_output_with_no_grad_fn(label):
    graph = parse(f"digraph {{ 1 [label={label} fillcolor=darkolivegreen1] }}")
    assert [node.kind for node in graph.nodes] == ["output"]


@pytest.mark.parametrize(
    ("name", "ops", "leaves", "outputs"),
    [
        ("samples/cnn-pasted-from-web.txt", 15, 12, 1),
        ("samples/resnet18-listing.truth.dot", 71, 63, 1),
        ("wild/torchviz/custom-function-two-outputs.gv", 10, 1, 2),
        ("wild/torchviz/unet-multi-output.gv", 144, 130, 7),
    ],
)
def test_published_files(name, ops, leaves, outputs):
    graph = dotgrad.read(shared(name))
    kinds = graph.kind_counts()
    assert (kinds["op"], kinds["leaf"], len(graph.outputs)) == (ops, leaves, outputs)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("graphs/resnet18.dot", "graphs/resnet18-again.dot"),
        ("wild/torchviz/ssd-pair-lf.gv", "wild/torchviz/ssd-pair-crlf.gv"),
        ("wild/torchviz/lstm-sender-run1.gv", "wild/torchviz/lstm-sender-run2.gv"),
    ],
)
def test_published_pairs_give_equal_bytes(one, other):
    figures = [dotgrad.collapse(dotgrad.read(shared(name))) for name in (one, other)]
    for format in ("dot", "json", "text"):
        assert dotgrad.render(figures[0], format) == dotgrad.render(figures[1], format)


@pytest.mark.parametrize("layer", ["Linear", "Conv1d", "LayerNorm", "BatchNorm1d"])
@pytest.mark.parametrize("named", ["", "1."])
def test_an_unnamed_leaf_is_an_input_where_it_is_a_layers_data(layer, named):
    torch, torchviz = need_module("torch"), need_module("torchviz")
    first = getattr(torch.nn, layer)(*[4] * {"Linear": 2, "Conv1d": 3}.get(layer, 1))
    model = torch.nn.Sequential(first, torch.nn.LazyLinear(2))
    y = model((torch.ones(3, 16, requires_grad=True) * 2).view(3, 4, 4))
    names = {name: each for name, each in model.named_parameters() if name.startswith(named)}
    graph = parse(torchviz.make_dot(y, names).source)
    assert graph.parameter_count() == sum(each.numel() for each in model.parameters())
    assert graph.caveats == [
        "the unnamed 3×16 tensor is treated as an input, because a layer takes it as its data"
    ]
