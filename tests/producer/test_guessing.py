"""`export` finds the model, its arguments and its inputs in a repository as it lies."""

import json

import pytest

from tests.producer.repositories import Export, module, write
from tests.support import cli, cli_process, need_module

torch = need_module("torch")


@pytest.fixture(autouse=True)
def _in_a_repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


PLAIN = module("width, classes", "self.fc = nn.Linear(width, classes)", "x", "return self.fc(x)")
OPTIONS = """
parser.add_argument('--width', type=int,
                    default=12, help='(default: 99)')
parser.add_argument('--classes', default=5)
open('ran', 'w')
"""


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"README.md": "Use it so:\n```python\nnet = Net(12,\n  classes=5)\n```"}, "README.md:3"),
        ({"hubconf.py": "open('ran', 'w')\ndef net(): return Net(3 * 4, 5)"}, "hubconf.py:5"),
        ({"tests/test_net.py": "width = 7\nwidth = 12\nNet(width, 5)"}, "test_net.py:6"),
        ({"train.py": OPTIONS + "Net(args.width, args.classes)"}, "train.py:9"),
        ({"train.py": OPTIONS + "build(args)"}, "train.py"),
        ({"conf/a.yaml": "model:\n  name: Net\n  width: 12\n  classes: 5 # few"}, "a.yaml"),
        ({"a.py": "Net(12, 5)", "other/net.py": PLAIN, "other/README.md": "Net(1, 1)"}, "a.py:4"),
    ],
)
def test_arguments_come_from_the_repository_unrun(tmp_path, files, place):
    write({"model.py": PLAIN, **files})
    done = Export()
    assert done.shapes["fc.weight"] == (5, 12)
    assert f"{place}\n" in done.notes
    assert not done.stand_ins
    assert not (tmp_path / "ran").exists()


def test_a_stand_in_is_recorded_and_the_users_value_is_kept():
    write({"model.py": PLAIN, "train.py": "Net(12, len(data))"})
    assert Export().stand_ins == "classes=10"
    done = Export("--arg", "7")
    assert done.shapes["fc.weight"] == (10, 7)
    assert not Export("--arg", "classes=3").stand_ins


def test_the_command_in_the_note_repeats_the_export_to_the_last_value():
    write(PLAIN.replace("classes)", "classes, seen=[])", 1) + "        \n")
    done = Export("--values")
    again = cli(*done.command)
    assert "guessed" not in again.stderr
    assert json.loads(again.stdout)["nodes"] == done.graph["nodes"]


def test_a_trial_leaves_no_trace_in_the_model():
    layers = "sizes.insert(0, width); self.fc = nn.Linear(len(sizes), 1); self.calls = 0"
    result = "self.calls += 1; return self.fc(x[:, :, 0]).repeat(1, self.calls)"
    write(module("width, sizes=[1, 2]", layers, "x", result))
    done = Export()
    assert done.shapes["fc.weight"] == (1, 3)
    assert done.graph["nodes"][-1]["shape"] == [2, 1]


@pytest.mark.parametrize(
    ("arguments", "layers"),
    [
        ("widths", "self.fc = nn.Linear(widths[0], widths[-1])"),
        ("kind", "assert kind in ('wide', 'narrow'); self.fc = nn.Linear(4, 4)"),
        ("size", "high, wide = size; self.fc = nn.Linear(high, wide)"),
        ("act, p", "self.fc = nn.Sequential(nn.Linear(4, 4), act(), nn.Dropout(p))"),
        ("classes=None", "self.fc = nn.Linear(4, classes)"),
        ("cfg", "self.fc = nn.Linear(cfg['width'], cfg['head'].classes)"),
        ("opt", "self.fc = nn.Linear(opt.width, getattr(opt, 'classes', 3))"),
    ],
)
def test_stand_ins_of_every_kind(arguments, layers):
    write(module(arguments, layers, "x", "return self.fc(x)"))
    assert Export().stand_ins.startswith(arguments.split(",")[0].split("=")[0])


def test_a_parameter_that_is_named_like_a_class():
    part = module("width", "self.fc = nn.Linear(width, 4)", "x", "return self.fc(x)", "Body")
    given = module("body", "self.body = body", "x", "return self.body(x)")
    write(part + given)
    assert Export(target="model.py:Net").stand_ins == "body.width=64"
    write(part + given.replace("= body", "= Body(4) if body else nn.Linear(4, 4)", 1))
    assert Export("--arg", "body=true").shapes["body.fc.weight"] == (4, 4)
    write(part + given.replace("= body", "= body(4)"))
    assert Export(target="model.py:Net").stand_ins == "body=py:Body"


