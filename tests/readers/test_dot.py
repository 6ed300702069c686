"""The grammar of DOT, against Graphviz's own counts."""

import csv
import gzip
import io
import random

import pytest

import dotgrad
from dotgrad.readers import dot
from dotgrad.readers.source import Source
from tests.nets import parse, residual_cnn, torchviz_dot
from tests.support import graphviz, shared

CLEAN = torchviz_dot(residual_cnn([2]))


def counts(text):
    diagram = dot.parse(text)[0]
    return len(diagram.ids), len(diagram.tails)


def graphviz_counts(text):
    return tuple(map(int, graphviz(text, "-n", "-e", program="gc").split()[:2]))


@pytest.mark.parametrize(
    "text",
    [
        "digraph { a -> b -> c; a -> b }",
        "strict digraph { a -> b; a -> b; b -> a; a -> a }",
        "strict graph { a -- b; b -- a }",
        "digraph { {a b} -> {c d} -> e }",
        "digraph { subgraph s { a b } x -> subgraph s { c } }",
        "digraph { a, b -> c, d }",
        'digraph { a:p:n -> b:"q"; "a" -> "b" }',
        'digraph { "a" + "b" -> ab; "long\\\nname" -> longname }',
        "digraph { a -> b [key=1]; a -> b [key=1]; a -> b [key=2] }",
        "DiGraph G { NODE [shape=box] Edge [color=red] nodes -> edges; rankdir=LR }",
        "digraph { a [label=<<b>x -&gt; y</b>>] [color=red]; <a> -> b }",
        "/* c */ digraph { // a -> b\n# 1 x\n c /* -> d */ -> e }",
        "digraph { -1.5 -> .5 -> 1. -> é -> 名 }",
        'digraph { a [label="]"] b }',
        "digraph { a\n->\nb\n[label=x] }",
        "digraph {}",
    ],
)
def test_counts_equal_graphviz(text):
    assert counts(text) == graphviz_counts(text)


def random_statements(rng, operator, depth=0):
    def end():
        if depth < 2 and rng.random() < 0.2:
            name = rng.choice(["", "subgraph ", "subgraph s ", "subgraph cluster_a "])
            return f"{name}{{ {random_statements(rng, operator, depth + 1)} }}"
        return rng.choice(["a", "b", '"a"', "17", "node1", '"x y"', "c:p", "é", '"q\\""', "2.5"])

    lists = ["", "", " [label=x]", ' [label="a]b", color=red]', " [label=<<i>y</i>>]", " []"]
    statements = [
        f" {operator} ".join(end() for _ in range(rng.choice([1, 2, 2, 3]))) + rng.choice(lists)
        for _ in range(rng.randrange(6))
    ]
    return "".join(each + rng.choice([";", "\n", " ; ", " // c\n"]) for each in statements)


def test_random_graphs_count_as_in_graphviz():
    rng = random.Random(0)
    headers = [("digraph", "->"), ("strict digraph", "->"), ("graph", "--"), ("strict graph", "--")]
    texts = [f"{head} {{{random_statements(rng, op)}}}" for head, op in headers * 50]
    lines = graphviz("\n".join(texts), "-n", "-e", program="gc").splitlines()
    assert list(map(counts, texts)) == [tuple(map(int, line.split()[:2])) for line in lines[:-1]]


def test_published_grammar_samples():
    with shared("dot-grammar/COUNTS.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    for row in rows:
        path = shared(f"dot-grammar/{row['file']}")
        diagram = dot.parse(Source(path.read_bytes()).text)[0]
        expected = row["file"], int(row["nodes"]), int(row["edges"])
        assert (row["file"], len(diagram.nodes), len(diagram.tails)) == expected
        graph = dotgrad.read_all(path)[0]
        assert parse(dotgrad.render(graph, "dot")) == graph
        dotgrad.render(dotgrad.collapse(graph), "dot")


def test_defaults_hold_from_their_statement_to_the_end_of_their_subgraph():
    text = "digraph { a; node [label=x]; b; { node [label=y]; c; a }; d; b [label=z] }"
    assert [node.get("label") for node in dot.parse(text)[0].nodes] == [None, "z", "y", "x"]


def test_generic_graph_keeps_labels_clusters_and_cycles():
    graph = parse(
        'graph { subgraph cluster_0 { label=in; subgraph cluster_1 { T [label="\\N\\nb"] } }'
        "T -- y [label=e]; y -- T }"
    )
    assert {(node.op, node.module) for node in graph.nodes} == {
        ("T\nb", "in.cluster_1"),
        ("y", None),
    }
    assert sorted(edge.label or "" for edge in graph.edges()) == ["", "e"]
    assert not graph.directed
    assert b"Transpose" not in dotgrad.render(graph, "text")


def test_several_graphs(tmp_path, caplog):
    path = tmp_path / "two.dot"
    path.write_text("digraph { a }\nsome words\ndigraph { a -> b }")
    assert [len(graph.nodes) for graph in dotgrad.read_all(path)] == [1, 2]
    assert len(dotgrad.read(f"{path}#2").nodes) == 2
    assert len(dotgrad.read(path).nodes) == 1
    assert "holds 2 graphs" in caplog.text
    with pytest.raises(dotgrad.DotgradError, match="no graph #3"):
        dotgrad.read(f"{path}#3")


SAVED_AS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "fence": f"My graph {{is}} this:\n```dot\n{CLEAN}```\nThanks, a -> b!",
    "web page": f"Expand file tree\n/\n1\n2\n{CLEAN.replace(chr(9), '')}Footer",
    "quoted": "".join(f"> {line}\n" for line in CLEAN.splitlines()),
    "commented": "".join(f"# {line}\n" for line in CLEAN.splitlines()),
    "numbered": "".join(f"{n:4}\t{line}\n" for n, line in enumerate(CLEAN.splitlines(), 1)),
    "no-break spaces": CLEAN.replace("\t", "\xa0\xa0").replace(" -> ", "\xa0->\xa0"),
    "curled quotes": CLEAN.replace('="', "=“").replace('"', "”"),
    "highlighted": CLEAN.replace("->", "\x1b[1;32m->\x1b[0m"),
    "one line": CLEAN.replace("\n (", "\\n (").replace("\n", " "),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_any_way_of_saving_gives_the_same_graph(way):
    assert parse(SAVED_AS[way]) == residual_cnn([2])


def test_latin_1():
    assert parse("digraph { café }".encode("latin-1")).nodes[0].op == "café"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("digraph {\na -> b\n", 2, "cut short"),
        ('digraph {\na [label="x\n\n}', 2, "never closed"),
        ("digraph {\na ->\n}", 3, "expected a node after `->`"),
        ("digraph {\n\na -- b }", 3, "written `->`"),
        ("digraph {\na [label=<<b>x]\n}", 2, "never closed"),
        ("digraph {\n/* a\n}", 2, "never closed"),
        ("digraph {\na -&gt; b }", 2, "raw file"),
        ("digraph {\na }\nb -> c\n}", 3, "stray brace"),
        ("digraph {\na [label=] }", 2, "a value for `label`"),
    ],
)
def test_malformed_input_names_line_and_cause(text, line, cause):
    with pytest.raises(dotgrad.DotgradError, match=cause) as error:
        parse(text)
    assert error.value.line == line


def test_every_truncation_is_refused():
    for end in range(len("digraph {"), len(CLEAN) - 2, 7):
        with pytest.raises(dotgrad.DotgradError):
            dotgrad.read(io.StringIO(CLEAN[:end]))
