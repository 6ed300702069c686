import io
import random

import pytest

import dotgrad
from tests.nets import parse
from tests.readers.wrappings import WRAPPINGS
from tests.support import need_module, shared

MODEL = """\
Net(
  (stem): Conv2d(3, 8, kernel_size=(3, 3))
  (blocks): ModuleList(
    (0-1): 2 x Block(
      (act): ReLU(inplace=True)
      (skip): Sequential()
    )
  )
)"""


def layers_of(graph):
    return [(node.module, node.op) for node in graph.nodes]


def test_a_model_is_an_inferred_chain_of_its_layers():
    graph = parse(MODEL)
    assert layers_of(graph) == [
        ("stem", "Conv2d"),
        ("blocks.0.act", "ReLU"),
        ("blocks.1.act", "ReLU"),
    ]
    assert graph.nodes[0].attrs == (("args", "3, 8"), ("kernel_size", "(3, 3)"))
    assert [edge[:2] for edge in graph.edges() if edge.inferred] == [(0, 1), (1, 2)]
    assert (graph.title, graph.classes["blocks.1"], graph.outputs) == ("Net", "Block", [2])


@pytest.mark.parametrize("wrap", [*WRAPPINGS.values(), lambda text: " ".join(text.split())])
def test_wrapped_text_gives_the_same_graph(wrap):
    assert parse(wrap(MODEL)) == parse(MODEL)


def random_module(rng, nn, depth=0):
    if depth == 3 or (depth and rng.random() < 0.5):
        makers = [nn.ReLU, lambda: nn.Linear(2, 3), lambda: nn.Conv2d(1, 2, 3), nn.Flatten]
        return rng.choice([*makers, lambda: nn.MultiheadAttention(2, 1), lambda: nn.GRU(2, 2)])()
    seeds = [rng.randrange(2) + depth for _ in range(rng.randint(1, 4))]
    inner = [random_module(random.Random(seed * rng.randrange(9)), nn, depth + 1) for seed in seeds]
    named = nn.ModuleDict({f"part_{at}": module for at, module in enumerate(inner)})
    return rng.choice([nn.Sequential(*inner), nn.ModuleList(inner), named])


@pytest.mark.parametrize("seed", range(25))
def test_live_models_give_their_named_modules(seed):
    nn = need_module("torch").nn
    model = random_module(random.Random(seed), nn)
    everything = {name: type(module).__name__ for name, module in model.named_modules()}
    containers = ("Sequential", "ModuleList", "ModuleDict")
    graph = parse(str(model))
    assert layers_of(graph) == [item for item in everything.items() if item[1] not in containers]
    assert graph.classes == everything


def test_parameter_lists_are_no_layers():
    torch = need_module("torch")
    weights = torch.nn.ParameterList([torch.zeros(2), torch.zeros(3, 3)])
    model = torch.nn.ModuleDict({"weights": weights, "act": torch.nn.Tanh()})
    assert layers_of(parse(str(model))) == [("act", "Tanh")]


@pytest.mark.parametrize("separator", [", ", ",\n ", "\n"])
def test_a_list_of_layers_among_source_code(separator):
    layers = separator.join(["Linear (4 -> 2)", "Swish()", "Dropout(p=0.5)"])
    graph = parse(
        f"net = nn.Sequential(nn.ReLU(), nn.Tanh())\nI get (sadly):\n[{layers}]\nModel(1)"
    )
    assert layers_of(graph) == [("0", "Linear"), ("1", "Swish"), ("2", "Dropout")]


def test_source_code_alone_is_no_graph():
    with pytest.raises(dotgrad.DotgradError, match="no graph was recognised"):
        parse("class Net(Module):\n  self.a = Linear(2, 3)\n  self.b = nn.ReLU()\n")


def test_two_models_are_two_graphs():
    assert dotgrad.read_all(io.StringIO(f"{MODEL}\n{MODEL}")) == [parse(MODEL)] * 2


@pytest.mark.parametrize(
    "text", ["Net(\n(a): ReLU()\n", "(a): ReLU()\n)", "Net(\n(a): ReLU()\n  ...\n)"]
)
def test_an_excerpt_says_so(text):
    graph = parse(text)
    assert layers_of(graph) == [("a", "ReLU")]
    assert "excerpt" in graph.caveats[-1]


@pytest.mark.parametrize("start", ["model = Net(", "my_net(", "Got (see below)\nprint(Net("])
def test_whatever_precedes_the_first_layer(start):
    assert layers_of(parse(MODEL.replace("Net(", start))) == layers_of(parse(MODEL))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("A(" + "(0-999): 1000 x B(" * 4 + ")" * 5, "NODES"),
        ("A(" + "(0-999): 1000 x B(" * 4, "NODES"),
        ("A(" + "(a): B(" * 200 + ")" * 201, "NESTING"),
    ],
)
def test_limits_hold_before_anything_is_built(text, limit):
    with pytest.raises(dotgrad.DotgradError, match=limit):
        parse(text)


def test_the_question_sample():
    graph = dotgrad.read(shared("samples/input-gradient-question.txt"))
    expected = ["Conv2d", "ReLU", "MaxPool2d"] * 3 + ["Flatten", "ReLU", "Linear"]
    assert [node.op for node in graph.nodes] == expected


def test_a_dotted_class_name_is_one_class():
    graph = parse(
        "peft.Net(\n  (a): lora.Linear(\n    (base): Linear(in_features=4, out_features=4)\n  )\n"
        "  (b): bnb.nn.Linear8bit(in_features=4)\n)"
    )
    assert [node.module for node in graph.nodes] == ["a.base", "b"]
    assert graph.classes == {"": "Net", "a": "Linear", "a.base": "Linear", "b": "Linear8bit"}
