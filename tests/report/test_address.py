"""The address holds all that a report shows: Back, Forward, links and reloads."""

import pytest

import dotgrad
from tests.nets import unrolled_rnn


def test_every_jump_is_one_entry_in_the_history(visit, decoder_page):
    reader = visit(decoder_page)

    def search():
        reader.search("layers.3.mlp.up_proj.weight")
        reader.keys("Enter")

    jumps = [
        lambda: reader.row("head.weight").click(),
        lambda: reader.row("model.embed.weight").click(),
        lambda: reader.row("model.layers.1").click(),
        lambda: reader.row("model.layers.4").click(),
        lambda: reader.keys("]"),
        search,
        lambda: reader.view.locator(".inspector li button").first.click(),
    ]
    seen = [(reader.trail, reader.heading)]
    for jump in jumps:
        jump()
        seen.append((reader.trail, reader.heading))
    assert len(set(map(str, seen))) == len(seen)
    for expected in seen[-2::-1]:
        reader.travel(-1)
        assert (reader.trail, reader.heading) == expected
    reader.travel(2)
    assert (reader.trail, reader.heading) == seen[2]


def test_looking_around_adds_nothing_to_the_history(visit, decoder_page):
    reader = visit(decoder_page)
    reader.row("head.weight").click()
    reader.row("head.weight").click()
    reader.keys("ArrowUp", "+", "Shift+ArrowDown")
    reader.search("gate")
    reader.press("Elements")
    reader.travel(-1)
    assert (reader.trail, reader.heading) == (["Overview"], None)
    assert reader.page.url.startswith(decoder_page.as_uri())


def test_back_and_links_restore_pan_zoom_scroll_and_focus(visit, decoder_page):
    reader = visit(decoder_page)
    reader.box("layers.0–5").click()
    reader.keys("+", "+", "Shift+ArrowDown", "Shift+ArrowRight")
    reader.press("Elements")
    reader.row("model.layers.5.mlp").focus()
    before = reader.position
    assert before["scroll"][0] > 300 < before["scroll"][1]
    reader.keys("Enter")
    assert reader.position != before
    reader.travel(-1)
    before["picture"] = pytest.approx(before["picture"], abs=1.5)
    assert reader.position == before
    assert visit(decoder_page, "#" + reader.page.url.partition("#")[2]).position == before


def test_a_link_from_a_wide_window_shows_the_selection_in_a_narrow_one(visit, decoder_page):
    reader = visit(decoder_page)
    reader.box("SiLU").click()
    reader.keys("Shift+ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight")
    address = reader.copied_address()
    assert "view=" in address
    narrow = visit(decoder_page, address, viewport={"width": 390, "height": 800})
    assert narrow.selection == "SiLU"
    assert narrow.sees(".box.selected")


@pytest.mark.parametrize("tabs_first", [0, 1])
def test_arrow_keys_work_at_once(visit, decoder_page, tabs_first):
    reader = visit(decoder_page)
    reader.keys(*["Tab"] * tabs_first, "ArrowDown", "ArrowDown")
    assert reader.selection == "model.layers.0–5 ×6"
    assert reader.page.evaluate("scrollY") == 0


def test_reloading_one_graph_of_many_keeps_the_title_in_view(visit):
    reader = visit(dotgrad.report([unrolled_rnn(3)] * 7), "#graph=7")
    reader.page.reload()
    reader.page.locator(".live").wait_for()
    reader.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    assert reader.page.evaluate("scrollY") == 0
    assert reader.view.get_by_role("combobox", name="Graph").input_value().startswith("#7")
    assert reader.has_on_screen("h1")
