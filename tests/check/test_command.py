"""`check` on files and hand-built graphs. None of this needs torch."""

import io
import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.facts import Facts
from dotgrad.model.node import Gradient, Node
from tests.nets import Net, legacy_hook_log, parse, residual_cnn, torchviz_dot
from tests.support import CORPUS, cli, shared


def log(*norms):
    """One backward pass of a full hook, last layer first."""
    lines = (f"fc{len(norms) - at} | grad_output norm: {norm}" for at, norm in enumerate(norms))
    return "\n".join(lines) + "\n"


def checked(text, *options):
    result = cli("check", "-", "-f", "json", *options, stdin=text)
    return result.exit_code, json.loads(result.stdout)


def places(data):
    return [(finding["rule"], finding["where"]) for finding in data["findings"]]


def with_idle(**statuses):
    """A small network, and beside it parameters whose names have `_` for dots."""
    net = Net()
    result = net.linear(None, "body.0")
    for name, status in statuses.items():
        name = name.replace("_", ".")
        net.builder.add(Node("leaf", name=name, shape=(3,), role="parameter", status=status))
    return dotgrad.render(net.finish(result), "dot")


def test_a_healthy_log_has_no_findings():
    assert checked(log(0.5, 0.1, 0.02, 0.004))[0] == 0


@pytest.mark.parametrize(
    ("norms", "rule", "where"),
    [
        ((0.1, 1e-3, 1e-5, 5e-8, 1e-9), "vanishing", "fc2"),
        ((3e-12, 2e-12, 1e-12), "vanishing", "fc3"),
        ((0.5, 20, 800, 3e4, 1e6), "exploding", "fc2"),
        ((0.5, 0.4, 0.0, 0.0), "zero", "fc3"),
        ((0.5, 0.4, "nan", "nan"), "non-finite", "fc2"),
    ],
)
def test_faults_in_a_log(norms, rule, where):
    code, data = checked(log(*norms))
    assert (code, places(data)) == (1, [(rule, where)])


def test_a_steady_fall_is_not_blamed_on_its_first_layer():
    (finding,) = checked(log(0.41, 2.7e-4, 8.8e-8, 3.1e-12))[1]["findings"]
    assert "from 4.1e-01 at fc4 to 3.1e-12 at fc1" in finding["text"]


def test_thresholds_are_adjustable():
    falling, rising = log(1.0, 0.05, 0.002), log(1.0, 9.0, 80.0)
    assert checked(falling)[0] == checked(rising)[0] == 0
    assert places(checked(falling, "--vanishing", 0.01)[1])[0][0] == "vanishing"
    assert places(checked(rising, "--exploding", 50)[1])[0][0] == "exploding"


def test_every_step_of_a_log_is_checked_and_its_error_is_found():
    steps = [log(0.5, 0.1), log(0.5, 0.1), log(0.5, "nan"), log(0.5, "nan")]
    text = "".join(f"step {number}\n{step}" for number, step in enumerate(steps))
    _, data = checked(text + "RuntimeError: out of patience\n")
    assert places(data) == [
        ("backward-failed", "graph #4, the end of the log"),
        ("non-finite", "graph #3, fc1"),
    ]
    assert data["findings"][1]["nodes"] == []


def test_a_legacy_hook():
    text = (
        "Linear(in_features=6, out_features=2, bias=True)\n"
        "grad_input size: torch.Size([2])\ngrad_output size: torch.Size([5, 2])\n"
    )
    _, data = checked(text)
    assert [rule for rule, _ in places(data)] == ["legacy-hook"]
    assert "vanishing" in [skip["rule"] for skip in data["skipped"]]


def test_what_was_not_looked_at_is_said():
    result = cli("check", "-", stdin=torchviz_dot(residual_cnn((1, 1))))
    assert result.exit_code == 0
    assert "11 rules could not run" in result.stdout
    assert "clean" not in result.stdout
    _, data = checked((CORPUS / "unet.dot").read_text(encoding="utf-8"))
    skipped = {skip["rule"] for skip in data["skipped"]}
    assert skipped == {
        "backward-failed",
        "non-finite",
        "zero",
        "exploding",
        "vanishing",
        "batch-mixing",
    }


def test_double_softmax_in_a_torchviz_file():
    net = Net()
    scores = net.op("View", net.op("Softmax", net.linear(None, "fc")))
    graph = net.finish(net.op("NllLoss", net.op("LogSoftmax", scores)))
    assert places(checked(torchviz_dot(graph))[1]) == [("double-softmax", "Softmax")]


def test_an_output_alone_has_no_graph():
    _, data = checked('digraph {\n\t140 [label="\n (1, 10)" fillcolor=darkolivegreen1]\n}')
    assert [(one["rule"], one["severity"]) for one in data["findings"]] == [("no-graph", "error")]


IDLE = with_idle(
    stem_weight="frozen",
    aux_0_weight="unused",
    aux_0_bias="unused",
    aux_1_weight="unused",
    body_0_extra="unused",
    body_1_extra="unused",
    body_1_weight="hidden",
)


