import io
import json
import random
import warnings
from collections import Counter

import pytest

import dotgrad
from dotgrad.model.facts import Facts
from dotgrad.model.graph import Scope
from tests.nets import parse
from tests.readers.wrappings import WRAPPINGS
from tests.support import need_module, shared

BRANCHING = """\
Backward code:
graph(%x.1 : Float(2, *, strides=[4, 1], requires_grad=1, device=cuda:0),
      %flag : bool):
  %2 : int = prim::Constant[value=2]() # /home/someone/net.py:7:4
  %y : Tensor, %z : Tensor? = prim::GradOf[name="aten::pow"](%x.1)
    block0():
      %5 : Tensor = prim::If(%flag)
        block0():
          %6 : Half(3) = aten::mul(%x.1, %2), scope: Net/Sequential[body]/ReLU[1] # C:\\a\\b.py:9:0
          -> (%6)
        block1():
          -> (%x.1)
      -> (%5, %2)
   = prim::Print(%y)
  return (%z)
"""


def ops_of(graph):
    return [node.op for node in graph.nodes if node.kind == "op"]


def test_nesting_types_scopes_and_positions_are_kept():
    graph = parse(BRANCHING)
    x, flag, constant, mul, _, grad_of, _, output = graph.nodes
    assert graph.title == "Backward code"
    assert graph.inputs == [(), (), (), (0, 2), (1, 3, 0), (0, 4, 2), (5,), (5,)]
    assert graph.scopes == {3: Scope(4, 0), 4: Scope(5, 0)}
    assert [edge.label for edge in graph.edges() if edge.target == 4] == [None, "block0", "block1"]
    assert graph.details[7, 0].result == 1
    assert (x.name, x.shape, x.dtype, x.device) == ("x", (2, None), "float32", "cuda:0")
    assert flag.attrs == (("type", "bool"),)
    assert (dict(constant.attrs)["value"], constant.source) == ("2", "net.py:7")
    assert (mul.module, mul.source, mul.dtype) == ("body.1", "b.py:9", "float16")
    assert graph.classes == {"": "Net", "body": "Sequential", "body.1": "ReLU"}
    assert dict(grad_of.attrs)["name"] == "aten::pow"
    assert (output.kind, output.name, graph.caveats) == ("output", "z", [])


@pytest.mark.parametrize("name", WRAPPINGS)
def test_wrapped_text_gives_the_same_graph(name):
    assert parse(WRAPPINGS[name](BRANCHING)) == parse(BRANCHING)


def test_the_brace_dialect_with_a_subgraph_and_stages():
    main, fused = dotgrad.read_all(
        io.StringIO(
            "graph(%1 : Double(2, 2!)\n-------- stage 1 --------\n%2 : Dynamic) {\n"
            "%3 : Double(2) = ^Scale(4)(%1), uses = [[%4.i0, %0.i1]];\n"
            "-------- stage 1 --------\n%4 : Dynamic = fusion_group_0(%3, %2)\nreturn (%4);\n}\n"
            "with fusion_group_0 = graph(%3 : Float()) {\n"
            "%4 : Float() = add[alpha={1}](%3, %3)\nreturn (%4);\n}"
        )
    )
    assert main.inputs == [(), (), (0,), (2, 1), (3,)]
    assert (main.nodes[0].name, main.nodes[0].shape, main.nodes[2].op) == ("%1", (2, 2), "Scale")
    assert [node.attrs for node in main.nodes[2:4]] == [(("args", "4"),), (("stage", "1"),)]
    assert "fusion_group_0" in main.caveats[0]
    assert (fused.title, fused.inputs) == ("fusion_group_0", [(), (0, 0), (1,)])


def test_a_node_may_span_lines_and_hold_anything_in_a_string():
    graph = parse(
        "graph():\n%a : Float(2, 2) = prim::Constant[value= 1 2\n 3 4 [ CPUFloatType{2,2} ]]()\n"
        '%s : str = prim::Constant[value="(] \\" # %a"]() # f.py:1:0\n'
        "%b : Tensor,\n%c : Tensor\n=\naten::f(%a,\n%s)\nreturn (%b,\n%c)"
    )
    assert graph.inputs == [(), (), (0, 1), (2,), (2,)]
    assert (graph.nodes[1].attrs[0][1], graph.nodes[1].source) == ('(] \\" # %a', "f.py:1")


