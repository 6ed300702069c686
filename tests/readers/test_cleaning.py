"""Any clean sample behind any prefix gives the clean sample's graphs."""

import io
import logging
import random
from dataclasses import replace

import pytest

import dotgrad
from tests.nets import residual_cnn, torchviz_dot
from tests.readers.samples import SAMPLES


def read_all(text):
    return dotgrad.read_all(io.BytesIO(text if isinstance(text, bytes) else text.encode()))


def random_prefix(rng):
    """A function from a line's number to its prefix, of fields that no list in dotgrad holds."""
    word = "".join(rng.choices("bcdfhjkvwxz", k=5))
    levels = ["INFO", "DEBUG", "WARNING"]
    stamps = [
        lambda n: f"2025-01-02T10:{n // 60:02}:{n % 60:02}.{rng.randrange(10**7):07}Z",
        lambda n: f"01/02/2025 10:{n // 60:02}:{n % 60:02}",
        lambda n: f"[Jan 31 23:59:{n // 9:02},{rng.randrange(1000):03}]",
        lambda n: rng.choice(levels),
        lambda n: f"{rng.choice(levels):8}",
        lambda n: f"[{rng.choice(levels)}|{word}.py:{rng.randrange(1, 2000)}]",
        lambda n: "[rank3]",
    ]
    others = [
        lambda n: f"{word}.py:{rng.randrange(1, 2000)}",
        lambda n: f"[{1.37 * n:9.3f}]",
        lambda n: f"{n:4}",
        lambda n: str(n + 95),
        lambda n: f"{word}-7",
        lambda n: f"{word}[4242]",
        lambda n: f"({word} job=12)",
        lambda n: f"<{word}>",
        lambda n: "0",
    ]
    fields = rng.sample(stamps, rng.randrange(3))
    fields += rng.sample(others, rng.randrange(not fields, 3))
    rng.shuffle(fields)
    between = rng.choice([" ", " - ", " | ", ": "])
    end = rng.choice([between, between, ": ", " >> ", "\t"])
    colour = rng.choice(["{}", "\x1b[36m{}\x1b[0m"])
    return lambda n: colour.format(between.join(field(n) for field in fields)) + end


def behind(prefix, text):
    return "".join(f"{prefix(n)}{line}\n" for n, line in enumerate(text.splitlines(), 1))


@pytest.mark.parametrize("name", SAMPLES)
def test_any_prefix_gives_the_same_graphs(name):
    expected = read_all(SAMPLES[name])
    for seed in range(40):
        text = behind(random_prefix(random.Random(f"{name}{seed}")), SAMPLES[name])
        assert read_all(text) == expected, text


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("label", ["[rank{}]: ", "{}: ", "[1,{}]<stdout>:", "12:00:01 job-{} | "])
def test_the_lines_of_each_worker_are_a_graph_of_their_own(name, label):
    rng = random.Random(name)
    waiting = {worker: SAMPLES[name].splitlines()[::-1] for worker in range(3)}
    text = ""
    while unfinished := [worker for worker, lines in waiting.items() if lines]:
        worker = rng.choice(unfinished)
        text += f"{label.format(worker)}{waiting[worker].pop()}\n"
    graphs = read_all(text)
    untitled = [replace(graph, title=None) for graph in graphs]
    assert untitled == [replace(graph, title=None) for graph in read_all(SAMPLES[name])] * 3
    assert len({graph.title for graph in graphs}) == len(graphs)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: f"Here it is.\n\n```text\n{text}\n```\nAny idea?",
        lambda text: "Hello,\n\n" + behind(lambda n: "> ", text) + "\nIt looks fine to me.\n",
        lambda text: f"2025-01-02 10:00:01,123 - train - INFO - {text}",
        lambda text: (
            "Loading the data.\n" * 99 + behind(lambda n: "INFO:train.loop:", text) + "done\n"
        ),
        lambda text: behind(lambda n: "10:00:01 ", "a\nb\n" + behind(lambda n: "0: ", text)),
        lambda text: behind(lambda n: "2025-01-02T10:00:01Z ", text)[21:],
        lambda text: behind(lambda n: f"10:00:01 - {['a.b', 'main'][n % 2]} - INFO - ", text),
    ],
    ids=["fence", "reply", "one message", "among others", "stacked", "cut", "two loggers"],
)
def test_a_prefix_before_only_some_lines(name, wrap):
    assert read_all(wrap(SAMPLES[name])) == read_all(SAMPLES[name])


@pytest.mark.parametrize("prefix", ["", "0: ", "10:00:01 - INFO - main - "])
@pytest.mark.parametrize("names", [["2", "1", "0"], ["fc2", "fc1"], ["conv1"]])
def test_the_names_in_records_are_no_prefix(prefix, names):
    text = "".join(f"{prefix}{name} | grad_output norm: 0.5\n" for name in names * 2)
    assert [graph.facts.records for graph in read_all(text)] == [tuple(names[::-1])] * 2


def test_labels_that_look_like_a_log_stay():
    label = "a\n10:00:01 INFO b\n10:00:02 INFO c\n> d"
    (graph,) = read_all(f'digraph {{\n1 [label="{label}"]\n}}')
    assert graph.nodes[0].op == label


def test_what_was_removed_is_said(caplog):
    with caplog.at_level(logging.INFO, "dotgrad"):
        read_all("".join(f"\x1b[1m[rank{n % 2}]:\x1b[0m fc | grad_out norm: 1\n" for n in range(2)))
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "removed colour codes",
        "removed a prefix like `[rank0]: ` from 2 lines",
        "separated the lines of rank 0 and rank 1",
    ]


def test_an_error_has_the_line_of_the_file_and_names_the_prefix():
    text = "0: digraph {\n1: digraph {\n0: a -> b\n1: a -> -> b\n0: }\n1: }"
    with pytest.raises(dotgrad.DotgradError, match=r"lines of worker 1 .* like `0: `") as error:
        read_all(text)
    assert error.value.line == 4


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_gives_the_same_text(encoding):
    (graph,) = read_all('digraph { a [label="3×4 café €"] }'.encode(encoding))
    assert graph.nodes[0].op == "3×4 café €"


def test_a_stray_byte_spoils_no_other_character():
    (graph,) = read_all(b"\x81\xff\n" + "digraph { 卷积 }".encode())
    assert graph.nodes[0].op == "卷积"


def test_a_long_file_behind_a_prefix():
    graph = residual_cnn([2, 2])
    assert read_all(behind(lambda n: f"{n}\t", torchviz_dot(graph))) == [graph]


@pytest.mark.parametrize("annotation", ["", ': "f32[2]"'])
def test_names_that_count_up_in_code_are_no_prefix(annotation):
    body = "".join(f"x{n + 1}{annotation} = x{n}.sin();  x{n} = None\n" for n in range(9))
    (graph,) = read_all(f"def forward(self, x0):\n{body}return x9")
    assert graph.kind_counts()["op"] == 9
