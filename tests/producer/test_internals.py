"""What dotgrad takes from torch's private parts. A failure here names what a new torch dropped."""

import ast
import importlib
import re

import pytest

from tests.support import ROOT, need_module

torch = need_module("torch")

SOURCE = ROOT / "dotgrad/producer/internals.py"
PRIVATE = re.compile(r"\._[^_]")


def private_names():
    """Each private name in the module as it is written there, such as `node._sequence_nr`."""
    nodes = ast.walk(ast.parse(SOURCE.read_text(encoding="utf-8")))
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    return sorted(name for name in names if PRIVATE.search(name) and re.fullmatch(r"[\w.]+", name))


def samples():
    """For each variable of the module that has private attributes, an object of its kind."""
    for module in ("torch._dynamo", "torch.distributed", "torch.utils.checkpoint"):
        importlib.import_module(module)
    tensor = torch.ones(2, requires_grad=True).exp()
    return {
        "torch": torch,
        "tensor": tensor,
        "node": tensor.grad_fn,
        "module": torch.nn.Linear(1, 1),
        "scaler": torch.amp.GradScaler("cpu"),
    }


@pytest.mark.parametrize("name", private_names())
def test_torch_still_has(name):
    variable, *attributes = name.split(".")
    value = samples()[variable]
    for attribute in attributes:
        assert hasattr(value, attribute), f"torch {torch.__version__} has dropped {name}"
        value = getattr(value, attribute)


def test_what_is_looked_up_by_a_string_is_still_there():
    from dotgrad.producer import internals

    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    assert internals.scaler_factor(scaler) == 8, "GradScaler has dropped _scale"
    power = torch.ones(2, requires_grad=True).pow(3)
    assert internals.saved_value(power.grad_fn, "exponent") == 3, "nodes have dropped _saved_*"
