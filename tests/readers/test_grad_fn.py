import io
import random

import pytest

import dotgrad
from dotgrad.readers import grad_fn
from dotgrad.readers.source import Source
from tests.nets import parse
from tests.readers.wrappings import WRAPPINGS
from tests.support import need_module, shared

TREE = """\
<AddBackward0 object at 0x10>
  None
  <MulBackward0 object at 0x20>
    <AccumulateGrad object at 0x10>
    <AccumulateGrad object at 0x10>"""
TUPLES = """\
<AddBackward0 object at 0x10>
((<LogBackward0 object at 0x20>, 0), (<MulBackward0 object at 0x30>, 0))
((<AccumulateGrad object at 0x10>, 0),)
()"""


def expression(graph, index=None):
    """The graph below a node as nested calls, with each shared node written out."""
    index = graph.outputs[0] if index is None else index
    inputs = ", ".join(expression(graph, source) for source in graph.inputs[index])
    return f"{graph.nodes[index].op or 'AccumulateGrad'}({inputs})"


def children(fn):
    return [child for child, _ in fn.next_functions if child is not None]


def as_calls(fn):
    return f"{type(fn).__name__}({', '.join(map(as_calls, children(fn)))})"


def as_indented(fn, depth=0):
    return f"{' ' * depth}{fn}\n" + "".join(as_indented(child, depth + 1) for child in children(fn))


def as_box(fn, ids=None, prefix="", last=True):
    mark = "" if ids is None else f": {ids.setdefault(fn, len(ids) + 0xA000):05x}"
    text = f"{prefix}{'└── ' if last else '├── '}{type(fn).__name__}{mark}\n"
    below = children(fn)
    for at, child in enumerate(below, 1):
        text += as_box(child, ids, prefix + ("    " if last else "│   "), at == len(below))
    return text


def as_tuples(fn):
    return f"{fn.next_functions}\n" + "".join(map(as_tuples, children(fn)))


def as_session(fn):
    """Breadth first, which only the typed expressions can explain."""
    text, queue = f">>> y.grad_fn\n{fn}\n", [("y.grad_fn", fn)]
    for path, node in queue:
        pretty = str(node.next_functions).replace("), (", "),\n (").replace(" object", "")
        text += f">>> {path}.next_functions\n{pretty}\n"
        entries = enumerate(node.next_functions)
        queue += [(f"{path}.next_functions[{at}][0]", f) for at, (f, _) in entries if f]
    return text


def random_grad_fn(seed):
    torch = need_module("torch")
    rng = random.Random(seed)
    values = [torch.ones(2, 2, requires_grad=True) for _ in range(3)]
    for _ in range(7):
        a, b = values[-1], rng.choice(values)
        values.append(rng.choice([a + b, b * a, a.sin(), 2 * a, b @ a, torch.cat([a, b])[:2]]))
    return values[-1].grad_fn


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "printer", [as_calls, as_indented, as_box, as_session, lambda fn: f"{fn}\n{as_tuples(fn)}"]
)
def test_live_printouts_give_the_walked_tree(printer, seed):
    fn = random_grad_fn(seed)
    graph = parse(printer(fn))
    assert expression(graph) == as_calls(fn)
    assert graph.edge_count() == len(graph.nodes) - 1


@pytest.mark.parametrize("seed", range(12))
def test_stable_ids_restore_sharing(seed):
    fn, ids = random_grad_fn(seed), {}
    graph = parse(as_box(fn, ids))
    assert (expression(graph), len(graph.nodes)) == (as_calls(fn), len(ids))


@pytest.mark.parametrize(
    "below",
    [
        "├── AddBackward0: aaa\n└── AccumulateGrad: bbb",
        "├── SinBackward0: bbb\n└── AccumulateGrad: bbb",
        "├── AccumulateGrad: bbb  # 'a'\n└── AccumulateGrad: bbb  # 'b'",
        "├── AccumulateGrad: 140230001234\n└── AccumulateGrad: 140230001234",
    ],
)
def test_ids_that_cannot_be_trusted_merge_nothing(below):
    graph = parse(f"AddBackward0: aaa\n{below}")
    assert graph.inputs == [(), (), (0, 1)]


@pytest.mark.parametrize("name", WRAPPINGS)
@pytest.mark.parametrize("text", [TREE, TUPLES, "AddBackward0(None, AccumulateGrad())"])
def test_wrapped_text_gives_the_same_graph(text, name):
    assert parse(WRAPPINGS[name](text)) == parse(text)


def test_an_argument_without_a_gradient_keeps_its_slot():
    assert [edge.slot for edge in parse(TREE).edges()] == [0, 1, 1]


def test_only_what_is_guessed_is_inferred():
    graph = parse(TUPLES)
    assert [graph.nodes[edge.target].op for edge in graph.edges() if edge.inferred] == [
        "LogBackward0"
    ]
    assert "inputs of 1 op: MulBackward0" in graph.caveats[-1]
    assert not any(edge.inferred for edge in parse(as_session(random_grad_fn(0))).edges())


