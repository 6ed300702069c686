import json
import sys
import textwrap

import pytest

import dotgrad
from tests.support import CORPUS, cli, cli_process, graphviz, need_module, shared

torch = need_module("torch")

NET = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4).to(device)
    def forward(self, x):
        return F.relu(self.fc(x))

def stack(depth):
    return nn.Sequential(*[Block() for _ in range(depth)])

class Net(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.blocks = stack(depth)
    def forward(self, x):
        return self.blocks(x)
"""


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *options, target="model.py"):
        (tmp_path / "model.py").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("export", target, "-f", "json", *options)

    return run


def nodes(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["nodes"]


def depth(result):
    return sum(node.get("op") == "ReluBackward0" for node in nodes(result))


@pytest.mark.parametrize(
    ("rest", "options", "expected"),
    [
        ("", [], 1),
        ("", ["--arg", "2"], 2),
        ("", ["--arg", "depth=3"], 3),
        ("net = Net(2)\nfirst = net.blocks[0]\nloss = nn.MSELoss()", [], 2),
        ("net = Net(2)", ["--arg", "4"], 4),
        ("def deep():\n    net = Net(5).to(device)\n    return net", [], 5),
        ("def train():\n    return Net(5)", [], 1),
        ("if __name__ == '__main__':\n    raise SystemExit(3)", [], 1),
        ("import argparse\nargparse.ArgumentParser().parse_args()", [], 1),
    ],
)
def test_finds_the_model(export, rest, options, expected):
    assert depth(export(NET + rest, *options)) == expected


LIBRARY = """
from torch import nn

class Adapter(nn.Sequential): pass

def adapt(model, rank=1):
    wrapper = Adapter(model, nn.ReLU())
    return wrapper.train()

def declared(model) -> "Adapter": return globals()["adapt"](model)
def create_model(name): return eval(name)
def count(model): return sum(one.numel() for one in model.parameters())
def upload(model): raise SystemExit("this must not be called")
"""


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("def tuned():\n    return adapt(Net(2), rank=4)", 3),
        (
            "def tuned():\n    base = Net(2)\n    net = lib.declared(base)\n    return net.eval()",
            3,
        ),
        ("def base(): return Net(2)\ndef tuned(): return adapt(model=base())", 3),
        ("base = Net(2)\ndef tuned(): return adapt(adapt(base))", 4),
        ("def size(): return lib.count(Net(2))\ndef send(): return lib.upload(Net(2))", 1),
        ("net = Net(2)\ndef restored():\n    net.load_state_dict({})\n    return net", 2),
        ("def other(): return lib.create_model('Adapter()')", 1),
    ],
)
def test_a_factory_may_pass_on_what_a_library_makes(export, tmp_path, monkeypatch, rest, expected):
    (tmp_path / "adapters.py").write_text(LIBRARY)
    monkeypatch.delitem(sys.modules, "adapters", raising=False)
    header = "import adapters as lib\nfrom adapters import adapt\n"
    assert depth(export(header + NET + rest)) == expected
    only = "def made(): return lib.create_model('Adapter(nn.Linear(4, 4), nn.ReLU())')"
    assert depth(export(header + only)) == 1


LOSS = """
class CenterLoss(nn.Linear):
    def forward(self, x, net=None):
        return super().forward(x).sum() if net is None else net(x)
penalty = CenterLoss(4, 4)
"""
WRAPPER = """
class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(backbone, nn.ReLU())
"""


@pytest.mark.parametrize(
    ("rest", "taken", "expected"),
    [
        ("", "Net", 1),
        (LOSS, "Net", 1),
        (LOSS + "net = Net(2)", "net", 2),
        ("backbone = Net(2)" + WRAPPER, "Classifier", 3),
        ("backbone = Net(2)" + WRAPPER + "whole = Classifier()", "whole", 3),
        ("body = Net(2)\ndef tall():\n    return nn.Sequential(body, Block())", "tall", 3),
    ],
)
def test_a_part_or_a_loss_is_not_the_model_and_the_choice_is_told(export, rest, taken, expected):
    result = export(NET + rest)
    assert depth(result) == expected
    assert f"using {taken} as the model" in result.stderr
    assert "To choose another, write model.py:" in result.stderr


def test_a_lone_model_is_taken_without_a_word(export):
    result = export("criterion = nn.Linear(4, 4)")
    assert nodes(result)
    assert "as the model" not in result.stderr


@pytest.mark.parametrize(
    "saved",
    [
        NET.encode("utf-16"),
        NET.replace("\n", "\r\n").encode("utf-8-sig"),
        NET.replace("    ", "\xa0" * 4),
        textwrap.indent(NET, "  "),
        f"```python{NET}```",
    ],
)
def test_a_pasted_file_gives_the_clean_result(export, saved):
    assert nodes(export(saved)) == nodes(export(NET))


@pytest.mark.parametrize(
    ("sample", "options", "shape"),
    [
        ("hook-log-cnn3d.txt", ["--input", "2,4,20,20,20"], [2, 20]),
        ("input-gradient-question.txt", ["--input", "1,3,180,360", "--arg", "1"], [1, 1]),
    ],
)
def test_the_models_in_the_samples(sample, options, shape):
    result = cli("export", shared(f"samples/{sample}"), "-f", "json", *options)
    assert nodes(result)[-1]["shape"] == shape


def test_named_targets(export):
    assert depth(export(NET + "a, b = Net(2), Net(3)", target="model.py:b")) == 3
    result = export("", "--arg", "3", "--arg", "5", target="torch.nn:Linear")
    assert nodes(result)[-1]["shape"] == [2, 5]
    assert "--arg 3 --arg 5 --input input=2,3" in result.stderr


@pytest.mark.parametrize("statement", ["from sibling_a import", "from .sibling_b import"])
def test_sibling_imports(export, tmp_path, statement):
    sibling = statement.split()[1].lstrip(".")
    header = "from torch import nn\nimport torch.nn.functional as F\ndevice = 'cpu'\n"
    (tmp_path / f"{sibling}.py").write_text(header + NET)
    found = nodes(export(f"{statement} Net\nmodel = Net(2)"))
    assert {node["source"] for node in found if "op" in node} == {f"{sibling}.py:10"}


TWO_INPUTS = """
class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)
    def forward(self, ids, *, scale):
        return F.dropout(self.table(ids) * scale, training=self.training)