def test_one_finding_for_each_cause_and_the_worst_first():
    assert places(checked(IDLE)[1]) == [
        ("unused", "aux"),
        ("unused", "body.0–1.extra"),
        ("frozen", "stem"),
    ]


@pytest.mark.parametrize(
    ("options", "code", "left"),
    [
        (["--fail-on", "error"], 0, 3),
        (["--ignore", "unused"], 0, 1),
        (["--ignore", "unused", "--fail-on", "info"], 1, 1),
        (["--ignore", "unused:aux"], 1, 2),
        (["--ignore", "unused:aux.*", "--ignore", "unused:body.*.extra"], 0, 1),
        (["--ignore", "unused:aux.0"], 1, 3),
        (["--ignore", "frozen:aux"], 1, 3),
    ],
)
def test_ignore_and_fail_on(options, code, left):
    found, data = checked(IDLE, *options)
    assert (found, len(data["findings"])) == (code, left)


@pytest.mark.parametrize(
    "options", [["--ignore", "typo"], ["--vanishing", "2"], ["--exploding", "nan"]]
)
def test_bad_options_are_trouble(options):
    result = cli("check", "-", *options, stdin=IDLE)
    assert result.exit_code == 2
    assert "bug" not in result.stderr


def test_names_stay_text():
    text = with_idle(**{"<b>\x1b[31m*x*_weight": "unused"})
    assert "\x1b" not in cli("check", "-", stdin=text).stdout
    markdown = cli("check", "-", "-f", "markdown", stdin=text).stdout
    assert "&lt;b&gt;" in markdown
    assert "*x*" not in markdown.partition("<details>")[0]


def test_the_figure_carries_the_findings():
    result = dotgrad.check(parse(IDLE))
    assert result.figure.findings == result.findings != []
    assert b"! unused" in dotgrad.render(result, "dot")


def test_torch_is_not_imported():
    code = "import dotgrad, sys; dotgrad.check(dotgrad.read(sys.argv[1])); print([*sys.modules])"
    modules = subprocess.check_output([sys.executable, "-c", code, CORPUS / "unet.dot"], text=True)
    assert "'torch'" not in modules
    assert "'dotgrad.transforms.check'" in modules


def random_graph(rng):
    """Any wiring, cycles too, with any numbers: a stored file may come from anywhere."""
    builder, count = GraphBuilder(), rng.randint(1, 14)
    sizes = [None, 0.0, 5e-324, 1e-30, 1e-9, 1.0, 1.0, 1e9, 1e308, -1.0]
    for _ in range(count):
        kind = rng.choice(["op", "op", "op", "leaf", "leaf", "output", "value"])
        shape = rng.choice([None, (), (0,), (3, 4), (None, 2)])
        grad = Gradient(rng.choice(sizes), shape, rng.random() > 0.1, rng.choice(sizes))
        op = rng.choice(["Mul", "T", "Softmax", "LogSoftmax", "Addmm"]) if kind == "op" else None
        name = rng.choice([None, "", ".", "a.1.bias", "a.2.bias"])
        status = rng.choice([None, None, None, "unused", "detached", "frozen"])
        builder.add(Node(kind, op, name, shape, grad=rng.choice([grad, grad, None]), status=status))
    for _ in range(rng.randint(0, 2 * count)):
        builder.connect(rng.randrange(count), rng.randrange(count))
    keys = ["error", "error_at", "non_finite_from", "records", "legacy_hook", "cotangent"]
    facts = {key: rng.choice([" ", "2", "99 x"]) for key in rng.sample(keys, 2)}
    return replace(builder.build(keep_order=True), facts=Facts.from_strings(facts, count))


def test_any_graph_can_be_checked():
    rng, rules = random.Random(0), set()
    for _ in range(3000):
        graph = random_graph(rng)
        for finding in dotgrad.check(graph).findings:
            assert all(0 <= node < len(graph.nodes) for node in finding.nodes)
            rules.add(finding.rule)
    assert len(rules) == 11


def test_the_log_of_a_saturated_softmax():
    _, data = checked(shared("samples/hook-log-cnn3d.txt").read_bytes())
    assert [rule for rule, _ in places(data)] == ["vanishing", "legacy-hook"]
    text = data["findings"][0]["text"]
    for part in (
        "already 1.3e-10",
        "through the final Softmax",
        "further 43×",
        "saturated Softmax",
    ):
        assert part in text


def test_the_error_that_ends_a_torchscript_log():
    code, data = checked(shared("samples/torchscript-double-backward.txt").read_bytes())
    assert code == 1
    assert "No grad accumulator" in data["findings"][0]["text"]


def test_a_hook_logs_findings_point_at_the_layers_that_they_concern():
    graph = dotgrad.read(io.StringIO(legacy_hook_log()))
    found = {finding.rule: finding for finding in dotgrad.check(graph).findings}
    ops = {rule: [graph.nodes[node].op for node in found[rule].nodes] for rule in found}
    assert ops == {
        "vanishing": ["Softmax", "Conv2d", "Linear"],
        "legacy-hook": ["Softmax"],
    }
    assert "to the Dropout in Sequential_1.1," in found["vanishing"].text
