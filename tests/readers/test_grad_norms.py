import csv
import io
import json
import re

import pytest

import dotgrad
from tests.nets import parse
from tests.support import need_module

torch = need_module("torch")


def norms(depth=3, gain=1.0):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 8) for _ in range(depth)]
    for layer in layers:
        layer.weight.data *= gain
    model = torch.nn.Sequential(*layers)
    model(torch.randn(4, 8)).backward(torch.randn(4, 8))
    return {name: each.grad.norm() for name, each in model.named_parameters()}


def rows(template, values):
    lines = (template.format(name=name, norm=norm, x=norm.item()) for name, norm in values.items())
    return "\n".join(lines) + "\n"


def read_norms(graph):
    return {node.name: node.grad.norm for node in graph.nodes if node.kind == "leaf"}


@pytest.mark.parametrize(
    ("heading", "template"),
    [
        ("", "{name}: grad_norm={x:.4e}"),
        ("", "{name} grad norm: {norm!r}"),
        ("", "Layer: {name} | Gradient Norm: {x}"),
        ("", "Gradient norm for {name}: {x}"),
        ("", "grad_norm/{name} {x}"),
        ("", "{name:20} shape=(8, 8) weight_norm=1.50 grad_norm={x} lr=0.1"),
        ("", "Parameter: {name}, grad.norm() = {x}, total grad norm: 9"),
        ("", "'grad_2.0_norm/{name}_step': {norm!r},"),
        ("Gradient norms:\n", "  {name}: {x}"),
        ("name,weight_norm,grad_norm\n", "{name},1.5,{x}"),
        ("| parameter | grad norm |\n|---|---|\n", "| {name} | {x} |"),
    ],
)
def test_the_usual_spellings(heading, template):
    values = norms()
    graph = parse(heading + rows(template, values))
    expected = {name: norm.item() for name, norm in values.items()}
    assert read_norms(graph) == pytest.approx(expected, abs=1e-3)
    assert graph.facts.records == ("0", "1", "2")


@pytest.mark.parametrize(
    ("gain", "rules"), [(1, []), (0.01, ["vanishing"]), (1e20, ["non-finite"])]
)
@pytest.mark.parametrize("order", [list, reversed])
def test_check_judges_the_norms_in_either_order(gain, rules, order):
    values = dict(order(norms(6, gain).items()))
    findings = dotgrad.check(parse(rows("{name}: grad_norm={x}", values))).findings
    assert [finding.rule for finding in findings] == rules


@pytest.mark.parametrize(
    ("between", "titles"),
    [("Epoch 1, step {}\n", "epoch 1, step {}"), ("loss 0.{} grad_norm 3\n", "backward pass {}")],
)
def test_each_step_is_a_graph(between, titles):
    text = "".join(between.format(n) + rows("{name} grad_norm {x}", norms()) for n in (1, 2))
    graphs = dotgrad.read_all(io.StringIO(text))
    assert [graph.title for graph in graphs] == [titles.format(n) for n in (1, 2)]
    assert [len(read_norms(graph)) for graph in graphs] == [6, 6]


def test_a_gradient_of_none_is_said():
    graph = parse("a.weight: grad_norm=None\nb.weight: grad_norm=1")
    assert graph.caveats[-1].endswith("None: a.weight")


def test_a_decimal_comma_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="decimal point") as error:
        parse("a.weight: grad_norm=1\nb.weight: grad_norm=0,25")
    assert error.value.line == 2


@pytest.mark.parametrize(
    "text",
    [
        "{'loss': 2.1, 'grad_norm': 1.5, 'epoch': 0.1}\n" * 3,
        "step 1 | loss: 2.5 | grad norm: 0.5\nstep 2 | loss: 2.4 | grad norm: 0.4",
        "Weight norms:\nfc1.weight: 0.5\nfc2.weight: 0.4",
    ],
)
def test_other_norms_are_not_read(text):
    with pytest.raises(dotgrad.DotgradError, match="no graph was recognised"):
        parse(text)


