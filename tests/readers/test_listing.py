"""Listings, against the graphs whose pictures Graphviz painted them from."""

import json
import logging
import random
from dataclasses import replace
from importlib import import_module

import pytest

import dotgrad
from dotgrad.readers import listing
from dotgrad.readers.listing import recovery
from dotgrad.readers.listing.paint_order import TorchvizPicture
from dotgrad.readers.source import Source
from tests import nets
from tests.nets import parse, torchviz_dot
from tests.readers import listings
from tests.readers.listings import DIALECTS, listing_of
from tests.support import cli, need_module, shared

MLP = """\
(1, 2)
AddmmBackward0
AccumulateGrad
classifier.bias
(2)
ReluBackward0
AddmmBackward0
AccumulateGrad
hidden.bias
(4)
TBackward0
AccumulateGrad
hidden.weight
(4, 8)
TBackward0
AccumulateGrad
classifier.weight
(2, 4)
"""


def read(text):
    return parse(text, format="listing")


def stated(graph):
    """The graph without the marks of inference."""
    links = [link._replace(inferred=False) for link in graph.links]
    return replace(graph, details={}, links=links, caveats=[])


def says(graph, words):
    return any(words in caveat for caveat in graph.caveats)


def assert_exact(dot):
    graph = read(listing_of(dot))
    assert stated(graph) == stated(parse(dot))
    assert all(edge.inferred for edge in graph.edges())
    assert not says(graph, "no graph was found")
    return graph


@pytest.mark.parametrize("block", listings.BLOCKS)
@pytest.mark.parametrize(
    ("dialect", "skip_first", "bias"),
    [("modern", False, True), ("old", True, False)],
)
def test_residual_networks_are_exact(block, dialect, skip_first, bias):
    rng = random.Random(f"{block} {dialect} {skip_first}")
    depths = [rng.randint(1, 3) for _ in range(3)]
    graph = listings.residual(block, depths, skip_first=skip_first, bias=bias)
    assert not says(assert_exact(DIALECTS[dialect](graph)), "do not fit")


def test_depth_does_not_crowd_out_the_last_projection():
    assert_exact(torchviz_dot(listings.residual("bottleneck", (3, 40, 3))))


def test_a_long_dense_block_is_exact():
    assert_exact(torchviz_dot(listings.dense((6, 40))))


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        listings.plain,
        listings.dense,
        listings.u_shaped,
        lambda named: listings.u_shaped(skip_first=True, named=named),
        lambda named: listings.residual("basic", bias=True, named=named),
    ],
)
def test_other_convolutional_networks_are_exact(build, named):
    assert_exact(torchviz_dot(build(named=named)))


def test_a_skip_connection_around_all_the_blocks():
    net = listings.Cnn(bias=True)
    x = start = net.convolve((None, 3), "head", 8)
    for index in range(3):
        y = net.apply("Relu", net.convolve(x, f"body.{index}.a", 8))
        x = net.apply("Add", net.convolve(y, f"body.{index}.b", 8), x)
    x = net.apply("Add", net.convolve(x, "body.3", 8), start)
    assert_exact(torchviz_dot(net.finish(net.convolve(x, "tail", 3)[0])))


@pytest.mark.parametrize("named", [True, False])
def test_no_skip_is_invented_behind_frozen_layers(named):
    net = listings.Cnn(named)
    x = (None, 16)
    for index in range(4):
        y = listings.BLOCKS["basic"](net, x, f"layer1.{index}", 16)
        x = net.apply("Relu", net.apply("Add", y, x))
    assert_exact(torchviz_dot(net.classify(x)))


def test_a_transformer_is_exact():
    assert_exact(torchviz_dot(nets.transformer(2)))


def test_shared_weights_come_with_a_warning():
    dot = torchviz_dot(nets.unrolled_rnn(4))
    graph = read(listing_of(dot))
    assert sorted(map(repr, graph.nodes)) == sorted(map(repr, parse(dot).nodes))
    assert says(graph, "expect wrong edges")


