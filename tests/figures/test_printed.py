"""The figure of a graph that torch printed says what the model does."""

import pytest

import dotgrad
from tests.figures.drawn import Drawn, figure
from tests.support import need_module

torch = need_module("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def draw(tmp_path):
    def read_and_draw(printed):
        (tmp_path / "printed.txt").write_text(str(printed))
        return Drawn(dotgrad.collapse(dotgrad.read(tmp_path / "printed.txt")))

    return read_and_draw


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = (
            nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU()) for _ in range(2)
        )
        self.up, self.last = nn.ConvTranspose2d(2, 2, 2, stride=2), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        for stage in (self.wide, self.deep):
            x = stage(torch.max_pool2d(x, 2))
        return self.last(self.up(x))


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_torchscript(draw):
    drawn = draw(torch.jit.trace(Pyramid(), torch.ones(2, 2, 8, 8)).inlined_graph)
    assert (drawn.named("up").title, drawn.named("last").title) == ("ConvTranspose", "Conv")
    assert "Add" not in drawn.titles
    assert "Not drawn: 2 unused ops." in drawn.texts
    # The pool is folded with each stage, but is in neither.
    assert drawn.titles.count("MaxPool") == 1
    assert "Block A" in drawn.texts


def test_a_decomposed_transposed_convolution(draw):
    model = nn.Sequential(nn.ConvTranspose2d(2, 2, 2), nn.Conv2d(2, 2, 1))
    drawn = draw(torch.export.export(model, (torch.ones(1, 2, 4, 4),)).run_decompositions())
    assert [title for title in drawn.titles if "Conv" in title] == ["ConvTranspose", "Conv"]


class Gated(nn.Module):
    def __init__(self, tied=True, reuses=False):
        super().__init__()
        self.words, self.both = nn.Embedding(7, 4), nn.Linear(4, 8)
        self.scores, self.reuses = nn.Linear(4, 7, bias=False), reuses
        if tied:
            self.scores.weight = self.words.weight

    def forward(self, ids):
        both = self.both(self.words(ids))
        value, gate = both.chunk(2, -1)
        return self.scores(value * gate) * (both.sum() if self.reuses else 2)


@pytest.mark.parametrize("tied", [True, False])
def test_an_exported_program(draw, tied):
    drawn = draw(torch.export.export(Gated(tied), (torch.zeros(3, dtype=torch.long),)))
    assert drawn.named("both").lines[-1] == "→ 3×8, split"
    assert drawn.named("tied to scores" if tied else "words").title == "Embedding"
    assert drawn.named("scores").title == "Linear"


@pytest.mark.parametrize("reuses", [True, False])
def test_a_result_that_is_also_used_whole_is_not_called_split(reuses):
    drawn = figure(Gated(reuses=reuses), torch.zeros(3, dtype=torch.long))
    assert drawn.named("both").lines[-1] == ("→ 3×8" if reuses else "→ 3×8, split in 2")
