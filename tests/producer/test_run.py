"""`--run`, revisions and `hf:`: a graph from a model's name, in any command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.producer.repositories import Export, module, write
from tests.support import cli, need_module, need_program

torch = need_module("torch")

NET = module("width", "self.fc = nn.Linear(width, 2)", "x", "return self.fc(x)")
USER = "from parts import act\n" + NET.replace("self.fc(x)", "act(self.fc(x))")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def git(*words):
    need_program("git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True).stdout


def commit(files):
    git("init", "-b", "main")
    write(files)
    git("add", "-A")
    git("commit", "-m", "A version")


@pytest.mark.parametrize(
    "command", ["collapse", "group", "convert", "info", "check", "top", "report"]
)
def test_run_gives_what_the_export_would_and_nothing_runs_without_it(command):
    write("print('running')\n" + NET + "SHAPE = '''Net(\n  (fc): Linear(4, 2)\n)'''")
    options = ["--arg", "width=5", "--input", "3,5"]
    assert cli("export", "model.py", "model.json", *options).exit_code == 0
    direct, stored = cli(command, "--run", "model.py", *options), cli(command, "model.json")
    assert direct.exit_code == stored.exit_code == 0
    is_titled = command == "report" and "Net" in direct.stdout  # By the model, not by the file.
    assert is_titled or direct.stdout == stored.stdout.replace("read as     json\n", "")
    refused = cli(command, "model.py")
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert refused.stderr.splitlines() == [
        f"error: model.py: to run this model, add --run: dotgrad {command} --run model.py"
    ]
    assert "--arg needs --run" in cli(command, "model.json", "--arg", "1").stderr


def test_code_that_fx_wrote_is_still_read():
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    Path("graph.py").write_text(traced.print_readable(print_output=False))
    assert cli("info", "graph.py").exit_code == 0


def test_an_option_does_both_jobs_and_other_inputs_are_read():
    write(NET)
    cli("export", "model.py", "model.dot", "--grads")
    assert cli("diff", "--run", "--grads", "model.dot", "model.py").exit_code == 0
    assert cli("top", "--run", "--by", "time", "model.py").exit_code == 0
    assert "is also an input" in cli("convert", "--run", "model.py:Net", "-o", "model.py").stderr


def test_a_revision_brings_its_own_modules_and_touches_nothing(tmp_path, monkeypatch):
    commit({"src/model.py": USER, "parts.py": "act = torch.tanh", "README.md": "Net(5)"})
    write({"parts.py": "act = torch.relu", "README.md": "Net(7)"})
    git("stash")
    write({"parts.py": "act = torch.sigmoid", "README.md": "Net(9)"})
    git("add", "parts.py")
    monkeypatch.syspath_prepend(tmp_path)  # As an editable install does.

    def state():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = state()
    result = cli("diff", "--run", "src/model.py@main", "src/model.py")
    assert "Tanh → Sigmoid" in result.stdout
    assert "1 change" in result.stdout  # Both got the width 9.
    assert "src/model.py:Net@main src/model.py:Net --arg width=9" in result.stderr
    assert state() == before
    assert "parts" not in sys.modules
    monkeypatch.chdir(tmp_path.parent)
    stashed = Export(target=f"{tmp_path}/src/model.py:Net@stash@{{0}}")
    assert "ReluBackward0" in stashed.result.stdout
    assert (stashed.shapes["fc.weight"], Path.cwd()) == ((2, 7), tmp_path.parent)


def test_a_revision_finds_untracked_data_but_no_later_code():
    choice = "try:\n    from later import width\nexcept ImportError:\n    width = 3\n"
    commit(choice + NET + "model = Net(width * int(open('size.bin').read()))")
    write({"later.py": "width = 100", "size.bin": "2"})
    assert Export(target="model.py@HEAD").shapes["fc.weight"] == (2, 6)


def test_trouble_with_a_revision_names_its_cause():
    write(NET)
    assert "not a git repository" in Export(target="model.py@main").notes
    commit(NET.replace("return self.fc(x)", "return missing"))
    write({"new.py": NET})
    assert "git has no revision mian" in Export(target="model.py@mian").notes
    assert "git has no revision --all" in Export(target="model.py@--all").notes
    assert "does not exist at main" in Export(target="new.py@main").notes
    assert 'File "main:model.py", line 9' in Export(target="model.py@main").notes


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "other",
    [
        NET.replace("self, width", "self, width=6"),
        NET + "example_inputs = torch.ones(7, 64)",
        NET.replace("return self", "assert x.shape[1:] == (5, 64); return self"),
        NET.replace("self, x", "self, features").replace("(x)", "(features)"),
    ],
)
def test_both_sides_get_the_same_guesses(other, order):
    write({"a.py": NET, "b.py": other})
    result = cli("diff", "--run", "--ignore", "names", *["a.py", "b.py"][::order])
    assert result.exit_code == 0, result.stdout + result.stderr


def test_a_changed_default_shows_and_each_side_takes_its_own_options():
    old, new = (NET.replace("self, width", f"self, {one}") for one in ("width=6", "width=8, k=1"))
    write({"a.py": old, "b.py": new})
    result = cli("diff", "--run", "a.py", "b.py")
    assert "6 → 8" in result.stdout
    assert "they got different inputs" in result.stderr
    assert cli("diff", "--run", "a.py", "b.py", "--arg", "width=3", "--arg", "k=2").exit_code == 0
    assert "neither model takes j" in cli("diff", "--run", "a.py", "b.py", "--arg", "j=2").stderr


def test_a_port_is_judged_by_its_values():
    ports = (Path(__file__).parents[1] / "diff/ports.py").read_text()
    write({"reference.py": ports + "model = Reference()", "port.py": ports + "model = Port()"})
    command = ["diff", "--run", "--only", "values", "reference.py", "port.py"]
    result = cli(*command)
    assert (result.exit_code, result.stdout[:16]) == (0, "the values agree")
    write({"port.py": ports + "model = Port('transposed')"})
    result = cli(*command)
    assert result.exit_code == 1
    assert result.stdout.startswith(
        "the values differ, and first part at steps.2.out (Linear, port.py:"
    )
    assert "c_proj (Linear, reference.py:" in result.stdout


def test_the_hub_needs_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "run `pip install transformers`" in cli("info", "--run", "hf:org/name").stderr
    assert "add --run" in cli("info", "hf:org/name").stderr


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setitem(os.environ, "HF_HUB_OFFLINE", "1")
    return pytest.importorskip("transformers")


def folder(transformers, name, **fields):
    config = getattr(transformers, name).config_class(architectures=[name], **fields)
    config.save_pretrained(name)
    return f"hf:{name}"


@pytest.mark.parametrize("extra", ["labels=2,16:int64", "use_cache=false"])
def test_a_huge_decoder_from_its_config_alone(transformers, extra):
    target = folder(transformers, "LlamaForCausalLM", hidden_size=8192, num_hidden_layers=80)
    done = Export("--input", extra, "--arg", "config.num_hidden_layers=3", target=target)
    assert done.shapes["model.layers.2.self_attn.q_proj.weight"] == (8192, 8192)
    assert "model.layers.3.self_attn.q_proj.weight" not in done.shapes
    assert not done.graph["graph"].get("caveats")


def test_an_encoder_and_a_decoder_get_their_inputs(transformers):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    target = folder(transformers, "WhisperForConditionalGeneration", **sizes)
    shapes = Export(target=target).shapes
    assert (shapes["input_features"], shapes["decoder_input_ids"]) == ((2, 80, 100), (2, 16))


@pytest.mark.parametrize("kind", ["Llava", "LlavaNext"])
def test_a_model_that_takes_images_beside_text_gets_one(transformers, kind):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    vision = {"image_size": 8, "patch_size": 4, **sizes}
    fields = {"text_config": sizes, "image_token_index": 5, "image_grid_pinpoints": [[8, 16]]}
    name = f"{kind}ForConditionalGeneration"
    done = Export(target=folder(transformers, name, vision_config=vision, **fields))
    assert done.shapes["pixel_values"][-3:] == (3, 8, 8)
    first = next(node for node in done.graph["nodes"] if "patch_embedding" in node.get("name", ""))
    assert "status" not in first


def test_weights_are_loaded_only_to_measure(transformers):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1)
    for name in ("one", "other"):
        transformers.GPT2LMHeadModel(config).save_pretrained(name)
    assert "weights already differ" in cli("diff", "--run", "--values", "hf:one", "hf:other").stdout
    Path("other/model.safetensors").unlink()
    assert cli("diff", "--run", "hf:one", "hf:other").exit_code == 0


def test_a_repositorys_own_code_is_never_run(transformers):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    write({"own/config.json": json.dumps(config), "own/own.py": "open('ran', 'w')"})
    assert "needs its own code" in Export(target="hf:own").notes
    assert not Path("ran").exists()
    assert "is neither a folder" in Export(target="hf:./none").notes