@pytest.mark.parametrize("seed", range(10))
def test_the_replay_is_the_order_in_which_dot_paints(seed):
    rng = random.Random(seed)
    net = nets.Net()
    values = [net.leaf("w", 1)]
    for index in range(20):
        inputs = [values[-1], *rng.choices(values, k=rng.randrange(3))]
        values.append(net.op(f"Op{index}x", *rng.sample(inputs, len(inputs))))
    graph = net.finish(values[-1])
    order = TorchvizPicture(
        list(map(list, graph.inputs)), roots=[len(graph.nodes) - 2]
    ).paint_order()
    dot = listings.old_dot(graph)
    labels = listings.text_of(listings.painted(dot, "dot"))
    assert labels == listing_of(dot)
    assert [graph.nodes[index].op or "w" for index in order] == labels.replace("(1)", "").split()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options", [{}, {"show_attrs": True}, {"show_attrs": True, "show_saved": True}]
)
def test_live_torchviz(options):
    torch, torchviz = need_module("torch"), need_module("torchviz")
    nn = torch.nn
    model = nn.ModuleDict(
        {
            "stem": nn.Conv2d(3, 4, 3),
            "body": nn.Sequential(
                nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 1)
            ),
            "head": nn.Linear(4, 2),
        }
    )
    x = model["stem"](torch.zeros(2, 3, 6, 6)).tanh()
    x = model["body"](x) + x
    # The first output is a view, and the second is painted long before its turn.
    outputs = model["head"](x.flatten(2)[:, :, :4].clone()), x
    assert_exact(torchviz.make_dot(outputs, dict(model.named_parameters()), **options).source)


def exported(name):
    need_module("torch"), need_module("torchviz")
    first, second = (import_module(f"tests.readers.listing_cnns{end}") for end in ("", "_more"))
    return first.exported((first.MODELS | second.MODELS)[name])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("discriminator", "plain", "transposed", "input_gradient", "temporal"),
        *("global_skip_first", "layer_scale", "padded_shortcut", "three_branches", "autoencoder"),
        *("without_norms", "mixer", "flat_names", "nested_groups", "gated_dilations"),
    ],
)
def test_the_habits_of_real_networks_are_exact(name):
    assert not says(assert_exact(exported(name)), "expect wrong edges")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_skip_that_starts_an_activation_too_late_is_in_doubt():
    dot = exported("unnumbered_preactivation")
    graph = read(listing_of(dot))
    assert stated(graph) != stated(parse(dot))
    (caveat,) = (caveat for caveat in graph.caveats if "skip connection" in caveat)
    assert "may be wrong" in caveat
    assert all(f"(Add near blocks.{index}.second" in caveat for index in range(3))


def test_a_bias_stays_with_its_weight_behind_a_norm_without_parameters():
    net = listings.Cnn(bias=True)
    x = net.apply("NativeBatchNorm", net.convolve((None, 3), "a", 8))
    assert_exact(torchviz_dot(net.finish(net.convolve(net.apply("Relu", x), "b", 8)[0])))


def test_unusual_wiring_is_reported_with_its_place():
    net = listings.Cnn()
    x = net.unit((None, 3), "stem", 8)
    y = net.convolve(net.convolve(x, "block.a", 8), "block.b", 8)
    graph = assert_exact(torchviz_dot(net.classify(net.apply("Add", y, x))))
    assert says(graph, "unusual, and so may be wrong, at label 8 (Conv near block.b.weight)")


def test_the_tensors_that_a_python_function_saved():
    graph = read("Tanh\nConvNdBackward\n(8, 3, 3, 3)\n(8)\n(1, 8, 30, 30)\n(1, 8, 30, 30)")
    assert graph.kind_counts() == {"op": 2, "leaf": 2, "saved": 2}
    assert {graph.nodes[link.target].op for link in graph.links} == {"Tanh"}


def test_a_tie_is_reported_with_its_place():
    # The tensor can be the second operand of either product.
    graph = read("MulBackward0\nMulBackward0\nEmbeddingBackward\ntable.weight\n(9, 4)\nscale\n(4)")
    assert says(graph, "several graphs fit, so this one may be wrong at label 2 (Mul near scale)")


def test_shapes_that_contradict_each_other_are_reported():
    graph = read(MLP.replace("(2, 4)", "(2, 5)"))
    assert says(graph, "the guessed inputs do not fit label 2 (Linear near classifier.bias)")
    assert read(MLP).caveats == [
        "the text has no edges, so they are guessed from the order of its labels and may be wrong"
    ]


def test_labels_that_no_graph_explains_are_still_nodes():
    graph = read(MLP + "TanhBackward0\n")
    assert says(graph, "no graph was found that fits; this one differs at label 15 (Tanh)")
    assert graph.kind_counts()["op"] == 6