def test_an_excerpt_says_what_it_lacks():
    graph = parse("%3 : Tensor = aten::add(%x, %x)\n...\n%9 : Tensor = aten::relu(%8)\n%10 : Fl")
    assert ops_of(graph) == ["aten::add", "aten::relu"]
    assert "stops before" in graph.caveats[0]
    assert "%x and %8" in graph.caveats[1]


@pytest.mark.parametrize("kept", range(4, 15))
def test_text_that_stops_anywhere_is_marked(kept):
    assert "stops before" in parse("\n".join(BRANCHING.split("\n")[:kept])).caveats[0]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("prim::If(%flag)", "prim::If(%flag", 7, "still open"),
        ("      -> (%5, %2)\n", "", 14, "inside a block"),
        ("    block0():\n      %5", "      %5", 12, "ends no block"),
    ],
)
def test_damage_is_refused_with_its_line(old, new, line, cause):
    with pytest.raises(dotgrad.DotgradError, match=cause) as caught:
        parse(BRANCHING.replace(old, new))
    assert caught.value.line == line


@pytest.mark.parametrize("limit", ["NESTING", "NODES", "EDGES", "LABEL"])
def test_limits_hold(limit, monkeypatch):
    monkeypatch.setenv(f"DOTGRAD_MAX_{limit}", "1")
    with pytest.raises(dotgrad.DotgradError, match=f"DOTGRAD_MAX_{limit}"):
        parse(BRANCHING)


def test_only_an_error_after_the_last_graph_ends_the_log():
    log = f"KeyError: 1\n{BRANCHING}{BRANCHING}Traceback:\nOSError: no '/home/me/a.pt' at 0x7f00\n"
    first, last = dotgrad.read_all(io.StringIO(log))
    assert (first.facts, last.facts) == (Facts(), Facts(error="OSError: no 'a.pt'"))
    assert parse(f"KeyError: 1\n{BRANCHING}").facts == Facts()


def random_body(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 3)):
        a, b, c = (rng.choice("xy") for _ in range(3))
        kind = rng.randrange(7 if depth < 3 else 4)
        if kind < 4:
            simple = [f"{a} = {b} * {c}", f"{a} = {b}.relu()", f"x, y = {a}.max(0)", f"print({a})"]
            lines.append(simple[kind])
            continue
        for head in (["for i in range(n):"], ["if n > 2:"], ["if n < 5:", "else:"])[kind - 4]:
            lines += [head, *(f"  {line}" for line in random_body(rng, depth + 1))]
    return lines


def as_torch_sees_it(block, makers, rows):
    """Each op in post-order, with the ops that it takes; `makers` maps values to rows."""
    for node in block.nodes():
        inputs = list(node.inputs())
        for inner in node.blocks():
            as_torch_sees_it(inner, makers, rows)
            inputs += inner.outputs()
        rows.append((node.kind(), [makers.get(value.debugName()) for value in inputs]))
        for result, value in enumerate(node.outputs()):
            makers[value.debugName()] = (len(rows) - 1, result)
    return rows


@pytest.mark.parametrize("seed", range(25))
def test_scripted_functions_read_as_torch_holds_them(seed):
    torch = need_module("torch")
    body = "".join(f"  {line}\n" for line in random_body(random.Random(seed), 0))
    live = torch.jit.CompilationUnit(f"def f(x, y, n: int):\n{body}  return x, y\n").f.graph
    graph = parse("\n".join(line.strip() for line in str(live).split("\n")))
    ops = [index for index, node in enumerate(graph.nodes) if node.kind == "op"]
    rows = {index: (graph.nodes[index].op, []) for index in ops}
    for edge in graph.edges():
        if edge.target in rows:
            maker = (ops.index(edge.source), edge.result) if edge.source in rows else None
            rows[edge.target][1].append(maker)
    assert list(rows.values()) == as_torch_sees_it(live, {}, [])
    assert graph.caveats == []


def test_a_traced_module_keeps_modules_and_shapes():
    torch = need_module("torch")
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.ReLU()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        live = torch.jit.trace(model, torch.zeros(1, 1, 5, 5)).inlined_graph
    graph = parse(str(live))
    assert ops_of(graph) == [node.kind() for node in live.nodes()]
    relu = next(node for node in graph.nodes if node.op == "aten::relu")
    assert (relu.module, relu.shape) == ("0.1", (1, 2, 3, 3))
    assert relu.source.startswith("functional.py:")


