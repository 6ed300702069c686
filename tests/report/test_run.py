"""The report of a training run."""

import math
from contextlib import suppress
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.run import Series
from tests.support import ROOT, need_module


@pytest.fixture(scope="module")
def crashed():
    """Its gradients are never cleared, and it raises after step 12."""
    torch = need_module("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with suppress(KeyError), dotgrad.watch(ignore="frozen") as run:
        for step in range(1, 13):
            optimizer.param_groups[0]["lr"] = step / 1000
            model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
        raise KeyError("<shard>")
    return run


def figure(page, title):
    return page.locator(".series-figure", has_text=title)


def test_the_first_screen_tells_what_happened(visit, crashed):
    page = visit(crashed).page
    told = page.locator(".outcome").text_content()
    for words in ("12 steps", "ended in KeyError at", "test_run.py:", "KeyError: '<shard>'"):
        assert words in told
    for words in ("In steps 1–12: no-graph", "In steps 1–2: double", "Ignored on request: frozen"):
        assert words in told
    assert figure(page, "Loss").bounding_box()["y"] < 400
    assert "Every rule" not in page.content()
    assert "Gradient by depth at step 1" in page.content()


def test_the_pointer_and_the_keys_give_the_values_at_a_step(visit, crashed):
    page = visit(crashed).page
    rates = figure(page, "Learning rate")
    size = rates.locator(".plot").bounding_box()
    rates.locator(".plot").hover(position={"x": size["width"] - 2, "y": 20})
    assert rates.locator("output").text_content().startswith("Step 12")
    rates.locator(".plot").press("ArrowLeft")
    assert rates.locator("output").text_content().endswith(": 0.011")


def test_a_layer_is_picked_out_in_both_plots(visit, crashed):
    page = visit(crashed).page
    figure(page, "Gradient RMS").get_by_role("button", name="2 (Linear)").click()
    picked = page.locator("path[aria-current]")
    assert [one.get_attribute("data-series") for one in picked.all()] == ["1", "1"]


def test_a_mark_leads_to_its_finding_in_the_graph(visit, crashed):
    page = visit(crashed).page
    page.locator(".step-mark circle").first.click()
    assert "item=1" in page.url
    assert page.locator(".viewer").bounding_box()["y"] < 400


def test_the_size_of_updates_is_that_of_the_weights_change():
    torch = need_module("torch")
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.3)
    with dotgrad.watch() as run:
        for step in range(1, 21):
            (0 * model(torch.ones(64)).sum()).backward()
            if step % 2 == 0:
                optimizer.step()
    sizes = [value for points in run.run.updates.values() for _, value in points]
    assert len(sizes) > 6
    assert sizes == pytest.approx([0.03] * len(sizes), rel=1e-3)


def test_one_layer_of_a_hundred_shows_in_a_long_run_and_the_page_stays_small(visit, crashed):
    def history(layer):
        sizes = ((step, 0.01 * (2 + math.sin(step * layer))) for step in range(1, 100_001, 200))
        return Series(
            (step, 1e-13 if layer == 70 and step > 50_000 else size) for step, size in sizes
        )

    layers = {f"blocks.{layer}": history(layer).points for layer in range(100)}
    long = replace(
        crashed, run=replace(crashed.run, steps=100_000, gradients=layers, updates=layers)
    )
    assert len(dotgrad.render(long, "html")) < len(dotgrad.render(crashed, "html")) + 100_000
    assert b"A zigzag" not in dotgrad.render(crashed, "html")
    page = visit(long).page
    assert "only the lowest and the highest" in page.locator(".thinned").text_content()
    gradients = figure(page, "Gradient RMS")
    assert "blocks.70" in gradients.locator(".series-names").text_content()
    size = gradients.locator("canvas").bounding_box()
    gradients.locator("canvas").click(
        position={"x": 0.8 * size["width"], "y": 0.705 * size["height"]}
    )
    assert gradients.locator("output").text_content().endswith("blocks.70: 1e-13")
    darkest = gradients.locator("canvas").evaluate(
        """canvas => {
            const { data } = canvas.getContext("2d").getImageData(200, 0, 1, 100);
            const greens = [...data.filter((_, at) => at % 4 === 1)];
            return greens.indexOf(Math.min(...greens));
        }"""
    )
    assert darkest == 70


def test_a_run_of_an_earlier_release_is_plotted(visit):
    page = visit(dotgrad.read(ROOT / "tests/frozen/run-2.json")).page
    assert page.locator("path[data-series]").count() == 3  # The loss, and two layers.
    assert page.locator(".step-mark.paint-error").count() == 2
    assert "does not say which steps" in page.locator(".coverage").text_content()
