"""What dotgrad takes from torch's private parts. A failure here names what a new torch dropped."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from tests.support import ROOT, need_module

torch = need_module("torch")

PRODUCER = ROOT / "dotgrad/producer"
INTERNALS = PRODUCER / "internals"
SHARDING = INTERNALS / "sharding.py"
PRIVATE = re.compile(r"\._(?!_|replace$|asdict$|fields$)")
NOT_TORCHS = re.compile(r"(self|sys|os|warnings|owner|stated)\.")


def private_names(*paths):
    """Each private name in these files as it is written there, such as `node._sequence_nr`."""
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    names |= {
        f"{node.module}.{each.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for each in node.names
    }
    return sorted(
        name
        for name in names
        if PRIVATE.search(name) and re.fullmatch(r"[\w.]+", name) and not NOT_TORCHS.match(name)
    )


def samples():
    """For each variable of the module that has private attributes, an object of its kind."""
    for module in ("torch._dynamo", "torch.distributed", "torch.utils.checkpoint"):
        importlib.import_module(module)
    tensor = torch.ones(2, requires_grad=True).exp()
    return {
        "torch": torch,
        "overrides": torch.overrides,
        "tensor": tensor,
        "op": torch.ops.aten.add_.Tensor,
        "storage": tensor.untyped_storage(),
        "dtensor": importlib.import_module("torch.distributed.tensor").DTensor,
        "func": torch.ops.aten.add.Tensor,
        "node": tensor.grad_fn,
        "module": torch.nn.Linear(1, 1),
        "scaler": torch.amp.GradScaler("cpu"),
    }


@pytest.mark.parametrize("name", private_names(*sorted({*INTERNALS.glob("*.py")} - {SHARDING})))
def test_torch_still_has(name):
    variable, *attributes = name.split(".")
    value = samples()[variable]
    for attribute in attributes:
        assert hasattr(value, attribute), f"torch {torch.__version__} has dropped {name}"
        value = getattr(value, attribute)


@pytest.mark.parametrize(
    "name",
    re.findall(
        r'(?:attrgetter|methodcaller)\("(\w+)', (INTERNALS / "__init__.py").read_text("utf-8")
    ),
)
def test_an_object_of_torch_still_has(name):
    assert any(hasattr(value, name) for value in samples().values()), f"torch has dropped {name}"


def test_fsdp_still_has_its_state():
    """Its objects need a process group, so its source is searched."""
    folder = Path(torch.__file__).parent / "distributed/fsdp/_fully_shard"
    source = "".join(path.read_text("utf-8") for path in folder.glob("*.py"))
    names = set(re.findall(r"\.(_[a-z]\w+)", SHARDING.read_text("utf-8")))
    assert [name for name in names if name not in source] == []


def test_private_names_are_used_nowhere_else():
    others = [path for path in PRODUCER.rglob("*.py") if INTERNALS not in path.parents]
    assert {path.name: found for path in others if (found := private_names(path))} == {}


def test_what_is_looked_up_by_a_string_is_still_there():
    from dotgrad.producer import internals

    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    assert internals.scaler_factor(scaler) == 8, "GradScaler has dropped _scale"
    power = torch.ones(2, requires_grad=True).pow(3)
    assert internals.saved_value(power.grad_fn, "exponent") == 3, "nodes have dropped _saved_*"
