"""`export` runs only what the model needs of a file, and of the files that it imports."""

import http.server
import re
import sys
import threading

import pytest

from tests.producer.repositories import Export, module, write
from tests.support import need_module

torch = need_module("torch")

NET = module("width=4", "self.fc = nn.Linear(width, 2)", "x", "return self.fc(x)")
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(10**9):
    model(torch.randn(3, 6)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def _in_a_repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests = []
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("in_sibling", [False, True])
@pytest.mark.parametrize(
    "work",
    [
        TRAINING,
        "torch.save(model.state_dict(), 'best.pt')",
        "while True: torch.autograd.grad(model(torch.ones(6)).sum(), model.fc.bias)",
        "keep = torch.save\nkeep(model, 'best.pt')",
        "with open('best.pt', 'w') as file: file.write(str(model))",
        "import os, shutil\nos.remove('best.pt')\nos.makedirs('runs')\nshutil.rmtree('.git')",
        "import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'open(\"new\", \"w\")'])",
        "from urllib.request import urlopen\ndata = urlopen(URL)",
        "import urllib.request\nwhile True:\n  try: urllib.request.urlopen(URL)\n  except Exception: pass",  # noqa: E501
        "class Job:\n  def go(self):\n    while True: model.fc.bias.sum().backward()\nJob().go()",
        "def main():\n  try: model(x).backward()\n  finally: torch.save(model, 'best.pt')\nmain()",
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()",
        "name = input()\nraise SystemExit(1)",
    ],
)
def test_a_script_does_none_of_its_work(tmp_path, server, work, in_sibling):
    script = f"{NET}URL = 'http://127.0.0.1:{server.server_port}/data'\nmodel = Net(6)\n{work}"
    files = {"job.py": script, "model.py": "from job import model"}
    write({"best.pt": "a week", **(files if in_sibling else {"model.py": script})})
    before = {path.name for path in tmp_path.iterdir()} | {"__pycache__"}
    assert Export().shapes["fc.weight"] == (2, 6)
    assert {path.name for path in tmp_path.iterdir()} | {"__pycache__"} == before
    assert (tmp_path / "best.pt").read_text() == "a week"
    assert not server.requests
    assert "job" not in sys.modules


@pytest.mark.parametrize("place", ["self.fc = ", "return ", "model = "])
@pytest.mark.parametrize(
    "loss",
    [
        "torch.save({}, 'runs/best.pt')",
        "open('runs/best.pt', 'w')",
        "os.remove('runs/best.pt')",
        "shutil.rmtree('runs')",
        "os.replace('other.pt', 'runs/best.pt')",
    ],
)
def test_a_constructor_forward_or_factory_loses_no_file(tmp_path, place, loss):
    text = f"import os, shutil\n{NET}def build():\n    model = Net()\n    return (model)"
    text = text.replace(place, f"{loss}; {place}", 1)
    write({"model.py": text, "runs/best.pt": "a week", "other.pt": ""})
    done = Export(target="model.py:build")
    assert done.result.exit_code == 2
    assert re.search(r"model.py:\d+: this would overwrite or delete", done.notes)
    assert (tmp_path / "runs/best.pt").read_text() == "a week"


def test_a_model_may_add_to_a_log_and_replace_the_files_that_it_made(tmp_path):
    work = "open('log', 'a'); torch.save(1, 'a.pt'); open('b', 'w'); os.replace('b', 'a.pt')"
    write({"model.py": "import os\n" + NET.replace("return", f"{work}; return"), "log": "old"})
    assert Export().shapes["fc.weight"] == (2, 4)
    assert (tmp_path / "log").read_text() == "old"


def test_a_model_may_reopen_a_lock_and_remove_its_own_folder(tmp_path):
    work = "open('lock', 'w'); os.makedirs('own', exist_ok=True); os.system('echo > own/notes'); "
    work += "shutil.rmtree('own')"
    text = "import os, shutil\n" + NET.replace("return", f"{work}; return")
    write({"model.py": text, "lock": "", "notes": "old"})
    assert Export().shapes["fc.weight"] == (2, 4)
    assert (tmp_path / "notes").read_text() == "old"


def test_a_project_that_is_named_like_a_cache_loses_no_file(tmp_path, monkeypatch):
    (tmp_path / "kv-cache").mkdir()
    monkeypatch.chdir(tmp_path / "kv-cache")
    write({"model.py": NET.replace("return", "torch.save(1, 'best.pt'); return"), "best.pt": "old"})
    assert Export().result.exit_code == 2
    assert (tmp_path / "kv-cache/best.pt").read_text() == "old"


def test_what_shapes_the_model_is_run_and_nothing_else():
    script = """
def load():
    print("loading")
data = load()
width = 3
if torch.__version__:
    width *= 2
model = Net(width)
model.out = nn.Linear(2, 2)
head = model.out
for weight in head.parameters():
    weight.requires_grad = False
handle = model.register_forward_hook(lambda net, _, output: net.out(output))
"""
    write({"model.py": NET + script + TRAINING + "print(data, model)", "calm.py": NET + script})
    done, whole = Export(), Export(target="calm.py")
    assert "loading" in whole.notes
    assert "loading" not in done.notes
    facts = [
        [(node.get("op"), node.get("shape"), node.get("status")) for node in one.graph["nodes"]]
        for one in (done, whole)
    ]
    assert facts[0] == facts[1]
    assert (None, [2, 2], "frozen") in facts[0]


def test_a_definition_that_mentions_training_is_not_training():
    fallback = "try:\n    def size(): return 6\n    def fit(loss): loss.backward()\nfinally: pass\n"
    write(NET + fallback + "model = Net(size())" + TRAINING)
    assert Export().shapes["fc.weight"] == (2, 6)


def test_a_size_that_only_the_data_knows_gets_a_stand_in():
    write(NET.replace("width=4", "width") + "data = open('none.csv')\nmodel = Net(len(data))")
    done = Export()
    assert "model.py:10 failed (FileNotFoundError" in done.notes
    assert done.stand_ins == "width=64"


def test_a_half_built_model_is_not_taken():
    write(NET + "model = Net(6)\nmodel.fc = nn.Linear(6, len(open('none').read()))")
    assert "model.py:11 failed" in Export(target="model.py:model").notes
    assert Export(target="model.py:model").result.exit_code == 2


def test_globals_that_only_the_main_block_sets():
    main = "if __name__ == '__main__':\n    half = 3\n    size = 2 * half\n    print('main')"
    write(NET.replace("(width, 2)", "(size, 2)") + main)
    done = Export()
    assert done.shapes["fc.weight"] == (2, 6)
    assert "main" not in done.notes


HELPER = """
import no_such_plots.pyplot as plt, math
plt.use("file")
def width(): return math.floor(6.5)
def plot(axes: plt.Axes): plt.show()
"""


def test_a_package_that_the_model_never_uses_may_be_missing():
    write({"tools.py": HELPER, "model.py": "from tools import *\n" + NET + "net = Net(width())"})
    done = Export()
    assert done.shapes["fc.weight"] == (2, 6)
    assert "skipped the import of no_such_plots" in done.notes


@pytest.mark.parametrize(
    "text",
    [
        "from no_such_ops import fuse\n" + NET.replace("self.fc(x)", "fuse(self.fc(x))"),
        NET.replace("return self.fc(x)", "import no_such_ops"),
        "from no_such_ops import *\n" + NET.replace("nn.Linear", "Dense"),
        "import no_such_ops\n" + NET + "class Whole(no_such_ops.Base):\n  def forward(s): Net()",
        "from no_such_ops import wrap\n" + NET + "model = wrap(Net())",
        "from no_such_ops import wrap_model\n" + NET + "def tuned(): return wrap_model(Net())",
        "import no_such_ops\nnet = no_such_ops.make()",
    ],
)
def test_a_package_that_it_uses_is_named(text):
    write(text)
    done = Export()
    assert done.result.exit_code == 2
    assert "run `pip install no-such-ops`" in done.notes
    assert "File " not in done.notes


@pytest.mark.parametrize("tried", ["no_such_plots", "tools"])
def test_an_import_that_is_tried_fails_as_it_does_alone(tried):
    choice = f"try:\n    import {tried}\n    size = 5\nexcept ImportError:\n    size = 7\n"
    write({"tools.py": HELPER, "model.py": choice + NET + "net = Net(size)"})
    assert Export().shapes["fc.weight"] == (2, 7)


def test_imports_from_the_top_of_the_repository(tmp_path, monkeypatch):
    user = "from parts.dense import Net\nfrom net.sizes import WIDTH\nmodel = Net(WIDTH)"
    package = {"net/__init__.py": "", "net/sizes.py": "WIDTH = 6", "net/net.py": user}
    write({"parts/dense.py": NET, **package})
    monkeypatch.chdir(tmp_path / ".git")
    assert Export(target="../net/net.py").shapes["fc.weight"] == (2, 6)