def test_the_search_stops_at_its_budget(monkeypatch):
    monkeypatch.setattr(recovery, "budget_for", lambda _: 20)
    graph = read(MLP)
    assert says(graph, "stopped at its limit")
    assert graph.kind_counts()["op"] == 5


@pytest.mark.parametrize("seed", range(15))
def test_shuffled_labels_keep_every_op(seed):
    rng = random.Random(seed)
    words = [
        *MLP.splitlines(),
        "AddBackward0",
        "CatBackward",
        "self\n(3)",
        "NoneType",
        "(1, 4, 20, 20)",
    ]
    text = "\n".join(["TanhBackward", *rng.choices(words, k=rng.randrange(12))])
    ops = [node for node in read(text).nodes if node.op and "Backward" in node.op]
    assert len(ops) == text.count("Backward")


@pytest.mark.parametrize(
    "text",
    [
        MLP.replace("\n", " "),
        MLP.replace("0\nA", "0A").replace("Grad\n", "Grad"),
        MLP.replace("\n", "\r\n\r\n"),
        MLP.replace("\n", "<br>"),
        MLP.replace("fi", "\ufb01").replace(", ", ",\u00a0"),
        "".join(f"# {line}\n" for line in MLP.splitlines()),
        f"Output\n{MLP}Add\nReply",
        f"Why is there a TBackward0 here?\nAddmmBackward0 has it too (2)\n{MLP}Thanks",
    ],
)
def test_pasted_text_gives_the_clean_result(text):
    assert parse(text) == read(MLP)


def test_other_lines_are_counted(caplog):
    with caplog.at_level(logging.INFO, "dotgrad"):
        read(f"My graph is\nthis one:\n{MLP}Comments")
    assert "skipped 3 lines" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "I see AddBackward0 and MulBackward0, then AccumulateGrad with shape (3, 4).\n" * 9,
        "AddBackward0\nis what a sum gives,\nand for a product you\nwill see\nMulBackward0\n" * 2,
        "tensor([1.], grad_fn=<AddBackward0>)\n" * 9,
        "Conv2d\n(1, 8, 4, 4)\nReLU\n(1, 8, 4, 4)\nLinear\n(1, 2)",
    ],
)
def test_prose_is_no_listing(text):
    assert not listing.recognises(Source(text.encode()))


def test_text_without_labels_is_an_error():
    with pytest.raises(dotgrad.DotgradError, match=r"no op was found .* a torchviz picture"):
        read("Dear diary")


def test_the_published_listing_is_exact_and_folds_like_its_dot():
    text, truth = (shared(f"samples/resnet18-listing.{end}") for end in ("txt", "truth.dot"))
    assert stated(dotgrad.read(text)) == dotgrad.read(truth)
    ours, theirs = (
        json.loads(cli("collapse", path, "-f", "json").stdout) for path in (text, truth)
    )
    assert ours["blocks"] == theirs["blocks"] != []


@pytest.mark.parametrize("name", ["resnet50", "unet"])
def test_real_architectures_are_exact(name):
    assert_exact(shared(f"graphs/{name}.dot").read_text(encoding="utf-8"))


def test_a_caveat_calls_an_old_relu_what_the_picture_does():
    text = "ThresholdBackward ThresholdBackward AddBackward ThresholdBackward AddmmBackward "
    caveats = " ".join(read(text + "a.bias (2) TBackward a.weight (2, 2)").caveats)
    assert "ReLU" in caveats
    assert "Threshold" not in caveats


@pytest.mark.parametrize(
    "op",
    [
        "torch::autograd::CopySlices",
        "torch::autograd::CppNode<vision::ops::ROIAlignFunction>",
        "torch::jit::(anonymous namespace)::DifferentiableGraphBackward",
        "struct torch::autograd::CopyBackwards",
        "CppFunction",
        "Identity",
    ],
)
@pytest.mark.parametrize("leaf", ["AccumulateGrad", "torch::autograd::AccumulateGrad"])
def test_the_names_of_ops_from_cpp(op, leaf):
    graph = parse(f"(2)\nReluBackward0\n{op}\nTanhBackward0\n{leaf}\nw\n(2)")
    assert [node.op for node in graph.nodes] == [None, "TanhBackward0", op, "ReluBackward0", None]
    assert graph.inputs == [(), (0,), (1,), (2,), (3,)]