def test_a_field_that_only_forward_reads():
    layers = "self.args = args; self.fc = nn.Linear(4, 4)"
    write(module("args", layers, "x", "return self.fc(x) * self.args.scale"))
    assert Export().stand_ins == "args.scale=2"


CONFIG = """
from dataclasses import dataclass
@dataclass(frozen=True)
class Settings:
    depth: int = 2
    width: int = 6
"""
STACK = module(
    "config",
    "self.all = nn.Sequential(*[nn.Linear(config.width, config.width) for _ in range(config.depth)])",  # noqa: E501
    "x",
    "return self.all(x)",
)


@pytest.mark.parametrize(
    "text",
    [
        CONFIG + STACK.replace("self, config", "self, config: Settings"),
        CONFIG.replace("Settings", "NetConfig") + STACK,
    ],
)
def test_a_config_class_has_its_defaults_and_takes_fields(text):
    write(text)
    assert (len(Export().shapes), Export().stand_ins) == (1 + 2 * 2, "")
    assert Export("--arg", "config.depth=7").shapes["all.6.weight"] == (6, 6)
    assert "the nearest names are depth" in Export("--arg", "config.dept=7").notes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("base.json", '{"depth": 3, "width": 5, "norm": {"eps": 1e-5}}'),
        ("base.yaml", "depth: 3\nwidth: 5\nnorm:\n  eps: 1e-5"),
        ("base.toml", "depth = 3\nwidth = 5\n[norm]\neps = 1e-5"),
    ],
)
def test_a_config_file_is_read_by_attribute_and_by_key(name, text):
    layers = "assert config['norm'].eps < 1; self.all"
    write({"model.py": STACK.replace("self.all", layers, 1), name: text})
    assert Export("--arg", f"config=@{name}").shapes["all.2.weight"] == (5, 5)
    changed = Export("--arg", f"config=@{name}", "--arg", "config.width=9")
    assert changed.shapes["all.2.weight"] == (9, 9)
    assert f"config=@{name}" in Export().command
    assert "is also an input" in Export("--arg", f"config=@{name}", "-o", name).notes


def test_a_bare_word_is_a_string_and_an_expression_an_object():
    layers = "assert (mode, path) == ('wide', 'a/b.c'); self.fc = block(4, 3)"
    write(module("mode, path, block", layers, "x", "return self.fc(x)") + "Dense = nn.Linear")
    for block in ("nn.Linear", "py:Dense"):
        options = ["--arg", "mode=wide", "--arg", "path=a/b.c", "--arg", f"block={block}"]
        assert Export(*options).shapes["fc.weight"] == (3, 4)


CONV = "self.conv = nn.Conv2d(3, 4, 3, stride=2, padding=1)"


