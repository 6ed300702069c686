"""A run says how its odd block differs, and is silent about what is no difference."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import dotgrad
from dotgrad.view.build import view_of
from tests.oracle.functions import band, table

X = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, state, x):
        return self.second(self.function(self.first(state), x)).tanh() + state


class Stack(nn.Module):
    def __init__(self, functions, start=torch.sin, given=lambda x, _: x):
        super().__init__()
        self.start, self.given = start, given
        self.blocks, self.head = nn.ModuleList(map(Block, functions)), nn.Linear(6, 1)

    def forward(self, x):
        state = self.start(x)
        for index, block in enumerate(self.blocks):
            state = block(state, self.given(x, index))
        return self.head(state)


def marks(model, *others):
    boxes = view_of(dotgrad.collapse(dotgrad.capture(model, X, *others))).boxes()
    (run,) = [box for box in boxes if box.block and box.block.kind == "run"]
    assert len(run.block.instances) == len(model.blocks)
    return [each for each in run.details[1:] if "params" not in each and "→" not in each]


def window(size):
    return lambda h, _: h @ (h.mT @ h).masked_fill(~band(1 - size, 0), 0)


def without_gradient(h, x):
    with torch.no_grad():
        return h * x


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (lambda h, x: h * x[:, :1], lambda h, x: h * x[:, -1:], "Slice index [:, -1:]"),
        (lambda h, x: h.softmax(-1), lambda h, x: h.softmax(1), "Softmax dim 1"),
        (lambda h, x: h * table(9), lambda h, x: h * table(10), "the constant has other values"),
        (window(3), window(2), "window 2"),
        (
            lambda h, x: h @ x[0].T @ x,
            lambda h, x: h @ x[0].view(6, 4) @ x,
            "View instead of Transpose",
        ),
        (lambda h, x: h * x, lambda h, x: h.detach() * x, "extra Detach"),
        (lambda h, x: h * x, without_gradient, "runs under no_grad"),
    ],
)
def test_the_odd_block_is_named_in_words(usual, odd, words):
    assert marks(Stack([usual, usual, usual, odd, usual]))[0] == f"3 differs: {words}"


def test_what_the_caller_picks_for_a_block_counts_too():
    model = Stack([torch.mul] * 5, given=lambda x, index: x[:, -1:] if index == 2 else x[:, :1])
    assert marks(model) == ["2 differs: Slice index [:, -1:]"]


def test_a_setting_that_grows_is_said():
    assert marks(Stack([lambda h, x, at=at: h * 2**at for at in range(1, 5)])) == [
        "Mul constant from 2 to 16"
    ]


@pytest.mark.parametrize(
    "model",
    [
        Stack([torch.mul] * 4, given=lambda x, index: x[:, index : index + 1]),
        Stack([lambda h, x, at=at: h * x[:, at, None] for at in range(4)]),
        Stack([lambda h, x, at=at: h * table(9)[at] for at in range(4)]),
        Stack([lambda h, x, at=at: h + at for at in range(4)]),
        Stack([torch.mul] * 4, start=torch.zeros_like),
    ],
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_what_is_no_difference_is_not_marked(model, is_frozen):
    model.blocks.requires_grad_(not is_frozen)
    assert marks(model) == []


@pytest.mark.parametrize("with_calls", [True, False])
def test_the_outline_differs_where_only_long_edges_are_crossed(with_calls):
    class Skips(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.order = order
            self.down, self.up = (nn.ModuleList(nn.Linear(6, 6) for _ in order) for _ in range(2))

        def forward(self, x):
            skips = [x := layer(x).relu() for layer in self.down]
            for layer, at in zip(self.up, self.order, strict=True):
                x = layer(x).relu() * skips[at]
            return x

    def outline(order):
        model = Skips(order)
        graph = dotgrad.capture(model, X) if with_calls else dotgrad.from_tensor(model(X), model)
        return dotgrad.render(dotgrad.collapse(graph), "text")

    usual = [*reversed(range(30))]
    assert outline(usual) == outline(usual)
    assert outline([usual[1], usual[0], *usual[2:]]) != outline(usual)


def test_a_result_of_the_last_block_that_nothing_uses_is_no_difference():
    class Streams(nn.Sequential):
        def forward(self, text, image):
            both = super().forward(torch.cat([text, image], 1))
            return both[:, :1], both[:, 1:]

    class Joint(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Streams(nn.Linear(6, 6), nn.ReLU()) for _ in range(4))

        def forward(self, x):
            text, image = x[:, :1].sin(), x.cos()
            for block in self.blocks:
                text, image = block(text, image)
            return image

    assert marks(Joint()) == []


def test_of_two_blocks_only_the_next_index_is_a_loop():
    def two(index):
        return marks(Stack([lambda h, x, at=at: h * x[:, at, None] for at in (0, index)]))

    assert (two(1), two(2)) == ([], ["1 differs: Select index [:, 2, None]"])


def test_a_setting_of_a_layer_with_weights_is_no_loop_index():
    model = Stack([torch.mul] * 4)
    for at, block in enumerate(model.blocks, 1):
        block.first = nn.Conv1d(4, 4, 3, padding="same", dilation=at)
    assert marks(model) == ["Conv dilation from 1 to 4"]


def test_weights_that_change_places_are_said():
    model = Stack([torch.mul] * 4)
    for at, block in enumerate(model.blocks):
        block.first = norm = nn.LayerNorm(6)
        names = ["bias", "weight"] if at == 2 else ["weight", "bias"]
        norm.forward = partial(
            functional.layer_norm,
            normalized_shape=[6],
            **dict(zip(names, norm.parameters(), strict=True)),
        )
    assert marks(model) == ["2 differs: other wiring"]


def test_blocks_that_take_other_masks_of_the_data_are_said():
    masks = {}

    def given(x, index):
        masks.update({} if index else {0: x > 0, 1: x > 1})
        return masks[index % 2]

    model = Stack([lambda h, mask: h.masked_fill(mask, 0)] * 4, given=given)
    assert marks(model) == ["1 and 3 differ: takes Gt 2"]


def test_a_first_block_whose_input_needs_no_gradient_is_in_the_run():
    class Times(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return x * factor

    class Scaled(Block):
        def forward(self, state, _):
            return self.second(Times.apply(state, self.first.bias.exp()))

    model = Stack([])
    model.blocks.extend(Scaled(None) for _ in range(3))
    assert marks(model) == []


def test_a_move_before_or_after_a_run_marks_no_block():
    class Moved(Stack):
        def forward(self, x):
            state = x.sin().transpose(0, 1)
            for block in self.blocks:
                state = block(state, None)
            return state.flatten(1)

    assert marks(Moved([lambda h, _: h.relu()] * 4)) == []


def test_a_loop_of_a_model_without_submodules_is_one_run():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(torch.eye(6)) for _ in range(2))

        def forward(self, x):
            state = torch.zeros(3, 6)
            for step in range(4):
                state = torch.tanh(x[:, step] @ self.first + state @ self.second)
            return state

    figure = dotgrad.collapse(dotgrad.capture(Recurrent(), X))
    boxes = [box for box in view_of(figure).panels[0].boxes() if box.role in ("op", "block")]
    assert [box.title for box in boxes] == ["Zeros", "Linear, Add, … ×4"]
    assert "differ" not in " ".join(boxes[1].details)


def test_a_wrapper_around_a_block_is_no_difference():
    class Plain(Block):
        def __init__(self):
            super().__init__(torch.mul)

        def forward(self, x):
            return super().forward(x, x)

    model = nn.Sequential(Plain(), nn.Tanh(), nn.Sequential(Plain()), nn.ReLU())
    text = dotgrad.render(dotgrad.collapse(dotgrad.capture(model, X)), "text").decode()
    assert text.count("Plain") > 1
    assert "differ" not in text


def test_a_split_of_the_input_belongs_to_the_block_that_makes_it():
    class Halves(Block):
        def forward(self, state, _):
            left, right = state.chunk(2, 1)
            return torch.cat([self.first(right).relu(), left], 1)

    model = Stack([])
    model.blocks.extend(Halves(None) for _ in range(4))
    assert marks(model) == []


def test_one_split_that_serves_every_block_marks_none():
    class Steps(Stack):
        def forward(self, x):
            state = x[:, 0].sin()
            for block, row in zip(self.blocks, x.unbind(1), strict=True):
                state = block(state, row)
            return state

    assert marks(Steps([torch.mul] * 4)) == []


def test_blocks_that_share_another_slice_are_said():
    slices = []

    def given(x, index):
        slices.extend([] if index else [x[:, :1], x[:, -1:]])
        return slices[-2:][index % 2]

    assert marks(Stack([torch.mul] * 4, given=given)) == ["1 and 3 differ: takes Slice 2"]


class Symmetric(nn.Module):
    """A loss over pairs of two views, which starts from a number."""

    def __init__(self, *pairs):
        super().__init__()
        self.blocks = pairs
        self.online, self.target = (nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))

    def forward(self, x, y):
        views, loss = (x, y), 2
        for a, b in self.blocks:
            loss = loss - (self.online(views[a]) @ self.target(views[b]).mT).mean()
        return loss


def test_blocks_that_swap_their_inputs_are_said():
    assert marks(Symmetric((0, 1), (1, 0)), -X) == ["1 differs: its inputs are swapped"]
    assert marks(Symmetric((0, 1), (0, 1)), -X) == []


def test_a_float_mask_of_zeros_and_ones_is_not_the_boolean_one():
    def attention(dtype):
        attend = nn.functional.scaled_dot_product_attention
        return lambda h, x: attend(h, x, x, band(-4, 0)[:4, :4].to(dtype))

    usual, odd = attention(torch.bool), attention(torch.float32)
    assert not torch.allclose(usual(X, X), odd(X, X))
    assert marks(Stack([usual, usual, odd, usual]))[-1] == "2 differs: mask 1 where causal"
    first, second = (dotgrad.capture(Stack([each]), X) for each in (usual, odd))
    assert dotgrad.render(first, "text") != dotgrad.render(second, "text")


def test_only_the_block_whose_gradient_mode_differs_is_named():
    usual = [without_gradient] * 4
    odd = Stack([without_gradient, without_gradient, torch.mul, without_gradient])
    assert marks(odd) == [
        "2 differs: runs with gradients on",
        "2 differs: gradients reach all its layers",
    ]
    (change,) = dotgrad.diff(dotgrad.capture(Stack(usual), X), dotgrad.capture(odd, X)).changes
    assert change.text.startswith("no_grad removed around blocks.2;")


def test_a_block_that_takes_the_input_in_place_of_the_state_is_marked():
    class Joined(nn.Linear):
        def forward(self, state, x):
            joined = torch.cat([x if self.is_odd else state, x], -1)
            return super().forward(state).tanh() + joined.sum(-1, keepdim=True)

    def stack(odd):
        model = Stack([])
        model.blocks.extend(Joined(6, 6) for _ in range(5))
        for index, block in enumerate(model.blocks):
            block.is_odd = index == odd
        return model

    assert marks(stack(None)) == []
    assert marks(stack(3)) == ["3 differs: other wiring"]
    (change,) = dotgrad.diff(*(dotgrad.capture(stack(odd), X) for odd in (3, None))).changes
    assert change.text.startswith("input of Cat rewired in blocks.3")


@pytest.mark.parametrize(
    ("convolutions", "words"),
    [
        ([(4, 3, 1), (4, 3, 2), (4, 3, 4), (4, 3, 8)], "Conv dilation from 1 to 8"),
        ([(4, 3, 1), (4, 3, 1), (6, 5, 1), (4, 3, 1)], "2 differs: kernel 5"),
    ],
)
def test_a_setting_is_said_though_another_varies_with_it(convolutions, words):
    class Dilated(nn.Module):
        def __init__(self, width, kernel, dilation):
            super().__init__()
            self.up = nn.Conv1d(4, width, 1)
            self.down = nn.Conv1d(width, 4, kernel, 1, dilation * (kernel // 2), dilation)

        def forward(self, state, _):
            return state + self.down(self.up(state).relu())

    model = Stack([])
    model.blocks.extend(Dilated(*each) for each in convolutions)
    assert words in marks(model)