"""


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("example", "options"),
    [
        ("", ["--input", "3,5:int64", "--input", "scale=4"]),
        ("example_inputs = dict(ids=torch.ones(3, 5).long(), scale=2.0)", []),
    ],
)
def test_inputs(export, example, options, device):
    found = nodes(export(TWO_INPUTS + example, *options, "--eval", "--device", device))
    assert [node["op"] for node in found if "op" in node] == ["EmbeddingBackward0", "MulBackward0"]
    assert (found[-1]["shape"], found[-1]["device"]) == ([3, 5, 4], device)


MASKED = """
class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.{layer}(4, 2)
    def forward(self, x, {name}):
        print("got", {name}.int().tolist())
        return x * next(self.parameters()).sum()
"""


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    ("layer", "name", "spec", "values"),
    [
        ("MultiheadAttention", "src_mask", "2,2:bool", [[0, 0], [0, 0]]),
        ("MultiheadAttention", "attn_mask", "2,2", [[0, 0], [0, 0]]),
        ("Linear", "src_key_padding_mask", "1,2:bool", [[0, 0]]),
        ("Linear", "attention_mask", "1,2:int64", [[1, 1]]),
        ("Linear", "src_mask", "2,2:bool", [[1, 0], [1, 0]]),
        ("MultiheadAttention", "mask", "2,3:bool", [[1, 0, 1], [1, 0, 1]]),
        ("Linear", "valid", "1,2,1:bool", [[[1], [0]]]),
    ],
)
def test_a_mask_hides_no_whole_row(export, layer, name, spec, values, by_name):
    text = MASKED.format(layer=layer, name=name)
    result = export(text, "--input", "2,4", "--input", f"{name}={spec}" if by_name else spec)
    assert f"got {values}" in result.stderr
    assert f"filling {name} with" in result.stderr


ONLY_WITH_VALUES = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x @ self.weight,))
"""