def test_a_tuple_goes_to_an_op_that_can_take_it():
    graph = parse(TUPLES.replace("0x10>, 0),)", "0x10>, 0), (None, 0))"))
    assert expression(graph) == "AddBackward0(LogBackward0(), MulBackward0(AccumulateGrad()))"


def test_a_flat_list_is_a_guess():
    names = ["MulBackward0", "SinBackward0", "AccumulateGrad", "AccumulateGrad"]
    graph = parse("\n".join(f"<{name} object at 0x10>" for name in names))
    assert expression(graph) == "MulBackward0(SinBackward0(AccumulateGrad()), AccumulateGrad())"
    assert all(edge.inferred for edge in graph.edges())


@pytest.mark.parametrize(
    "text",
    [
        "<SinBackward0 object at 0x1> <AccumulateGrad object at 0x2>",
        "<SinBackward0 object at 0x1> ((<AccumulateGrad object at 0x2>, 0),)",
        "tensor(2., grad_fn=<SinBackward0>)\n((<AccumulateGrad object at 0x2>, 0),)",
    ],
)
def test_an_op_may_share_its_line(text):
    assert expression(parse(text)) == "SinBackward0(AccumulateGrad())"


def test_two_printouts_are_two_graphs():
    for text in (TREE, TUPLES):
        assert dotgrad.read_all(io.StringIO(f"{text}\nand again\n{text}")) == [parse(text)] * 2


def test_lines_that_were_left_out_are_noted():
    assert "excerpt" in parse(TREE.replace("None", "...")).caveats[-1]


def test_depth_needs_no_recursion():
    assert len(parse("NegBackward0(" * 5000 + ")" * 5000).nodes) == 5000


@pytest.mark.parametrize(
    "text", ["x\n((<AddBackward0 object at 0x10>, 0), (<Mul", "x\nAddBackward0(MulBackward0("]
)
def test_text_that_is_cut_short_is_refused(text):
    with pytest.raises(dotgrad.DotgradError, match=r":2: .*(cut short|ends inside)"):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "AddmmBackward0\nAccumulateGrad\nfc.bias\n (10)\nTBackward0",
        "AddmmBackward0\n   AccumulateGrad\nfc.bias\n (10)",
        "- AddmmBackward0\n- AccumulateGrad\n- fc.bias\n- (10)",
        "tensor(1., grad_fn=<SumBackward0>)",
    ],
)
def test_other_text_is_left_to_other_readers(text):
    assert not grad_fn.recognises(Source(text.encode()))


@pytest.mark.parametrize(
    ("name", "ops", "leaves", "edges"),
    [
        ("box-tree-short-ids", 8, 4, 13),
        ("box-tree", 8, 6, 13),
        ("flat-reprs", 2, 1, 2),
        ("indented-tree-reused-addresses", 12, 7, 18),
        ("nested-call", 5, 3, 7),
        ("next-functions-captioned", 5, 2, 6),
        ("next-functions-chain", 3, 1, 3),
        ("next-functions-windows", 2, 1, 2),
    ],
)
def test_published_printouts(name, ops, leaves, edges):
    graph = dotgrad.read(shared(f"wild/grad-fn-text/{name}.txt"))
    assert (graph.kind_counts(), graph.edge_count()) == ({"op": ops, "leaf": leaves}, edges)


@pytest.mark.parametrize("caption", ["Graph: ", "loss.grad_fn=", "The tree is:\n", "Graph of y = "])
@pytest.mark.parametrize("printer", [as_indented, lambda fn: as_box(fn)[4:]])
def test_a_caption_before_the_root_loses_no_node(caption, printer):
    fn = random_grad_fn(1)
    assert expression(parse(caption + printer(fn))) == as_calls(fn)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("printer", [as_indented, as_box])
def test_lost_indentation_never_drops_a_node_silently(printer, seed):
    lines = printer(random_grad_fn(seed)).splitlines()
    for lost in (lines[1:], [line.lstrip() for line in lines], ["    " * 9 + lines[0], *lines[1:]]):
        try:
            graphs = dotgrad.read_all(io.StringIO("\n".join(lost)), format="grad-fn")
        except dotgrad.DotgradError as error:
            cause = error.cause
        else:
            is_whole = sum(len(graph.nodes) for graph in graphs) == len(lost)
            cause = None if is_whole else " ".join(graphs[0].caveats)
        assert cause is None or "indentation is lost" in cause or "left out" in cause


def test_a_node_that_is_only_mentioned_is_said_to_be_left_out():
    graph = parse(f"{TREE}\n\nAnd before that it was\n<SinBackward0 object at 0x10>")
    assert (len(graph.nodes), graph.caveats[-1][-22:]) == (4, "left out: SinBackward0")
