"""Where the numbers of two runs first differ."""

import json
import re
from pathlib import Path

import pytest

import dotgrad
from dotgrad.model.sketches import distance
from dotgrad.producer.capture.sketches import Sketcher
from dotgrad.testing import assert_same_graph
from dotgrad.view.build import view_of
from tests.diff import ports
from tests.diff.models import Decoder, eager, exported, kernel, nn, torch, with_lora
from tests.support import cli


def verdict(before, after, tolerance=None, **options):
    graphs = [exported(model, values=True, **options) for model in (before, after)]
    return dotgrad.diff(*graphs, tolerance=tolerance).values


def off_by_one():
    model = Decoder(5)
    model.layers[3].attn.mask = torch.ones(6, 6).tril(1).bool()
    return model


@pytest.mark.parametrize("size", [7, 1021, 5000, 1_100_000])
def test_a_sketch_estimates_the_true_distance(size):
    sketcher, generator = Sketcher(), torch.Generator().manual_seed(0)
    x, noise = torch.randn(2, size, generator=generator)
    one_changed = x.index_fill(0, torch.tensor(size // 2), 50)
    others = [x + 1e-3 * noise, x.flip(0), x.roll(1), one_changed]
    own, *sketches = [sketcher.fetch(sketcher.add(each)) for each in (x, *others)]
    for other, sketch in zip(others, sketches, strict=True):
        true = (x - other).norm() / max(x.norm(), other.norm())
        assert true / 3 < distance(own, sketch) < true * 3


def test_stored_sketches_stay_comparable():
    sketcher = Sketcher()
    alone, *in_a_batch = [sketcher.add(torch.arange(size)) for size in (40_000, 3000, 3000)]
    assert sketcher.fetch(alone)[1] == pytest.approx(1851029.42)
    assert [sketcher.fetch(number)[1] for number in in_a_batch] == pytest.approx([59325.1345] * 2)


def test_a_sketch_ignores_strides_and_outlasts_writes():
    sketcher, x = Sketcher(), torch.arange(6.0).view(2, 3)
    numbers = [sketcher.add(each) for each in (x, x.T.contiguous().T, x.view(6))]
    x.zero_()
    first, *others = map(sketcher.fetch, numbers)
    assert others == [pytest.approx(first, abs=1e-5)] * 2  # Kernels differ in their rounding.
    assert first[0] == pytest.approx(55**0.5)


def test_attention_by_hand_agrees_with_the_kernel():
    graphs = [
        exported(Decoder(attend=attend), values=True, grads=True)
        for attend in (eager(), kernel(is_causal=True))
    ]
    result = dotgrad.diff(*graphs)
    assert result.values.equal
    assert result.equal


def test_a_rewrite_may_take_another_way_to_the_same_result():
    fc, x = nn.Linear(4, 4, bias=False), torch.ones(2, 4)
    early, late, wrong = (
        dotgrad.capture(function, x, values=True)
        for function in (
            lambda x: fc(x * 2).sin(),
            lambda x: (fc(x) * 2).sin(),
            lambda x: (fc(x) * 3).sin(),
        )
    )
    assert dotgrad.diff(early, late).values.equal
    assert not dotgrad.diff(early, wrong).values.equal


@pytest.mark.parametrize("attend", [eager(), kernel(is_causal=True)])
def test_a_mask_that_is_off_by_one_is_placed_in_its_block(attend):
    found = verdict(Decoder(5, attend=attend), off_by_one())
    assert (found.equal, found.where) == (False, "layers.3.attn")
    assert re.search(r"\(Attention, \S*models.py:\d+\).*distance is 0\.\d+", found.text)


def test_an_adapter_is_compared_with_its_bare_layer():
    adapted = with_lora(Decoder(), names="v")
    assert verdict(Decoder(), adapted).where == "layers.0.attn.v"
    for block in adapted.layers:
        nn.init.zeros_(block.attn.v.up.weight)
    assert verdict(Decoder(), adapted).equal


def test_what_is_not_a_layers_fault():
    assert "the weights already differ" in verdict(Decoder(), Decoder(seed=1)).text
    nudged = Decoder()
    nudged.layers[1].fc.bias.data[0] += 0.01
    assert verdict(Decoder(), nudged).where == "layers.1.fc.bias"
    other_inputs = dotgrad.diff(*[exported(Decoder(), shift, values=True) for shift in (0, 1)])
    assert other_inputs.values.text.startswith("the inputs already differ")
    model, first = Decoder(rate=0.5), exported(Decoder(rate=0.5), values=True)
    torch.manual_seed(1)
    text = dotgrad.diff(first, exported(model, values=True)).values.text
    assert text.startswith("dropout is active in layers.0.drop")


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("bug", "module", "original"),
    [
        ("transposed", "steps.2.out", "h.1.c_proj (Linear"),
        ("gelu", "steps.3", "h.1.mlp.1 (GELU"),
        ("scale", "steps.2", "h.1 (Attention"),
        ("mask", "steps.2", "h.1 (Attention"),
        ("halves", "steps.2", "h.1 (RoPE"),
        ("eps", "steps.2.norm", "h.1.ln_1 (LayerNorm"),
    ],
)
def test_a_bug_in_a_port_is_placed_on_both_sides(bug, module, original, is_reversed):
    graphs = [run_port(ports.Reference()), run_port(ports.Port(bug))]
    result = dotgrad.diff(*graphs[:: -1 if is_reversed else 1], only="values")
    places = re.findall(r"(?:at|has) (\S+ \(\w+), \S*ports.py:(\d+)", result.values.text)
    (ours, line), (theirs, _) = places[:: -1 if is_reversed else 1]
    assert (result.equal, ours.split()[0], theirs) == (False, module, original)
    formula = Path(ports.__file__).read_text().splitlines()[int(line) - 1 :][:3]
    assert any(bug in one.partition("#")[2] for one in formula)


def test_layers_that_could_not_be_compared_are_named_as_possible_causes():
    fused, split = run_port(ports.Reference()), run_port(ports.Port("order"))
    clause = dotgrad.diff(split, fused, only="values").values.text.split("; ")[-1]
    assert "h.1.c_attn (Linear" in clause
    assert clause.endswith("could not be compared, and may be the cause")
    assert "steps.2.value (Linear" in dotgrad.diff(fused, split, only="values").values.text


def run_port(model, **options):
    tokens = torch.randint(ports.WORDS, (2, 12), generator=torch.Generator().manual_seed(0))
    return dotgrad.capture(model, tokens, values=True, **options)


def test_a_right_port_agrees_and_the_verdict_comes_first():
    reference, port = (run_port(one, grads=True) for one in (ports.Reference(), ports.Port()))
    whole, only = dotgrad.diff(reference, port), dotgrad.diff(reference, port, only="values")
    assert (whole.equal, only.equal) == (False, True)
    for result in (whole, only):
        for text in (dotgrad.render(result, form).decode() for form in ("text", "markdown")):
            assert text.lstrip("*").startswith("the values agree")
    other = dotgrad.diff(reference, run_port(ports.Port(scale=2)), only="values")
    assert other.values.text.startswith("the weights already differ")


def test_the_picture_of_values_alone_shows_no_change_of_structure():
    result = dotgrad.diff(run_port(ports.Reference()), run_port(ports.Port("eps")), only="values")
    boxes = [box for box in view_of(result).boxes() if box.role == "op"]
    assert not any(box.change for box in boxes)
    assert [box.title for box in boxes if "first difference" in box.details] == ["LayerNorm"]
    assert b"first difference" in dotgrad.render(result, "html")


class Policy(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish, self.fc = finish, nn.Linear(4, 300)

    def forward(self, x):
        return self.finish(self.fc(x))


def policy(finish):
    torch.manual_seed(0)
    return dotgrad.capture(Policy(finish), torch.randn(2, 4), values=True)


def hide(logits, first=3, fill=-torch.inf):
    return logits.masked_fill(torch.arange(300) >= first, fill)


@pytest.mark.parametrize(
    ("finish", "is_equal"),
    [
        (hide, True),
        (lambda x: x + hide(torch.zeros(300)), True),
        (lambda x: hide(x) * 1.01, False),
        (lambda x: hide(x, 4), False),
        (lambda x: hide(x, fill=torch.inf), False),
        (lambda x: hide(x, fill=torch.nan), False),
    ],
)
def test_masked_logits_are_compared(finish, is_equal, tmp_path):
    dotgrad.write(policy(hide), tmp_path / "stored.json")
    values = dotgrad.diff(dotgrad.read(tmp_path / "stored.json"), policy(finish)).values
    assert values.equal is is_equal
    assert "is nan" not in values.text


def test_outputs_that_were_not_compared_are_not_said_to_agree():
    graph, older = policy(hide), policy(hide)
    older.nodes[:] = [node._replace(values=node.values and node.values[:9]) for node in older.nodes]
    values = dotgrad.diff(older, graph).values
    assert values.equal
    assert ": 0 outputs, " in values.text
    values = dotgrad.diff(policy(lambda x: x * torch.nan), policy(lambda x: x + torch.nan)).values
    assert (values.equal, values.text) == (
        False,
        "the values cannot be compared: no output is finite",
    )


def test_work_that_reaches_no_output_is_said_to_be_left_out():
    idle, plain = policy(lambda x: (x.exp(), x)[1]), policy(lambda x: x)
    note = "not compared: calls whose results reach no output"
    assert note in dotgrad.diff(plain, idle).notes
    assert note not in dotgrad.diff(plain, plain).notes
    assert "Not counted, as no output uses them: 1 op." in dotgrad.top(idle, by="flops").notes


def test_tolerance_follows_the_dtype_and_can_be_set():
    assert verdict(Decoder(), Decoder().bfloat16()).equal
    assert not verdict(Decoder(), Decoder().bfloat16(), tolerance=1e-4).equal
    close = [Decoder(eps=eps) for eps in (1e-5, 1.1e-5)]
    assert verdict(*close).equal
    assert verdict(*[model.double() for model in close]).where == "layers.0.norm"


def test_a_wrong_backward_is_blamed_on_its_layer():
    def activation(factor):
        class Halve(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x / 2)
            backward = staticmethod(lambda _, gradient: gradient * factor)

        model = Decoder()
        model.layers[1].act.forward = Halve.apply
        return model

    assert verdict(activation(0.5), activation(0.6)).equal
    found = verdict(activation(0.5), activation(0.6), grads=True)
    assert found.where == "layers.1.act"
    assert found.text.startswith("the results agree, but the gradient")


def test_sketching_leaves_random_numbers_and_results_alone():
    def run(**options):
        model, seen = Decoder(rate=0.5), []
        model.register_forward_hook(lambda *call: seen.extend([call[-1], torch.rand(3)]))
        return exported(model, **options), seen

    (plain, ours), (sketched, theirs) = run(), run(values=True)
    assert all(map(torch.equal, ours, theirs))
    assert dotgrad.diff(plain, sketched).equal


def test_files_the_picture_and_the_assertion(tmp_path):
    good, bad = (exported(model, values=True) for model in (Decoder(5), off_by_one()))
    paths = tmp_path / "good.dot", tmp_path / "bad.json"
    for graph, path in zip((good, bad), paths, strict=True):
        dotgrad.write(graph, path)
    run = cli("diff", *paths, "-f", "json")
    assert (run.exit_code, json.loads(run.stdout)["values"]["where"]) == (1, "layers.3.attn")
    assert cli("diff", *paths, "--ignore", "values").exit_code == 1
    assert cli("diff", *paths, "--ignore", "values", "--ignore", "constants").exit_code == 0
    assert cli("diff", *paths, "--tolerance", "2", "--ignore", "constants").exit_code == 0
    boxes = {box.title: box.measure for box in view_of(dotgrad.diff(good, bad)).boxes()}
    assert boxes["Embedding"].high == 0 < boxes["Attention"].high
    assert_same_graph(good, paths[0])
    with pytest.raises(AssertionError, match=r"first part at layers\.3\.attn"):
        assert_same_graph(bad, paths[0])
    with pytest.raises(AssertionError, match="values=True"):
        assert_same_graph(exported(Decoder(5)), paths[0])


SCRIPT = """
import sys, torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
for step in range(2):
    net[1].eps = float(sys.argv[1])
    net(torch.randn(3, 4)).exp().sum().backward()
"""


def test_record_and_export(tmp_path):
    script, model = tmp_path / "train.py", tmp_path / "model.py"
    script.write_text(SCRIPT)
    model.write_text("import torch\nnet = torch.nn.Linear(4, 2)\n")
    for name in ("0.1", "0.2"):
        options = [
            "--values",
            "--grads",
            "--step",
            "2",
            "--continue",
            "-o",
            tmp_path / f"{name}.json",
        ]
        assert cli("record", *options, script, name).exit_code == 0
    result = dotgrad.diff(*[dotgrad.read(tmp_path / f"{name}.json") for name in ("0.1", "0.2")])
    assert "first part at 1 (LayerNorm" in result.values.text
    assert cli("export", model, tmp_path / "net.json", "--values").exit_code == 0
    assert "the values agree" in cli("diff", *[tmp_path / "net.json"] * 2).stdout
    assert "no values" in cli("export", model, "--values", "--device", "meta").stderr