def test_meta_allocates_nothing(export):
    found = nodes(export("model = nn.Linear(10**6, 10**6)", "--device", "meta"))
    assert [10**6, 10**6] in [node.get("shape") for node in found]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (NET + TWO_INPUTS, [], "any of Net and Two; choose one:\n  dotgrad export model.py:Net"),
        (NET + "teacher = nn.Linear(4, 4)", [], "any of teacher and Net"),
        (NET + "def head():\n    return nn.Sequential()", [], "any of head and Net"),
        ("x = 1", [], "found no nn.Module"),
        ("x = (", [], "model.py:1: not valid Python"),
        ("raise SystemExit(0)", [], "__main__"),
        (NET, ["--arg", "depth=two"], "check this command"),
        (NET, ["--arg", "depth=[1,"], "not a valid Python literal"),
        (NET, ["--arg", "depth=1", "--arg", "depth=2"], "depth is given twice"),
        (NET, ["--arg", "depth=@none.json"], "none.json: cannot be read"),
        (NET, ["--arg", "Config()"], "write a factory function"),
        (NET, ["--arg", "act=nn.GELU"], "it takes depth"),
        (NET + "net = Net(None)", [], "line 18, in <module>"),
        (NET + "example_inputs = int('x')", [], "there are no example_inputs, as model.py:18"),
        (NET, ["--input", "2;4"], "write it like"),
        (NET, ["--input", "2,4:real"], "not a dtype"),
        (ONLY_WITH_VALUES, ["--device", "meta", "--input", "2,4"], "so try --device cpu"),
        (NET, ["--device", "cuda:99"], "CUDA"),
        (NET, ["--device", "tpu"], "choose cpu"),
        (NET, ["-o", "model.py"], "is also an input"),
    ],
)
def test_trouble_names_its_cause(export, text, options, message):
    result = export(text, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_an_error_shows_only_the_users_frames(export):
    message = export(NET, "--input", "2,7").stderr
    frames = [line.split(", ", 1)[1] for line in message.splitlines() if 'File "' in line]
    assert frames == ["line 17, in forward", "line 7, in forward"]
    assert "RuntimeError" in message


def test_without_torch_it_says_what_to_install(export, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install torch" in export(NET).stderr
    with pytest.raises(dotgrad.DotgradError, match="pip install torch"):
        dotgrad.capture(print)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("raise OSError('libcudnn.so.8: cannot open')", "fails to load (OSError: libcudnn"),
        ("import missing_part", "fails to load (ModuleNotFoundError"),
        ("", "no file or folder of yours is called torch"),
        ("__version__ = '1.13.1+cu117'", "2.6 or later, and 1.13.1+cu117 is installed"),
    ],
)
def test_a_broken_or_old_torch_is_named(export, tmp_path, monkeypatch, text, message):
    (tmp_path / "torch.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    result = export(NET)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_torch_that_cannot_use_numpy_is_named(export, monkeypatch):
    def numpy(*_, **__):
        raise RuntimeError("Numpy is not available")  # As torch 2.1 says of numpy 2.

    monkeypatch.setattr(torch.Tensor, "numpy", numpy)
    assert "cannot pass the gradients to numpy" in export(NET, "--save-grads", "g.npz").stderr


def test_dot_is_clean_repeatable_and_whole(tmp_path):
    model = tmp_path / "noisy.py"
    model.write_text(NET + "import os\nprint('noise')\nos.write(1, b'more noise')")
    done = cli_process("export", model)
    assert "more noise" in done.stderr
    assert cli("export", model, tmp_path / "net.dot").exit_code == 0
    assert done.stdout == (tmp_path / "net.dot").read_text(encoding="utf-8")
    assert str(tmp_path) not in done.stdout
    assert "<svg" in graphviz(done.stdout, "-Tsvg")
    assert need_module("pydot").graph_from_dot_data(done.stdout)
    stored = dotgrad.render(dotgrad.read(tmp_path / "net.dot"), "json").decode()
    assert stored == cli("export", model, "-f", "json").stdout


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["residual_cnn", "unet", "transformer", "unrolled_rnn", "lstm"])
def test_cpu_and_cuda_exports_are_equal(tmp_path, name):
    model = CORPUS / f"{name}.py"
    if name == "lstm":
        model = tmp_path / "lstm.py"
        model.write_text("model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.LSTM(8, 8))")
    for device in ("cpu", "cuda"):
        result = cli("export", model, tmp_path / f"{device}.dot", "--device", device)
        assert result.exit_code == 0, result.stderr
    assert "cuda:0" in {node.device for node in dotgrad.read(tmp_path / "cuda.dot").nodes}
    difference = cli("diff", tmp_path / "cpu.dot", tmp_path / "cuda.dot")
    assert difference.exit_code == 0, difference.stdout