@pytest.mark.parametrize(
    ("layers", "inputs", "result", "shapes"),
    [
        (
            f"{CONV}; self.fc = nn.Linear(4 * 21 * 21, 1)",
            "x",
            "return self.fc(self.conv(x).flatten(1))",
            {"x": (2, 3, 42, 42)},
        ),
        (
            f"{CONV}; self.fc = nn.Linear(4 * 4 * 4, 1)",  # At 224 the view would mix samples.
            "x",
            "return self.fc(self.conv(x).view(-1, 64))",
            {"x": (2, 3, 8, 8)},
        ),
        (
            "self.head = nn.Linear(8, 2); self.table = nn.Embedding(9, 8)",
            "ids",
            "return self.head(self.table(ids))",
            {"ids": (2, 16)},
        ),
        (
            f"{CONV}; self.table = nn.Embedding(9, 4); self.time = nn.Linear(1, 4)",
            "x, t, y",
            "return self.conv(x) + (self.table(y) + self.time(t[:, None]))[:, :, None, None]",
            {"x": (2, 3, 224, 224), "t": (2,), "y": (2,)},
        ),
        (
            "self.table = nn.Embedding(9, 4); self.fc = nn.Linear(54, 1)",
            "noise, labels",
            "return self.fc(torch.cat([noise, self.table(labels)], 1))",
            {"noise": (2, 50), "labels": (2,)},
        ),
        (
            "self.w = nn.Parameter(torch.ones(7, 3))",
            "x, adjacency",
            "return torch.mm(adjacency, torch.mm(x, self.w))",
            {"x": (2, 7), "adjacency": (2, 2)},
        ),
        (
            "self.conv = nn.Conv1d(5, 4, 1); self.length = 37",
            "x",
            "assert x.shape[-1] == self.length; return self.conv(x)",
            {"x": (2, 5, 37)},
        ),
        (
            CONV,
            "batch",
            "return self.conv(batch['image']) * batch.weight[:, None, None, None]",
            {"batch.image": (2, 3, 224, 224), "batch.weight": (2,)},
        ),
        (
            "self.rnn = nn.LSTM(5, 4)",
            "x, state",
            "return self.rnn(x, state)[0]",
            {"x": (2, 16, 5)},
        ),
        (
            f"{CONV}; self.cell = nn.LSTMCell(4, 6)",
            "inputs",
            "x, (h, c) = inputs; return self.cell(self.conv(x).mean((2, 3)), (h, c))",
            {"inputs.0": (2, 3, 224, 224), "inputs.1.0": (2, 6), "inputs.1.1": (2, 6)},
        ),
        (
            f"{CONV}; self.sample_size = 12",
            "image, time",
            "return self.conv(image) * time.mean()",
            {"image": (2, 3, 12, 12)},
        ),
        (
            "self.fc = nn.Linear(5, 4); self.key = nn.Linear(7, 4)",
            "x, context",  # Only the attempt with None shows which width is wanted.
            "h = self.fc(x); context = h[None] if context is None else context; "
            "return {4: h, 7: h}[context.shape[2]] * self.key(context).mean()",
            {"x": (2, 5), "context": (2, 16, 7)},
        ),
        (
            "self.fc = nn.Linear(5, 4)",
            "pair",  # One tensor runs, and stored baselines were made with it.
            "left, right = pair; return self.fc(left) * self.fc(right)",
            {"pair": (2, 5)},
        ),
        (
            "self.conv = nn.Sequential(nn.Conv2d(3, 4, 3, 8), nn.BatchNorm2d(4))",
            "xs",
            "return self.conv(xs[0]) * self.conv(xs[1])",
            {"xs.0": (2, 3, 224, 224), "xs.1": (2, 3, 224, 224)},
        ),
        (
            "self.fc = nn.Linear(5, 4)",
            "x",
            "return self.fc(x) * x[0].sum() * x[1].sum()",
            {"x": (2, 5)},
        ),
        (
            CONV,
            "x",
            "return self.conv(x[:, :, : int(x.abs().max() > 0) + 5])",  # It reads a value.
            {"x": (2, 3, 224, 224)},
        ),
    ],
)
def test_inputs_are_learned_from_the_calls(layers, inputs, result, shapes):
    write(module("", layers, inputs, result))
    found = Export().shapes
    assert {name: found[name] for name in shapes} == shapes


def test_the_repositorys_own_input_goes_with_its_arguments():
    source = module("channels", CONV.replace("3", "channels", 1), "x", "return self.conv(x)")
    write({"model.py": source, "README.md": "net = Net(5)\nnet(torch.randn(1, 5, 40, 24))"})
    assert Export().shapes["x"] == (2, 5, 40, 24)


def test_input_reaches_into_tuples_and_dicts_and_the_rest_is_guessed():
    result = "assert mask is None and k == 3; return self.rnn(x, state)[0] * extra['gain']"
    write(module("", "self.rnn = nn.LSTM(5, 4)", "x, state, mask, k, extra", result))
    specs = ["state.0=1,16,4", "state.1=1,16,4", "mask=none", "k=py:3", "extra.gain=4"]
    done = Export(*(word for spec in specs for word in ("--input", spec)))
    assert (done.shapes["x"], done.shapes["state.1"]) == ((2, 16, 5), (1, 16, 4))


def test_a_failure_ends_in_one_command_with_every_argument(monkeypatch):
    monkeypatch.setattr("dotgrad.producer.launch.guessing.search._SECONDS", 0.2)
    write(PLAIN.replace("return self.fc(x)", "raise ValueError('never')"))
    done = Export()
    assert done.result.exit_code == 2
    assert "line 9, in forward" in done.notes
    assert done.notes.splitlines()[-1].startswith("  dotgrad export model.py:Net")
    assert [word.split("=")[0] for word in done.command if "=" in word] == ["width", "classes", "x"]


