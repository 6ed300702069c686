"""FLOPs against torch's own counter, and the tables that hold them."""

import csv
import io

import pytest

import dotgrad
from tests.support import CORPUS, cli, need_module

torch = need_module("torch")
nn, F = torch.nn, torch.nn.functional
FlopCounterMode = need_module("torch.utils.flop_counter").FlopCounterMode
attention = need_module("torch.nn.attention")


class Calling(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.held = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.held, *inputs)


def cross(attn, x, memory):
    return attn(x, memory, memory)[0]


CASES = {
    "linear": (lambda: nn.Linear(6, 5), [(2, 3, 6)]),
    "grouped convolution": (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), [(2, 4, 9, 9)]),
    "transposed convolution": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), [(2, 4, 9)]),
    "broadcast product": (lambda: Calling(torch.matmul), [(2, 1, 3, 4), (5, 4, 6)]),
    "baddbmm": (lambda: Calling(torch.baddbmm), [(2, 3, 5), (2, 3, 4), (2, 4, 5)]),
    "einsum": (
        lambda: Calling(lambda a, b: torch.einsum("...ik,...jk->...ij", a, b)),
        [(2, 3, 4), (2, 5, 4)],
    ),
    "tensordot": (lambda: Calling(torch.tensordot), [(2, 3, 4), (3, 4, 5)]),
    "attention": (
        lambda: Calling(F.scaled_dot_product_attention),
        [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)],
    ),
    "cross-attention": (
        lambda: Calling(cross, nn.MultiheadAttention(8, 2)),
        [(5, 2, 8), (7, 2, 8)],
    ),
    "GRU": (lambda: nn.GRU(3, 4, num_layers=2, bidirectional=True), [(5, 2, 3)]),
}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_total_is_that_of_torchs_counter(case, is_frozen):
    build, shapes = CASES[case]
    model = build().requires_grad_(not is_frozen)
    inputs = [torch.randn(shape, requires_grad=not is_frozen) for shape in shapes]
    # The counter does not know the CPU's fused attention.
    with (
        attention.sdpa_kernel(attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(*inputs)
    ranking = dotgrad.top(dotgrad.capture(model, *inputs), by="flops")
    assert ranking.total == counter.get_total_flops() > 0


def test_a_call_of_unknown_cost_is_listed():
    model = Calling(lambda linear, x: torch.linalg.inv(linear(x)).rsqrt(), nn.Linear(3, 3))
    notes = " ".join(dotgrad.top(dotgrad.capture(model, torch.randn(3, 3)), by="flops").notes)
    assert "inv" in notes
    assert "rsqrt" not in notes


def test_a_depth_gives_totals_by_module():
    result = cli("top", CORPUS / "decoder.dot", "--by", "flops", "--depth", 1, "-f", "csv")
    flops = {row["module"]: int(row["FLOPs"]) for row in csv.DictReader(io.StringIO(result.stdout))}
    tokens, width = 2 * 16, 64
    layer = tokens * (4 + 9) * width**2 + 2 * tokens * 16 * width
    assert flops == {"layers": 2 * 4 * layer, "head": 2 * tokens * width * 500}


def test_names_stay_text_in_tables():
    model = nn.Sequential()
    model.add_module("=a_b&c,{%}", nn.Linear(2, 2))
    ranking = dotgrad.top(dotgrad.capture(model, torch.ones(2)), by="params", depth=1)
    assert r"=a\_b\&c,\{\%\}" in dotgrad.render(ranking, "latex").decode()
    [row] = csv.DictReader(io.StringIO(dotgrad.render(ranking, "csv").decode()))
    assert row["module"] == "'=a_b&c,{%}"


def test_a_diff_notes_the_change():
    result = cli("diff", CORPUS / "residual_cnn.dot", CORPUS / "residual_cnn_deeper.dot")
    assert "FLOPs" in result.stdout


def test_a_wrapper_is_no_cause_of_a_change():
    def model(width):
        return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, width))

    wrapped = Calling(lambda inner, x: inner(x), model(3))
    result = dotgrad.diff(*(dotgrad.capture(each, torch.ones(4)) for each in (model(2), wrapped)))
    [note] = [note for note in result.notes if note.startswith("FLOPs")]
    assert note.endswith("(+128 FLOPs)")
