"""A closed box says how it differs from the panels of its class."""

from tests.figures.drawn import figure
from tests.support import need_module

torch = need_module("torch")
nn = torch.nn


class Unit(nn.Module):
    def __init__(self, activation=None, swapped=False):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(4, 4), nn.LayerNorm(4), activation
        self.swapped = swapped

    def forward(self, x):
        x = self.linear(self.norm(x)) if self.swapped else self.norm(self.linear(x))
        return self.act(x) if self.act else x


def test_a_box_is_marked_exactly_if_no_panel_shows_its_inside(monkeypatch):
    monkeypatch.setattr("dotgrad.view.fitting._MOST_BOXES", 14)
    units = [Unit(), Unit(nn.ReLU()), Unit(), Unit(nn.Tanh()), Unit(), Unit(swapped=True)]
    drawn = figure(nn.Sequential(*units), torch.ones(2, 4))
    assert drawn.titles.count("Linear") == 1
    assert "as in 0" in drawn.texts
    notes = [drawn.named(str(at)).lines[2:-1] for at in range(6)]
    assert notes == [[], ["with ReLU"], [], ["with Tanh"], [], ["differs from the panel"]]


class Convolutions(nn.Module):
    def __init__(self, kernel, stride=1):
        super().__init__()
        self.wide, self.point = nn.Conv2d(4, 4, kernel, stride, kernel // 2), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.point(self.wide(x).relu())


def test_a_box_states_the_kernels_and_strides_that_its_panel_does_not_show():
    units = [Convolutions(3, 2), Convolutions(5, 2), Convolutions(3), Convolutions(3, 2)]
    between = [nn.ReLU(), nn.Tanh(), nn.GELU(), nn.SiLU()]  # These keep the units out of a run.
    layers = [layer for pair in zip(units, between, strict=True) for layer in pair]
    drawn = figure(nn.Sequential(*layers), torch.ones(1, 4, 32, 32))
    assert "as in 0" in drawn.texts
    notes = [drawn.named(str(at)).lines[2:-1] for at in (0, 2, 4, 6)]
    assert notes == [[], ["5×5"], ["without stride 2"], []]
