import pytest

import dotgrad
from dotgrad.view.build import view_of
from tests.nets import parse
from tests.readers.samples import SAMPLES
from tests.support import need_module

torch = need_module("torch")
torchinfo = need_module("torchinfo")
nn = torch.nn


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.stem = nn.Linear(4, 400).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(400, width), nn.ReLU())
        self.head = nn.Linear(width, width)

    def forward(self, x):
        return self.head(self.head(self.body(self.stem(x * self.scale))))


def table(model, **options):
    return str(torchinfo.summary(model, (2, 4), device="cpu", **{"verbose": 0} | options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"verbose": 2},
        {"row_settings": ["ascii_only", "depth"]},
        {"row_settings": ["var_names"]},
        {"row_settings": []},
        {"row_settings": ["ascii_only"]},
        {"col_names": ["num_params", "input_size", "kernel_size", "output_size", "params_percent"]},
    ],
)
def test_layers_shapes_and_parameters(options):
    graph = parse(table(Net(), **options))
    assert [(node.op, node.shape) for node in graph.nodes if node.op] == [
        ("Linear", (2, 400)),
        ("Linear", (2, 8)),
        ("ReLU", (2, 8)),
        ("Linear", (2, 8)),
        ("Linear", (2, 8)),
    ]
    assert graph.parameter_count() == sum(each.numel() for each in Net().parameters())
    assert len(graph.caveats) == 1


def test_the_hierarchy_and_what_is_frozen():
    graph = parse(table(Net(), row_settings=["var_names", "depth"]))
    assert graph.classes == {name: type(each).__name__ for name, each in Net().named_modules()}
    assert [node.owner for node in graph.nodes if node.status == "frozen"] == ["stem"]


class Joined(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


def test_a_block_has_the_shape_of_its_own_row():
    blocks = Joined(nn.Linear(4, 3), nn.ReLU()), Joined(nn.Linear(7, 5), nn.ReLU())
    figure = dotgrad.collapse(parse(table(nn.Sequential(*blocks, nn.Linear(12, 1)))))
    texts = [" ".join(box.details) for box in view_of(figure).boxes() if box.block]
    assert [text.partition("→ ")[2] for text in texts] == ["2×7", "2×12"]


def test_diff_sees_a_wider_layer():
    assert dotgrad.diff(parse(table(Net())), parse(table(Net()))).equal
    assert not dotgrad.diff(parse(table(Net())), parse(table(Net(9)))).equal


def test_missing_rows_are_said():
    lines = SAMPLES["torchinfo"].splitlines()
    assert "the total is 130" in parse("\n".join(lines[:5] + lines[6:])).caveats[-1]
    assert "stops before" in parse("\n".join(lines[:6])).caveats[-1]


@pytest.mark.parametrize("units", ["AUTO", "MEGABYTES", "GIGABYTES"])
def test_a_rounded_total_is_no_disagreement(units):
    summary = torchinfo.summary(nn.Sequential(nn.Linear(4, 300_007), nn.ReLU()), (2, 4), verbose=0)
    summary.formatting.params_units = torchinfo.Units[units]
    assert len(parse(str(summary)).caveats) == 1


def test_the_table_of_torchsummary():
    rows = [("Linear-1", [-1, 400], 2000), ("ReLU-2", [-1, 400], 0), ("Block-3", [-1, 400], 0)]
    rows += [("LSTM-4", [[-1, 8], [-1, 2]], 0), ("Linear-5", [-1, 2], 18)]
    lines = ["-" * 64, f"{'Layer (type)':>20}  {'Output Shape':>25} {'Param #':>15}", "=" * 64]
    lines += [f"{name:>20}  {shape!s:>25} {count:>15,}" for name, shape, count in rows]
    graph = parse("\n".join([*lines, "=" * 64, "Total params: 2,018"]))
    assert [(node.module, node.shape) for node in graph.nodes if node.op] == [
        ("Linear_1", (None, 400)),
        ("ReLU_1", (None, 400)),
        ("Block_1", (None, 400)),
        ("LSTM_1", (None, 8)),
        ("Linear_2", (None, 2)),
    ]
    assert graph.parameter_count() == 2018
    assert graph.caveats[1:] == [graph.caveats[-1].partition(":")[0] + ": Block"]
