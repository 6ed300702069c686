"""An export with `--grads` against one without, where the first layers are frozen."""

import random
from collections import OrderedDict

import pytest

import dotgrad
from tests.diff.test_sentences import told
from tests.support import ROOT, need_module

torch = need_module("torch")
nn, F = torch.nn, torch.nn.functional

X = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return (x + x).abs()

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def written_in_part(block, x):
    y = block.fc(x) * 1
    y[:, 0] = x[:, 1]
    return y


STEPS = {
    "plain": lambda block, x: block.fc(x),
    "skip": lambda block, x: x + block.fc(x),
    "difference": lambda block, x: x - block.fc(x),
    "swapped": lambda block, x: block.fc(x) - x,
    "scaled": lambda block, x: block.fc(x) * 2,
    "transposed": lambda block, x: block.fc(x).mT,
    "in place": lambda block, x: block.fc(x).relu_(),
    "product": lambda block, x: block.fc(x) @ x,
    "attention": lambda block, x: F.scaled_dot_product_attention(x, block.fc(x), x),
    "masked": lambda block, x: block.fc(x).masked_fill(x > 0, 0.0),
    "second half": lambda block, x: block.fc(x.repeat(1, 1, 2).chunk(2, -1)[1]),
    "function": lambda block, x: Twice.apply(block.fc(x)),
    "written": written_in_part,
}


class Block(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.fc = STEPS[step], nn.Linear(4, 4)

    def forward(self, x):
        return self.step(self, x)


def exported(steps, frozen, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*map(Block, steps), nn.Linear(4, 2))
    model[:frozen].requires_grad_(False)
    return dotgrad.capture(model, X, **options)


@pytest.mark.parametrize("seed", range(25))
def test_measuring_one_side_changes_no_sentence(seed):
    rng = random.Random(seed)
    steps, frozen = rng.choices([*STEPS], k=3), rng.randint(1, 3)
    edited, at = steps.copy(), rng.randrange(frozen)
    edited[at] = rng.choice([step for step in STEPS if step != steps[at]])
    before, after = exported(steps, frozen), exported(edited, frozen)
    measured = exported(edited, frozen, grads=True)
    assert told(after, measured) == []
    assert told(before, measured) == told(before, after) != []
    assert told(measured, before) == told(after, before)


@pytest.mark.parametrize("suffix", ["dot", "json"])
def test_a_stored_file_tells_the_same_by_its_own_ids(tmp_path, suffix):
    dotgrad.write(exported(["plain", "skip"], 2, grads=True), tmp_path / f"skip.{suffix}")
    measured = dotgrad.read(tmp_path / f"skip.{suffix}")
    result = dotgrad.diff(measured, exported(["plain", "plain"], 2))
    assert [change.text for change in result.changes] == ["skip connection removed in 1 (1 call)"]
    assert [measured.nodes[node].op for node in result.removed] == ["AddBackward0"]
    assert set(result.removed) <= set(result.changes[0].before)
    assert [result.figure.before.changes[node] for node in result.removed] == ["removed"]
    assert b"skip connection removed" in dotgrad.render(result, "html")


@pytest.mark.parametrize("suffix", ["dot", "json"])
def test_measured_files_of_version_2_still_compare(suffix):
    stored = dotgrad.read(ROOT / f"tests/frozen/measured-2.{suffix}")
    result = dotgrad.diff(stored, exported(["skip"], 1))
    assert result.equal
    assert "the frozen layers that only --grads gave a gradient" in result.notes[-1]
    edited = exported(["plain"], 1, grads=True)
    assert told(stored, edited) == ["skip connection removed in 0 (1 op)"]


def test_an_extension_that_only_the_gradient_shows_is_no_change():
    class Extended(nn.Module):
        def __init__(self, act):
            super().__init__()
            self.act, self.stem = act, nn.Linear(4, 4).requires_grad_(False)
            self.head = nn.Linear(4, 2)

        def forward(self, x):
            h = self.stem(x)
            with torch._C.DisableTorchFunction():  # As in C++, no call is seen.
                h = h.sin().exp()
            return self.head(self.act(h))

    plain, measured = (dotgrad.capture(Extended(F.relu), X, grads=x) for x in (False, True))
    for graphs in ((plain, measured), (measured, plain)):
        result = dotgrad.diff(*graphs)
        assert result.equal
        assert any("No torch call that was seen" in note for note in result.notes)
    for act in (F.gelu, lambda h: Twice.apply(h.relu())):
        result = dotgrad.diff(plain, dotgrad.capture(Extended(act), X, grads=True))
        assert len(result.changes) == 1
        assert dotgrad.render(result, "dot")


def test_inputs_that_change_places_are_seen():
    class Towers(nn.Module):
        def __init__(self, crossed):
            super().__init__()
            self.crossed, self.left, self.right = crossed, nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, y):
            return self.left(y if self.crossed else x) - self.right(x if self.crossed else y)

    straight = dotgrad.capture(Towers(False), X, -X)
    crossed = [dotgrad.capture(Towers(True), X, -X, grads=grads) for grads in (False, True)]
    assert told(straight, crossed[1]) == told(straight, crossed[0]) != []


def test_values_are_compared_in_the_frozen_layers():
    plain = exported(["plain", "skip"], 2, values=True)
    assert dotgrad.diff(plain, exported(["plain", "skip"], 2, values=True, grads=True)).values.equal
    other = exported(["plain", "difference"], 2, values=True, grads=True)
    assert dotgrad.diff(plain, other).values.where.startswith("1")


def test_saved_memory_is_compared_by_module_when_all_ops_of_one_graph_share_a_module():
    torch = need_module("torch")

    class Stack(torch.nn.Module):
        def __init__(self, depth, is_shifted):
            super().__init__()
            self.blocks = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(depth)])
            self.is_shifted = is_shifted

        def forward(self, x):
            return self.blocks(x) + 1 if self.is_shifted else self.blocks(x)

    before, after = (dotgrad.capture(Stack(*each), torch.ones(2, 4)) for each in ((2, 0), (5, 1)))
    assert "saved memory: 64 B → 160 B, in blocks.2–4 (+96 B)" in dotgrad.diff(before, after).notes


def test_a_renamed_module_is_not_named_as_the_cause_of_a_cost():
    def model(name, width):
        layers = {name: nn.Linear(4, 16), "head": nn.Linear(16, width)}
        return dotgrad.capture(nn.Sequential(OrderedDict(layers)), torch.ones(2, 4))

    notes = dotgrad.diff(model("stem", 2), model("body", 3)).notes
    assert "FLOPs: 384 FLOPs → 448 FLOPs, in head (+64 FLOPs)" in notes
