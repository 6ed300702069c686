import pytest

import dotgrad
from tests.nets import parse
from tests.support import graphviz, need_module, shared


def table(*rows):
    cells = ("".join(f"<TD>{cell}</TD>" for cell in row) for row in rows)
    return "<<TABLE>" + "".join(f"<TR>{row}</TR>" for row in cells) + "</TABLE>>"


def keras(first, second):
    return (
        f"digraph {{ concentrate=true node [shape=record] 140000001 [label={first}] "
        f"140000002 [label={second}] 140000001 -> 140000002 }}"
    )


def summary(graph):
    return [(node.op or node.kind, node.shape, node.module) for node in graph.nodes]


DENSE = [("value", (None, 4), None), ("Dense", (None, 2), "fc")]
CASES = {
    "torchview": (
        f"""strict digraph {{ node [shape=plaintext]
        0 [label={table(["input-tensor<BR/>depth:0", "(1, 4)"])}]
        subgraph cluster_2 {{ label=Block
        1 [label={table(["Linear<BR/>depth:2", "input:", "(1, 4)"], ["output:", "(1, 2) "])}] }}
        2 [label={table(["chunk<BR/>depth:1", "input:", "(1, 2)"], ["output:", "2 x (1, 1)"])}]
        3 [label={table(["output-tensor<BR/>depth:0", "(1, 1)"])}] 0 -> 1 -> 2 -> 3 }}""",
        [
            ("value", (1, 4), None),
            ("Linear", (1, 2), "Block_1"),
            ("chunk", (1, 1), None),
            ("output", (1, 1), None),
        ],
    ),
    "keras 2.0": (
        keras(
            r'"x: InputLayer\n|{input:|output:}|{{(None, 4)}|{(None, 4)}}"',
            r'"fc: Dense\n|{input:|output:}|{{(None, 4)}|{(None, 2)}}"',
        ),
        DENSE,
    ),
    "keras 2.9": (
        keras(
            '"{x|InputLayer}|{input:|output:}|{{[(None, 4)]}|{[(None, 4)]}}"',
            '"{fc|{Dense|relu}}|{input:|output:}|{{(None, 4)}|{(None, 2)}}"',
        ),
        DENSE,
    ),
    "keras 3": (
        keras(
            table(["<B>x</B> (InputLayer)"], ["Output shape: <B>(None, 4)</B>"]),
            table(
                ["<B>fc</B> (Dense)"],
                ["Input shape: <B>(None, 4)</B>", "Output shape: <B>(None, 2)</B>"],
            ),
        ),
        DENSE,
    ),
    "keras without shapes": (
        keras('"x: InputLayer"', '"fc: Dense"'),
        [("value", None, None), ("Dense", None, "fc")],
    ),
    "micrograd": (
        """digraph { 1 [label="{ a | data 2.0000 | grad -3.0000 }" shape=record]
        2 [label="{ data 0.9640 | grad 1.0000 }" shape=record] "2tanh" [label=tanh]
        "2tanh" -> 2  1 -> "2tanh" }""",
        [("leaf", (), None), ("tanh", (), None)],
    ),
    "hiddenlayer": (
        f"""digraph {{ node [shape=box style=filled fillcolor="#E8E8E8"]
        12345678901234 [label={table(["Conv3x3 &gt; Relu"], ["x2"])}]
        "Net/outputs/7" [label={table(["Linear"])}]
        12345678901234 -> "Net/outputs/7" [label="1x8x4"] }}""",
        [("Conv3x3 > Relu", (1, 8, 4), None), ("Linear", None, None)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_dot_and_svg_give_ops_and_shapes(name):
    dot, expected = CASES[name]
    graph = parse(dot)
    assert (graph.reader, summary(graph)) == (name.split()[0], expected)
    assert graph.inputs == [(), *((at,) for at in range(len(expected) - 1))]
    assert parse(graphviz(dot, "-Tsvg")) == graph


@pytest.mark.parametrize(
    ("label", "norm"),
    [
        ("{ a | data: 2.0000 | grad: -3.0000 }", 3),
        ("{ a | data=2 | grad=-3e0 }", 3),
        ("{ a | grad 3.0 | value 2.0 }", 3),
        ("a\\ndata = 2.00, grad = 3.00", 3),
        ("{ a | data 2.0000 }", None),
    ],
)
def test_the_labels_that_people_give_micrograd(label, norm):
    graph = parse(
        f"""digraph {{ 1 [label="{label}" shape=record]; 2 [label="{label}" shape=record]
        op_2 [label="**2"]; 1 -> op_2 -> 2 }}"""
    )
    assert [(node.op, node.name) for node in graph.nodes] == [(None, "a"), ("**2", "a")]
    assert getattr(graph.nodes[0].grad, "norm", None) == norm


def test_a_live_fx_drawing():
    torch = need_module("torch")
    from torch.fx.passes.graph_drawer import FxGraphDrawer
    from torch.fx.passes.shape_prop import ShapeProp

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)

        def forward(self, x):
            return torch.sin(self.norm(self.fc(x)) + x).view(-1)

    model = Net()
    traced = torch.fx.symbolic_trace(model)
    ShapeProp(traced).propagate(torch.randn(3, 4))
    dot = FxGraphDrawer(traced, "net").get_dot_graph().to_string()
    graph = parse(dot)
    assert [row for row in summary(graph) if row[0] not in ("leaf", "value", "output")] == [
        ("Linear", (3, 4), "fc"),
        ("BatchNorm1d", (3, 4), "norm"),
        ("add", (3, 4), None),
        ("sin", (3, 4), None),
        ("view", (12,), None),
    ]
    assert graph.parameter_count() == sum(map(torch.numel, model.parameters()))
    assert parse(graphviz(dot, "-Tsvg")) == graph


@pytest.mark.parametrize(
    "dot",
    [
        'digraph { 140000001 [label="Cat"] 140000002 [label="Dog"] }',
        'digraph { a [label="x\\ndepth:1"] a -> b }',
        'digraph { ab [label=b] c [label="data 1.0\\ngrad 1.0"] c -> ab }',
        'digraph { node [fillcolor="#e8e8e8"] a -> b }',
    ],
)
def test_a_mere_resemblance_is_read_as_plain_dot(dot):
    assert parse(dot).reader == "dot"


@pytest.mark.parametrize(
    ("name", "tool", "ops", "edges"),
    [
        ("fx-aot-backward.svg", "fx", 12, 18),
        ("fx-dynamo-forward.svg", "fx", 5, 7),
        ("hiddenlayer-vgg16.svg", "hiddenlayer", 23, 23),
        ("keras-plot-model.dot", "keras", 3, 3),
        ("micrograd.gv", "micrograd", 5, 9),
        ("torchview-nested-tower.gv", "torchview", 11, 14),
        ("torchview-two-graphs-one-file.gv", "torchview", 3, 6),
    ],
)
def test_published_graphs(name, tool, ops, edges):
    graph = dotgrad.read_all(shared(f"wild/other-tools/{name}"))[0]
    assert (graph.reader, graph.kind_counts()["op"], graph.edge_count()) == (tool, ops, edges)
