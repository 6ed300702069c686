"""A figure has the modules, helpers and names of the code that made the graph."""

import pytest

import dotgrad
from dotgrad.model.hierarchy import ops_in
from tests.figures.drawn import Drawn, exported, figure
from tests.support import need_module

torch = need_module("torch")
nn = torch.nn

MODELS = [("mixture", "SparseDecoder"), ("denoiser", "Denoiser"), ("unet", "UNet")]


@pytest.fixture(scope="module")
def denoiser():
    return Drawn(dotgrad.collapse(exported("denoiser", "Denoiser")))


@pytest.mark.parametrize(("file", "model"), MODELS)
def test_the_figure_is_as_it_was(file, model, golden):
    drawn = Drawn(dotgrad.collapse(exported(file, model)))
    golden(f"{file}_boxes.txt", "".join(f"{box.text}\n" for box in drawn.boxes))


@pytest.mark.parametrize(("file", "model"), MODELS)
@pytest.mark.parametrize("suffix", ["json", "dot"])
def test_a_stored_graph_draws_as_the_live_one(file, model, suffix, tmp_path):
    graph = exported(file, model)
    dotgrad.write(graph, tmp_path / f"graph.{suffix}")
    stored = dotgrad.read(tmp_path / f"graph.{suffix}")
    assert stored.invocations == graph.invocations
    outlines = [dotgrad.render(dotgrad.collapse(each), "text") for each in (graph, stored)]
    assert outlines[0] == outlines[1]


def many_classes(count):
    def stage(number):
        layers = [layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.LayerNorm(4))]
        activations = [nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU, nn.ELU, nn.Sigmoid]
        layers.insert(number // 6, activations[number % 6]())
        return type(f"Stage{number}", (nn.Sequential,), {})(*layers)

    return nn.Sequential(*map(stage, range(count)))


def test_a_large_model_keeps_to_a_page_and_names_its_whole_first_level():
    drawn = figure(many_classes(14), torch.ones(2, 4))
    assert {f"Stage{number}" for number in range(14)} <= set(drawn.titles)
    assert 30 < len(drawn.boxes) <= 50
    assert drawn.longer_side <= 1200
    assert drawn.crossings <= 3


def test_a_depth_lifts_the_limit():
    assert len(figure(many_classes(14), torch.ones(2, 4), depth=1).boxes) > 14 * 7


def test_a_helper_without_parameters_is_one_closed_box(denoiser):
    assert [box.text for box in denoiser.titled("sinusoids")] == ["sinusoids · → 2×64"]
    assert denoiser.titled("modulate")
    assert not {"Sin", "Cos", "Mul"} & set(denoiser.titles)


def test_inputs_and_outputs_have_the_names_in_the_code(denoiser):
    assert {"latent", "time", "text", "x", "c", "noise"} <= set(denoiser.titles)


def test_several_outputs_have_the_names_in_the_return_statement():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 3)

        def forward(self, x):
            mean, spread = self.left(x), self.right(x)
            return mean, spread

    drawn = figure(Encoder(), torch.ones(5, 4))
    assert drawn.titled("mean")[0].lines[1] == "5×2"
    assert drawn.titled("spread")[0].lines[1] == "5×3"


def test_a_learned_tensor_that_enters_the_flow_has_a_box(denoiser):
    assert denoiser.titled("positions")[0].lines[1] == "1×16×64 · learned"


def test_a_unet_is_a_u_with_every_resolution_and_level_skips():
    drawn = Drawn(dotgrad.collapse(exported("unet", "UNet")))
    down = [drawn.named(name) for name in ("stem", "down.0", "down.1", "down.2")]
    up = [drawn.named(name) for name in ("up.2", "up.1", "up.0")]
    shapes = [box.text.partition("→ ")[2] for box in down]
    assert shapes == ["2×8×32×32", "2×16×16×16", "2×32×8×8", "2×64×4×4"]
    assert [box.y for box in down] == sorted(box.y for box in down)
    for left, right in zip(down, up, strict=False):
        assert left.y == pytest.approx(right.y, abs=2)
        assert left.x < right.x
    assert drawn.crossings == 0


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(self.linear(x)).relu()


def test_parallel_branches_do_not_look_serial():
    class Parallel(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList(Branch() for _ in range(4))

        def forward(self, x):
            return torch.cat([branch(x) for branch in self.branches], -1)

    [run] = figure(Parallel(), torch.ones(2, 4)).titled("Branch ×4")
    assert "in parallel" in run.text


def test_a_value_that_many_boxes_take_is_named_where_it_enters():
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x, c):
            return self.linear(x) * c

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(1, 4)
            self.stages = nn.ModuleList(type(f"Stage{n}", (Conditioned,), {})() for n in range(8))

        def forward(self, x, time):
            c = self.embed(time)
            for stage in self.stages:
                x = stage(x, c)
            return x

    drawn = figure(Model(), torch.ones(2, 4), torch.ones(2, 1), depth=0)
    assert all("takes c" in drawn.named(f"stages.{n}").text for n in range(1, 8))
    assert "gives c" in drawn.named("embed").text
    assert len(drawn.edges) <= 11


def test_nothing_is_drawn_for_an_empty_tensor():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.key = nn.Linear(4, 4)

        def forward(self, x):
            return torch.cat([torch.tensor([]), self.key(x)]).tanh()

    drawn = figure(Cached(), torch.ones(2, 4))
    assert [title for title in drawn.titles if title != "Cat"] == ["x", "Linear", "Tanh", "output"]


def test_a_closed_box_gives_each_shape_that_it_returns():
    class Pooled(Branch):
        def forward(self, x):
            states = super().forward(x)
            return states, states[:, 0]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = Pooled(), nn.Linear(4, 1)

        def forward(self, x):
            states, pooled = self.encoder(x)
            return self.head(states), pooled

    assert figure(Model(), torch.ones(2, 3, 4)).named("encoder").text.endswith("→ 2×3×4, 2×4")


@pytest.mark.parametrize("factor", [1, 2])
def test_a_scale_of_one_is_not_drawn(factor):
    class Scaled(Branch):
        def forward(self, x):
            return super().forward(x) / factor

    assert ("Div" in figure(Scaled(), torch.ones(2, 4)).titles) == (factor != 1)


def test_a_constant_of_many_steps_is_drawn_as_if_all_its_users_were_listed(monkeypatch):
    class Steps(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = Branch()

        def forward(self, x):
            time = torch.zeros(4)
            for _ in range(100):
                time = time + 0.1
                x = self.step(x) * time
            return x

    def text():
        return dotgrad.render(dotgrad.collapse(dotgrad.capture(Steps(), torch.ones(2, 4))), "text")

    shortened = text()
    monkeypatch.setattr("dotgrad.layers.constants._KEPT_AT_EACH_END", 1000)
    assert shortened == text()


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_the_figure_of_a_function_holds_every_op(needs_gradient):
    def function(x, weight):
        for _ in range(4):
            x = (x.t() @ weight).relu()[:, :4]
        return x

    x, weight = torch.ones(4, 4, requires_grad=needs_gradient), torch.ones(4, 4, requires_grad=True)
    graph = dotgrad.capture(function, x, weight)
    held = ops_in(dotgrad.collapse(graph).items)
    assert sorted(held) == [index for index, node in enumerate(graph.nodes) if node.op]
    assert b"differs" not in dotgrad.render(dotgrad.collapse(graph), "text")