STEPS = {10: {"stem.weight": 0.5, "stem.bias": 2e-07, "head.weight": 3.0}}
STEPS[20] = {name: norm / 2 for name, norm in STEPS[10].items()}


def table(heading, cells, separator=",", **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, **options).writerows([heading, *cells])
    return stream.getvalue()


def wide(caption, **options):
    heading = [
        "time",
        "step",
        *map(caption.format, STEPS[10]),
        "weight_norm/stem.weight",
        "lr_step",
    ]
    cells = [["2025-01-02 10:00:01", step, *at.values(), "", 0.25] for step, at in STEPS.items()]
    return table(heading, cells, **options)


LONG = [(step, name, norm) for step, at in STEPS.items() for name, norm in at.items()]
RECORDS = [{"step": step, "loss": 2.5, "grad_norms": at} for step, at in STEPS.items()]
STRUCTURED = {
    "Lightning's CSV": wide("grad_2.0_norm/{}_step"),
    "name first": wide("{}_grad_norm"),
    "quoted": wide("fine-dawn-3 - grad_norm/{}", quoting=csv.QUOTE_ALL),
    "tabs": wide("grad_norm/{}", separator="\t"),
    "a title": "Run 7, second try\n\n" + wide("grad_norm/{}"),
    "decimal commas": re.sub(r"(?<=;\d)\.", ",", wide("grad_norm/{}", separator=";")),
    "a row for each": table(["step", "layer", "grad_norm"], LONG),
    "the name last": table(["grad_norm", "step", "name"], [(x, at, name) for at, name, x in LONG]),
    "tags": table(["step", "tag", "value"], [(at, f"grad_norm/{n}", x) for at, n, x in LONG]),
    "spaces": wide("Grad 2.0 Norm/{}").replace(",", ", "),
    "tensors": "\n".join(re.sub(r"(?<=t': )[\d.]+", r"tensor(\g<0>)", str(it)) for it in RECORDS),
    "JSON lines": "\n".join(map(json.dumps, RECORDS)),
    "dicts": "\n".join(map(str, RECORDS)),
    "behind a logger": "\n".join(f"10:00:01 INFO {json.dumps(each)}" for each in RECORDS),
    "flat JSON lines": "\n".join(
        json.dumps({"grad_norm": x, "name": name, "global_step": at}) for at, name, x in LONG
    ),
    "an array": json.dumps(RECORDS),
    "indented": json.dumps({"log_history": RECORDS}, indent=2),
    "by parameter": "\n".join(
        json.dumps({"step": step} | {k: {"grad_norm": x, "norm": 1} for k, x in at.items()})
        for step, at in STEPS.items()
    ),
    "columns": json.dumps(
        {"step": [*STEPS], "grad_norm": {k: [at[k] for at in STEPS.values()] for k in STEPS[10]}}
    ),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_csv_and_json(name):
    graphs = dotgrad.read_all(io.StringIO(STRUCTURED[name]))
    assert {each.title: read_norms(each) for each in graphs} == {
        f"step {step}": at for step, at in STEPS.items()
    }
    assert [len(each.caveats) for each in graphs] == [1, 1]


def test_bare_names_are_norms_if_the_option_or_the_files_name_says_so(tmp_path):
    text = table(["step", *STEPS[10]], [[10, *STEPS[10].values()]])
    with pytest.raises(dotgrad.DotgradError, match="no graph was recognised"):
        parse(text)
    (tmp_path / "grad_norms.csv").write_text(text)
    assert read_norms(dotgrad.read(tmp_path / "grad_norms.csv")) == STEPS[10]
    assert read_norms(parse(text, format="grad-norms")) == STEPS[10]


@pytest.mark.parametrize(
    "text",
    [
        '{"grad_norm/a.weight": NaN}',
        '{"grad_norm/a.weight": Infinity}',
        "grad_norm/a.bias,x\nnan,1",
        "{'grad_norms': {'a.bias': nan,}}",
        "{'grad_norms': {'a.bias': tensor(inf, device='cuda:0')}}",
    ],
)
def test_a_norm_that_is_not_finite_in_a_record(text):
    assert [each.rule for each in dotgrad.check(parse(text)).findings] == ["non-finite"]


def test_a_row_that_does_not_fit_its_columns_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="4 values for 3 columns"):
        parse("step,grad_norm/a.weight,grad_norm/b.weight\n1,0,5,2")