def test_the_double_backward_sample():
    graphs = dotgrad.read_all(shared("samples/torchscript-double-backward.txt"))
    assert [len(ops_of(graph)) for graph in graphs] == [7, 186, 17, 48] * 2
    assert [graph.title for graph in graphs] == ["Forward code", "Backward code"] * 4
    assert graphs[-1].facts.error == "RuntimeError: No grad accumulator for a saved leaf!"
    forward_ops = [
        dict(node.attrs)["name"] for node in graphs[1].nodes if node.op == "prim::GradOf"
    ]
    assert Counter(forward_ops) == {"aten::linear": 2, "aten::pow": 1}
    assert [len(graph.caveats) for graph in graphs] == [0, 1, 0, 0] * 2
    inferred = {graphs[1].nodes[edge.source].op for edge in graphs[1].edges() if edge.inferred}
    assert inferred == {"aten::_set_item"}


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("2017-stages", [12]),
        ("brace-fusion-group", [1, 3]),
        ("brace-if-blocks", [7]),
        ("brace-onnx-scopes", [3]),
        ("modern-colon-strides", [6]),
        ("modern-strides-windows", [6]),
    ],
)
def test_published_dumps(name, counts):
    graphs = dotgrad.read_all(shared(f"wild/torchscript/{name}.txt"))
    assert [len(ops_of(graph)) for graph in graphs] == counts
    assert not any("missing" in caveat for graph in graphs for caveat in graph.caveats)


def wiring(*lines):
    """For each node with inputs, its op and theirs. A `?` marks an inferred edge."""
    graph = parse("\n".join(["graph(%x : Tensor):", "%y : Tensor = aten::sin(%x)", *lines]))
    names = [(node.op or "::" + node.kind).partition("::")[2] for node in graph.nodes]
    found = {}
    for edge in graph.edges():
        found.setdefault(names[edge.target], []).append(names[edge.source] + "?" * edge.inferred)
    return found


def test_a_value_is_read_from_the_op_that_last_changed_it():
    assert wiring(
        "%1 : Tensor = aten::cos(%y)",
        "%2 : Tensor = aten::add_(%y, %1)",
        "%3 : Tensor = aten::relu_(%2)",
        "%4 : Tensor = aten::__and__(%y, %2)",
        "return (%y, %3)",
    ) == {
        "sin": ["value"],
        "cos": ["sin"],
        "add_": ["sin", "cos"],
        "relu_": ["add_"],
        "__and__": ["relu_?", "relu_?"],
        "output": ["relu_?", "relu_"],
    }


def test_a_write_through_a_view_or_to_a_list_counts():
    found = wiring(
        "%1 : Tensor = aten::select(%y)",
        "%2 : Tensor = aten::slice(%1)",
        "%3 : Tensor = aten::copy_(%2, %x)",
        "%4 : Tensor[] = prim::ListConstruct()",
        "%5 : Tensor[] = aten::append(%4, %y)",
        "return (%4)",
    )
    assert (found["append"], found["output"]) == (["ListConstruct", "copy_?"], ["append?"])


def test_an_earlier_view_follows_a_write_to_its_base_but_not_to_another_view():
    views = ["%a : Tensor = aten::select(%y)", "%b : Tensor = aten::slice(%y)"]
    for written, source in (("%y", "relu_?"), ("%a", "slice")):
        found = wiring(*views, f"%1 : Tensor = aten::relu_({written})", "return (%b)")
        assert found["output"] == [source]


def test_a_write_leaves_its_block_only_through_the_owner():
    found = wiring(
        "= prim::Loop(%x)",
        "block0():",
        "= prim::If(%x)",
        "block0():",
        "%1 : Tensor = aten::relu_(%y)",
        "%2 : Tensor = aten::cos(%x)",
        "%3 : Tensor = aten::neg_(%2)",
        "-> ()",
        "block1():",
        "%4 : Tensor = aten::tanh_(%y)",
        "-> ()",
        "-> ()",
        "return (%y)",
    )
    assert found["relu_"] == found["tanh_"] == ["sin"]
    assert found["If"] == ["value", "relu_?", "tanh_?"]
    assert (found["Loop"], found["output"]) == (["value", "If?"], ["Loop?"])


@pytest.mark.filterwarnings("ignore")
def test_the_calls_of_a_traced_module_have_their_class_and_path():
    torch = need_module("torch")
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))
    graph = parse(str(torch.jit.trace(model, torch.ones(1, 1, 2, 2)).graph))
    calls = [(node.module, node.op) for node in graph.nodes if node.module]
    assert calls == [(name, type(layer).__name__) for name, layer in model.named_children()]
    assert json.loads(dotgrad.render(dotgrad.collapse(graph), "json"))["blocks"] == []
