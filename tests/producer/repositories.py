"""Small repositories that a test writes, and what `export` makes of them."""

import json
import shlex
import textwrap
from pathlib import Path

from tests.support import cli

HEADER = "import torch\nfrom torch import nn\nimport torch.nn.functional as F\n"


def write(files):
    """Into the working directory. A lone text is `model.py`."""
    for name, text in ({"model.py": files} if isinstance(files, str) else files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(HEADER * name.endswith(".py") + textwrap.dedent(text), "utf-8")


def module(arguments, layers, inputs, result, name="Net"):
    """The source of a class. `layers` and `result` may be several statements, with `;` between."""
    return (
        f"class {name}(nn.Module):\n"
        f"    def __init__(self, {arguments}):\n        super().__init__()\n        {layers}\n"
        f"    def forward(self, {inputs}):\n        {result}\n"
    )


class Export:
    def __init__(self, *options, target="model.py"):
        self.result = cli("export", target, "-f", "json", *options)
        self.notes = self.result.stderr

    @property
    def graph(self):
        assert self.result.exit_code == 0, self.notes
        return json.loads(self.result.stdout)

    @property
    def shapes(self):
        """Of the parameters and inputs, by name."""
        nodes = self.graph["nodes"]
        return {node["name"]: tuple(node["shape"]) for node in nodes if node.get("role")}

    @property
    def stand_ins(self):
        return self.graph["graph"]["facts"].get("stand_ins", "")

    @property
    def command(self):
        """The arguments of the one command in the notes."""
        (line,) = (line for line in self.notes.splitlines() if line.startswith("  dotgrad "))
        return shlex.split(line)[1:]