@pytest.mark.parametrize(("total", "caveats"), [(5.01, 1), (9, 2)])
def test_the_stated_total_is_checked(total, caveats):
    graph = parse(f"step,grad_norm/a.weight,grad_norm/b.weight,grad_norm_total\n1,3,4,{total}")
    assert len(graph.caveats) == caveats


@pytest.mark.parametrize(
    ("heading", "template"),
    [
        ("{} gradients:\n", "  {name}: grad_norm={x}"),
        ("-- {} (loss 0.52) --\n", "{name}: grad_norm={x}"),
        ("===== {} =====\n", "{name}: grad_norm={x}"),
        ("Gradient norms ({}):\n", "{name}: {x}"),
        ("{}\n-----\n", "{name} grad norm {x}"),
        ("", "[MODEL] {name}: grad_norm={x}"),
        ("", "MODEL | {name}: grad_norm={x}"),
        ("", "grad_norm/MODEL/{name} {x}"),
    ],
)
@pytest.mark.parametrize("second", ["up", "down"], ids=["other names", "the same names"])
def test_two_models_in_one_step_are_two_graphs(heading, template, second):
    text = "step 5\n"
    for model, stem, count in (("Critic", "down", 3), ("Actor", second, 2)):
        values = {f"{stem}{at}.weight": torch.tensor(0.5) for at in range(count)}
        text += heading.format(model) + rows(template.replace("MODEL", model), values)
    graphs = dotgrad.read_all(io.StringIO(text))
    assert [len(each.facts.records) for each in graphs] == [3, 2]
    assert "Actor" in graphs[1].title


def test_a_message_among_the_norms_is_no_heading():
    lines = [f"fc{at}.weight: grad_norm=0.5" for at in range(4)]
    graph = parse("\n".join([*lines[:2], "Saving a checkpoint now", *lines[2:]]))
    assert len(graph.facts.records) == 4
    assert "not understood" in graph.caveats[-1]


def test_a_heading_for_each_layer_is_one_model():
    text = "".join(f"fc{at}:\n  fc{at}.weight: grad_norm=0.5\n" for at in range(3))
    assert parse(text).facts.records == ("fc0", "fc1", "fc2")


def test_a_cell_that_is_no_number_is_refused():
    with pytest.raises(dotgrad.DotgradError, match="is '#DIV/0!', not a number"):
        parse("step,grad_norm/a.weight,grad_norm/b.weight\n1,#DIV/0!,2")


def test_layers_that_a_logger_has_sorted_as_text_are_put_back_in_order():
    names = [f"h.{at}" for at in range(12)]
    text = table(sorted(f"grad_norm/{name}.weight" for name in names), [[1] * 12])
    assert parse(text).facts.records == tuple(names)


def test_full_width_punctuation():
    assert read_norms(parse("a.weight grad_norm\uff1a0\uff0e25")) == {"a.weight": 0.25}


@pytest.mark.parametrize("order", [list, reversed, sorted])
@pytest.mark.parametrize(
    "modules", [("stem", "mix", "head"), ("wte", "h.0", "h.1", "ln_f", "lm_head")]
)
def test_the_order_of_the_columns_does_not_change_the_chain(modules, order):
    names = [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]
    graph = parse(table([f"grad_norm/{name}" for name in order(names)], [[1] * len(names)]))
    assert graph.facts.records == modules
    assert graph.nodes == parse(table([f"grad_norm/{n}" for n in names], [[1] * len(names)])).nodes


def test_the_total_is_no_parameter_in_any_letter_case():
    graph = parse("STEP,GRAD_2.0_NORM/A.WEIGHT_STEP,GRAD_2.0_NORM_TOTAL\n1,3,3")
    assert read_norms(graph) == {"A.WEIGHT": 3}