FAMILY = """
def large(): return Net(4, 900)
def small(**options): return Net(4, 3, **options)
def medium(): return Net(4, 30)
def restored(path): return torch.load(path)
"""
PARTS = module("", "self.fc = nn.Linear(4, 4)", "x", "return x", "SpareBlock") + module(
    "", "self.fc = nn.Linear(4, 4)", "x", "return x", "FocalLoss"
)


def test_the_smallest_of_a_family_is_taken():
    write(PLAIN + FAMILY + PARTS)
    done = Export()
    assert done.shapes["fc.weight"] == (3, 4)
    assert "using small as the model, since it is the smallest" in done.notes
    assert "SpareBlock" not in done.notes
    assert "FocalLoss" not in done.notes


def test_it_asks_between_unlike_models_and_only_those():
    pair = PLAIN.replace("Net", "Generator") + PLAIN.replace("Net", "Critic") + PARTS
    write({"model.py": pair, "critic.py": pair})
    assert "any of Generator and Critic; choose one" in Export().notes
    assert cli(*Export().command).exit_code == 0
    assert "using Critic" in Export(target="critic.py").notes


@pytest.mark.parametrize("rest", ["", "net = Net()"])
def test_billions_of_parameters_go_to_meta(rest):
    write(module("", "self.fc = nn.Linear(10**5, 10**5)", "x", "return self.fc(x)") + rest)
    done = Export()
    assert "exported on meta" in done.notes
    assert done.shapes["fc.weight"] == (10**5, 10**5)
    assert "nothing can be measured" in Export("--grads").notes


def test_a_guessed_input_is_never_too_large():
    result = "x = self.conv(x).flatten(2); return x.transpose(1, 2) @ x"
    write(module("", "self.conv = nn.Conv2d(3, 4, 1)", "x", result))
    done = Export()
    assert done.shapes["x"] == (2, 3, 32, 32)
    assert "a smaller one is used" in done.notes


def test_a_table_that_is_filled_number_by_number_leaves_time_for_the_inputs():
    table = "self.table = torch.zeros(10**5); [self.table.__setitem__(i, 1) for i in range(10**5)]"
    write(module("width", f"{table}; self.fc = nn.Linear(width, 1)", "x", "return self.fc(x.mT)"))
    assert 64 in Export().shapes["x"]


def test_code_for_a_gpu_runs_without_one():
    result = "return self.fc(x.cuda()) + torch.ones(4, device='cuda:0').to(torch.device('cuda'))"
    write(module("", "self.fc = nn.Linear(4, 4)", "x", result) + "net = Net().cuda().to('cuda')")
    assert {node.get("device") for node in Export().graph["nodes"]} == {"cpu"}


@pytest.mark.parametrize(
    ("condition", "ops", "is_blind"),
    [
        ("(torch.arange(x.shape[1], device=x.device).diff() == 1).all()", 1, False),
        ("torch.zeros(3, device=x.device)[1:].add_(2).tolist() == [2, 2]", 1, False),
        ("len(torch.ones_like(x, device='cpu').to(x.device).nonzero()) == 8", 1, False),
        ("self.fc(x).isnan().any()", 0, True),
    ],
)
def test_a_value_can_be_read_on_meta(condition, ops, is_blind):
    result = f"return self.fc(x).tanh() if {condition} else self.fc(x)"
    write(module("", "self.fc = nn.Linear(4, 4)", "x", result))
    graph = Export("--device", "meta").graph
    assert sum(node.get("op") == "TanhBackward0" for node in graph["nodes"]) == ops
    assert ("read at model.py:9" in str(graph["graph"].get("caveats"))) == is_blind


def test_a_trial_on_meta_does_not_import_the_compiler():
    result = "import sys; y = self.conv(x).relu(); print('torch._dynamo' in sys.modules); return y"
    write(module("", CONV, "x", result))
    assert cli_process("export", "model.py", "out.dot").stderr.startswith("False")


def test_a_model_may_be_the_first_to_import_the_compiler():
    """A checkpoint hides its segment from dynamo, but only if that was imported before."""
    branches = "torch.cond(h.sum() > -1e9, lambda x: x.sin(), lambda x: x.cos(), (h,))"
    segment = f"lambda h: torch.compile(self.fc)({branches})"
    result = "from torch.utils.checkpoint import checkpoint; "
    result += f"return checkpoint({segment}, self.fc(x), use_reentrant=False)"
    write(module("", "self.fc = nn.Linear(4, 4)", "x", result))
    graph = json.loads(cli_process("export", "model.py", "-f", "json").stdout)
    assert sum(node.get("op") == "AddmmBackward0" for node in graph["nodes"]) == 2
